#pragma once

#include <array>
#include <distinit/options.hpp>
#include <functional>
#include <map>
#include <string>

#include "support/environment.hpp"
#include "support/findings.hpp"

// Merges the options from all their sources: the program, flags, environment variables and rank 0.

namespace distinit::detail {

/// Where a value came from. A later origin overrides an earlier one. `drawn` is a random seed that
/// rank 0 chose because none was given.
enum class Origin { drawn, program_default, rank_zero, variable, code, flag };
inline constexpr std::array origin_names{"drawn", "program default", "rank 0", "variable", "code",
                                         "flag"};

struct Setting {
  std::string text;
  Origin origin = Origin::code;
};

/// The options that were given, by name. Each text has been validated and normalized.
using Settings = std::map<std::string, Setting, std::less<>>;

/// What a program passes to `dist_init()`.
struct OptionSources {
  Options code{};
  Flags flags{};
  Options defaults{};
  /// Python passes its keyword arguments as `flags`, with the origin `code`.
  Origin origin_of_flags = Origin::flag;
};

/// Takes each option from its strongest source. A bad value becomes an error in `findings`.
[[nodiscard]] Settings read_settings(const OptionSources& sources, const Environment& environment,
                                     Findings& findings);

/// Merges this rank's settings with those that rank 0 has broadcast. Rank 0's value wins if the
/// option is job-wide, or if this rank has only a default for it.
[[nodiscard]] Settings with_rank_zero(Settings own, const Settings& rank_zero, Findings& findings);

/// Parses the settings, and gives every other option its default if it has one.
[[nodiscard]] Options options_of(const Settings& settings);

/// Appends a line to an error message, which says that `strict=off` makes it a warning.
[[nodiscard]] std::string with_strict_hint(std::string_view message);

}  // namespace distinit::detail
