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
  /// Sets the field. Returns false, and leaves `options` unchanged, if `text` is no valid value.
  bool (*parse)(std::string_view text, Options& options);
  /// Returns nothing if the field is unset. Equal values give equal text.
  std::optional<std::string> (*print)(const Options& options);
  /// Whether the option is on or off, so that its flag needs no value.
  bool is_switch;
};

/// One row of the option table. The option's flag, its environment variable, its help text and its
/// error messages are all derived from this row.
struct OptionSpec {
  std::string_view name;
  OptionField field;
  /// Empty if the option may stay unset, or if its default depends on another option.
  std::string_view default_text;
  /// The valid values in words, for help and error messages.
  std::string_view allowed;
  std::string_view help;
  /// Rank 0's value overrides that of every other rank, with a warning if that rank set another.
  /// For other options, a rank takes rank 0's value only if it has set none itself.
  bool is_job_wide = false;

  /// These return such as "--gpu-overflow" and "DISTINIT_GPU_OVERFLOW".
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
