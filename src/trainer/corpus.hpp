#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "settings.hpp"

namespace trainer {

using Token = std::int32_t;

inline constexpr Token padding_token = 0;
inline constexpr Token unknown_token = 1;
inline constexpr Token class_token = 2;
inline constexpr Token separator_token = 3;
inline constexpr Token mask_token = 4;
inline constexpr Token first_word_token = 5;

/// Every rank holds all of the text.
inline constexpr std::size_t max_text_bytes = std::size_t{1} << 30;
inline constexpr std::size_t min_sentences = 30;

/// The range of sentences for training or for validation. Each sentence but the last begins a
/// sample.
struct Split {
  std::int64_t first = 0;
  std::int64_t sentences = 0;

  [[nodiscard]] std::int64_t samples() const { return sentences - 1; }
};

/// The training text, as token numbers that are divided into sentences.
struct Corpus {
  /// The special tokens, then the commonest words that the model has room for.
  std::vector<std::string> vocabulary;
  std::vector<Token> tokens;
  /// Sentence i runs from `bounds[i]` to `bounds[i + 1]`.
  std::vector<std::int64_t> bounds{0};
  Split training;
  Split validation;

  [[nodiscard]] std::span<const Token> sentence(std::int64_t index) const {
    return std::span(tokens).subspan(bounds[index], bounds[index + 1] - bounds[index]);
  }

  /// The vocabulary, one entry a line.
  [[nodiscard]] std::string vocabulary_text() const;

  /// A hash of all that training sees. File names, line ends and letter case do not affect it.
  [[nodiscard]] std::string fingerprint() const;
};

/// Reads text files and cuts them into sentences, any two of which fit one sample of `shape`.
/// Throws if a file is missing, empty or not UTF-8 text, or if all together are too small or large.
[[nodiscard]] Corpus read_corpus(const std::vector<std::string>& paths, const ModelShape& shape);

}  // namespace trainer
