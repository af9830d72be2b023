#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>

namespace distinit::cli {

/// A likely reason why two runs differ, as a report gives it.
struct Cause {
  /// A fixed word for scripts, such as "unseeded".
  std::string kind;
  /// The explanation and the remedy.
  std::string text;

  friend bool operator==(const Cause&, const Cause&) = default;
};

[[nodiscard]] Cause format_cause(std::string_view symptom, fmt::format_args values);

/// Looks `symptom` up in the table of causes, and fills the `{}` in its text with `values`.
template <class... Values>
[[nodiscard]] Cause cause_of(std::string_view symptom, const Values&... values) {
  return format_cause(symptom, fmt::make_format_args(values...));
}

}  // namespace distinit::cli
