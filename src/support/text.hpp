#pragma once

#include <charconv>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace distinit::detail {

/// Without surrounding blanks, tabs, CR and LF.
[[nodiscard]] std::string_view trimmed(std::string_view text);

/// ASCII only, whatever the locale.
[[nodiscard]] std::string lower_case(std::string_view text);
[[nodiscard]] std::string upper_case(std::string_view text);

/// Keeps empty parts, so the result is never empty.
[[nodiscard]] std::vector<std::string_view> split(std::string_view text, char separator);

/// The whole of `text` as a number, if it is one and fits.
template <class Number>
[[nodiscard]] std::optional<Number> parse_number(std::string_view text) {
  Number value{};
  const char* const end = std::to_address(text.end());
  const auto result = std::from_chars(std::to_address(text.begin()), end, value);
  if (result.ec != std::errc() || result.ptr != end) return std::nullopt;
  return value;
}

/// A user's text for a message: in quotes, control characters escaped, cut if very long.
[[nodiscard]] std::string in_quotes(std::string_view text);

/// Ascending numbers as "0-3,7".
[[nodiscard]] std::string format_ranges(std::span<const int> numbers);

/// "1 GPU", "4 GPUs".
[[nodiscard]] std::string counted(std::size_t count, std::string_view noun);

/// As `exec` takes them: with a null at the end. They point into `texts`.
[[nodiscard]] std::vector<char*> pointers_to(std::span<const std::string> texts);

/// What `errno` value `code` means.
[[nodiscard]] std::string system_message(int code);

}  // namespace distinit::detail
