#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>

namespace trainer {

/// Longer runs of letters are cut into several tokens.
inline constexpr std::size_t max_token_length = 64;

/// Calls `take` with each word, ideograph and punctuation mark. Blanks and line ends of any kind
/// only separate them, and a byte order mark is ignored. Throws, naming `origin` and the line, at
/// the first thing that is not UTF-8 text.
void for_each_token(std::string_view text, std::string_view origin,
                    const std::function<void(const std::string&)>& take);

/// Returns a token's canonical spelling: case-folded, and in Unicode's normal form NFKC.
[[nodiscard]] std::string folded(const std::string& token);

/// Whether a folded token is a full stop or the like.
[[nodiscard]] bool ends_sentence(std::string_view token);

}  // namespace trainer
