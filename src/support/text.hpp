#pragma once

#include <charconv>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace distinit::detail {

/// Returns `text` without the blanks, tabs and line ends around it.
[[nodiscard]] std::string_view trimmed(std::string_view text);

/// ASCII only, whatever the locale.
[[nodiscard]] std::string lower_case(std::string_view text);
[[nodiscard]] std::string upper_case(std::string_view text);

/// Splits at each `separator`. Empty parts are kept, so the result is never empty.
[[nodiscard]] std::vector<std::string_view> split(std::string_view text, char separator);

/// Parses all of `text`. Returns nothing if it is no number, or is out of the type's range.
template <class Number>
[[nodiscard]] std::optional<Number> parse_number(std::string_view text) {
  Number value{};
  const char* const end = std::to_address(text.end());
  const auto result = std::from_chars(std::to_address(text.begin()), end, value);
  if (result.ec != std::errc() || result.ptr != end) return std::nullopt;
  return value;
}

/// Quotes a user's text for a message. Control characters are escaped, and a long text is cut.
[[nodiscard]] std::string in_quotes(std::string_view text);

/// Formats ascending numbers as "0-3,7".
[[nodiscard]] std::string format_ranges(std::span<const int> numbers);

/// Returns such as "1 GPU" or "4 GPUs".
[[nodiscard]] std::string counted(std::size_t count, std::string_view noun);

/// Returns the null-terminated array that `exec` takes. Its pointers point into `texts`.
[[nodiscard]] std::vector<char*> pointers_to(std::span<const std::string> texts);

/// What `errno` value `code` means.
[[nodiscard]] std::string system_message(int code);

}  // namespace distinit::detail
