#include "report/escape.hpp"

#include <fmt/format.h>

#include <array>
#include <bit>
#include <cstdint>
#include <optional>

namespace distinit::cli {
namespace {

struct Character {
  std::uint32_t code;
  std::size_t bytes;
};

std::optional<Character> first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  const auto bytes = static_cast<std::size_t>(std::countl_one(lead));
  if (bytes == 0) return Character{lead, 1};
  if (bytes == 1 || bytes > 4 || bytes > text.size()) return std::nullopt;
  std::uint32_t code = lead & (0x7FU >> bytes);
  for (const char next : text.substr(1, bytes - 1)) {
    if (std::countl_one(static_cast<unsigned char>(next)) != 1) return std::nullopt;
    code = (code << 6U) | (static_cast<unsigned char>(next) & 0x3FU);
  }
  constexpr std::array<std::uint32_t, 3> smallest{0x80, 0x800, 0x10000};
  const bool is_surrogate = code >= 0xD800 && code <= 0xDFFF;
  if (code < smallest[bytes - 2] || code > 0x10FFFF || is_surrogate) return std::nullopt;
  return Character{code, bytes};
}

/// Control characters, line separators, controls of the text's direction, and two non-characters.
bool needs_escaping(std::uint32_t code) {
  const auto within = [code](std::uint32_t low, std::uint32_t high) {
    return code >= low && code <= high;
  };
  return (code < ' ' && code != '\n' && code != '\t') || within(0x7F, 0x9F) ||
         within(0x2028, 0x202E) || within(0x2066, 0x2069) || within(0xFFFE, 0xFFFF);
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const std::optional<Character> character = first_character(text);
    const std::size_t bytes = character ? character->bytes : 1;
    if (character && !needs_escaping(character->code)) {
      result += text.substr(0, bytes);
    } else if (bytes == 1) {
      result += fmt::format("\\x{:02x}", static_cast<unsigned char>(text.front()));
    } else {
      result += fmt::format("\\u{:04x}", character->code);
    }
    text.remove_prefix(bytes);
  }
  return result;
}

std::string as_markup(std::string_view text) {
  constexpr std::string_view special = "&<>\"";
  constexpr std::array entities{"&amp;", "&lt;", "&gt;", "&quot;"};
  std::string result;
  for (const char c : printable(text)) {
    const std::size_t index = special.find(c);
    result += index == std::string_view::npos ? std::string(1, c) : entities[index];
  }
  return result;
}

}  // namespace distinit::cli
