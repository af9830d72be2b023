#pragma once

#include <array>
#include <distinit/options.hpp>
#include <functional>
#include <map>
#include <string>

#include "support/environment.hpp"
#include "support/findings.hpp"

namespace distinit::detail {

/// Where a value came from, weakest first.
enum class Origin { drawn, program_default, rank_zero, variable, code, flag };
inline constexpr std::array origin_names{"drawn", "program default", "rank 0", "variable", "code",
                                         "flag"};

struct Setting {
  std::string text;
  Origin origin = Origin::code;
};

/// The options that were given, by name. Their texts are valid.
using Settings = std::map<std::string, Setting, std::less<>>;

/// What a program passes to `dist_init()`.
struct OptionSources {
  Options code{};
  Flags flags{};
  Options defaults{};
  /// Python passes its arguments as text too.
  Origin origin_of_flags = Origin::flag;
};

[[nodiscard]] Settings read_settings(const OptionSources& sources, const Environment& environment,
                                     Findings& findings);

/// Merges another rank's settings with those that rank 0 has broadcast.
[[nodiscard]] Settings with_rank_zero(Settings own, const Settings& rank_zero, Findings& findings);

/// The settings, and the default of every other option that has one.
[[nodiscard]] Options options_of(const Settings& settings);

/// The message of an error that `strict=off` would turn into a warning, with a line that says so.
[[nodiscard]] std::string with_strict_hint(std::string_view message);

}  // namespace distinit::detail
