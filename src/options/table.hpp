#pragma once

#include <distinit/options.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace distinit::detail {

/// How one field of `Options` turns into text and back.
struct OptionField {
  /// False, leaving `options` alone, if the option has no such value.
  bool (*parse)(std::string_view text, Options& options);
  /// Nothing if the field is unset. Equal values have equal text.
  std::optional<std::string> (*print)(const Options& options);
  /// Its flag needs no value.
  bool is_switch;
};

struct OptionSpec {
  std::string_view name;
  OptionField field;
  /// Empty if the option may stay unset, or its default follows another.
  std::string_view default_text;
  std::string_view allowed;
  std::string_view help;
  /// Rank 0's value overrides that of every other rank.
  bool is_job_wide = false;

  /// "--gpu-overflow" and "DISTINIT_GPU_OVERFLOW".
  [[nodiscard]] std::string flag() const;
  [[nodiscard]] std::string variable() const;
};

/// Every option, in the order of the fields of `Options`.
[[nodiscard]] std::span<const OptionSpec> option_table();

/// Null if there is none of that name.
[[nodiscard]] const OptionSpec* find_option(std::string_view name);

/// The name and text of each option that is set.
[[nodiscard]] std::vector<std::pair<std::string, std::string>> option_texts(const Options& options);

}  // namespace distinit::detail
