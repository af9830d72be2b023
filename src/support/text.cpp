#include "support/text.hpp"

#include <fmt/format.h>

#include <system_error>

namespace distinit::detail {
namespace {

/// Maps the 26 ASCII letters that start at `from` to those that start at `to`.
std::string with_case_changed(std::string_view text, char from, char to) {
  std::string result(text);
  for (char& c : result) {
    if (c >= from && c < from + 26) c = static_cast<char>(c - from + to);
  }
  return result;
}

/// Whether `byte` is a continuation byte of UTF-8.
bool continues_character(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80U; }

}  // namespace

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  const std::size_t first = text.find_first_not_of(blanks);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(blanks) - first + 1);
}

std::string lower_case(std::string_view text) { return with_case_changed(text, 'A', 'a'); }

std::string upper_case(std::string_view text) { return with_case_changed(text, 'a', 'A'); }

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (;;) {
    const std::size_t end = text.find(separator);
    parts.push_back(text.substr(0, end));
    if (end == std::string_view::npos) return parts;
    text.remove_prefix(end + 1);
  }
}

std::string in_quotes(std::string_view text) {
  constexpr std::size_t most_bytes = 200;
  std::size_t shown = std::min(text.size(), most_bytes);
  while (shown > 0 && shown < text.size() && continues_character(text[shown])) --shown;

  std::string result = "'";
  for (const char c : text.substr(0, shown)) {
    const auto byte = static_cast<unsigned char>(c);
    result += byte < 0x20 || byte == 0x7F ? fmt::format("\\x{:02x}", byte) : std::string(1, c);
  }
  return result + (shown < text.size() ? "...'" : "'");
}

std::string format_ranges(std::span<const int> numbers) {
  std::string result;
  for (std::size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] - 1 == numbers[last]) ++last;
    result += fmt::format("{}{}", first == 0 ? "" : ",", numbers[first]);
    if (last > first) result += fmt::format("-{}", numbers[last]);
  }
  return result;
}

std::string counted(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::vector<char*> pointers_to(std::span<const std::string> texts) {
  std::vector<char*> pointers(texts.size() + 1);
  for (std::size_t i = 0; i < texts.size(); ++i) pointers[i] = const_cast<char*>(texts[i].c_str());
  return pointers;
}

std::string system_message(int code) { return std::generic_category().message(code); }

}  // namespace distinit::detail
