// The tokenizer of distinit-train, which splits UTF-8 text into words and punctuation marks.

#include "text.hpp"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <new>

#include "refuse.hpp"

namespace trainer {
namespace {

/// What a character does in a token. One that is `alone`, such as a punctuation mark, is a whole
/// token.
enum class Role { invisible, blank, letter, accent, alone };

bool is_ideograph(utf8proc_int32_t point) {
  return (point >= 0x3400 && point <= 0x9FFF) || (point >= 0xF900 && point <= 0xFAFF) ||
         (point >= 0x20000 && point <= 0x3FFFF);
}

Role role_of(utf8proc_int32_t point) {
  if (utf8proc_get_property(point)->ignorable != 0) return Role::invisible;
  const std::string_view category = utf8proc_category_string(point);
  if (category.starts_with('Z') || category == "Cc") return Role::blank;
  if (category.starts_with('M')) return Role::accent;
  const bool in_words = category.starts_with('L') || category.starts_with('N');
  return in_words && !is_ideograph(point) ? Role::letter : Role::alone;
}

const utf8proc_uint8_t* bytes_of(std::string_view text) {
  return reinterpret_cast<const utf8proc_uint8_t*>(text.data());
}

[[noreturn]] void refuse_byte(std::string_view text, std::size_t offset, std::string_view origin) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    refuse("'{}' is UTF-16; save it as UTF-8, or convert it with iconv -f UTF-16 -t UTF-8", origin);
  }
  if (text.find('\0') != std::string_view::npos) {
    refuse("'{}' is binary: it holds a NUL byte; give plain UTF-8 text, unpacked", origin);
  }
  refuse("'{}' is not UTF-8: line {} has the byte 0x{:02X}; save it as UTF-8, or use iconv", origin,
         std::ranges::count(text.substr(0, offset), '\n') + 1, bytes_of(text)[offset]);
}

}  // namespace

void for_each_token(std::string_view text, std::string_view origin,
                    const std::function<void(const std::string&)>& take) {
  std::string token;
  std::size_t characters = 0;
  bool in_word = false;
  const auto end_token = [&] {
    if (!token.empty()) take(token);
    token.clear();
    characters = 0;
  };

  for (std::string_view rest = text; !rest.empty();) {
    utf8proc_int32_t point = 0;
    const utf8proc_ssize_t length = utf8proc_iterate(bytes_of(rest), std::ssize(rest), &point);
    if (length < 0 || point == 0) refuse_byte(text, text.size() - rest.size(), origin);
    const std::string_view character = rest.substr(0, length);
    rest.remove_prefix(length);

    const Role role = role_of(point);
    if (role == Role::invisible) continue;
    const bool joins = role == Role::accent || (role == Role::letter && in_word);
    if (!joins || characters == max_token_length) end_token();
    if (role != Role::accent) in_word = role == Role::letter;
    if (role == Role::blank) continue;
    token += character;
    ++characters;
  }
  end_token();
}

std::string folded(const std::string& token) {
  const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> result(
      utf8proc_NFKC_Casefold(bytes_of(token)), std::free);
  if (!result) throw std::bad_alloc();
  return reinterpret_cast<const char*>(result.get());
}

bool ends_sentence(std::string_view token) {
  static constexpr std::array<std::string_view, 6> stops{".", "!", "?", "。", "।", "؟"};
  return std::ranges::find(stops, token) != stops.end();
}

}  // namespace trainer
