// Reads the text files of distinit-train, cuts them into sentences, and builds the vocabulary.

#include "corpus.hpp"

#include <algorithm>
#include <array>
#include <distinit/fingerprint.hpp>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "files.hpp"
#include "refuse.hpp"
#include "text.hpp"

namespace trainer {
namespace {

/// A sentence has at least this many tokens, so the full stop in "1." or "e.g." does not end one.
constexpr std::int64_t shortest_sentence = 5;
constexpr std::int64_t max_validation_sentences = 129;

/// Counts the words, and gives each a provisional number in the order of first appearance.
class WordCounter {
 public:
  struct Word {
    std::string text;
    std::int64_t count = 0;
  };

  Token count(const std::string& spelling) {
    const auto [entry, is_new] = by_spelling_.try_emplace(spelling);
    if (is_new) entry->second = number_of(folded(spelling));
    ++words_[entry->second].count;
    return entry->second;
  }

  [[nodiscard]] const std::vector<Word>& words() const { return words_; }

 private:
  Token number_of(const std::string& text) {
    const auto [entry, is_new] = by_text_.try_emplace(text, static_cast<Token>(words_.size()));
    if (is_new) words_.push_back({.text = text});
    return entry->second;
  }

  std::unordered_map<std::string, Token> by_spelling_;
  std::unordered_map<std::string, Token> by_text_;
  std::vector<Word> words_;
};

[[noreturn]] void refuse_size(const std::string& path) {
  refuse("with '{}' the data exceeds {} GiB, the most that each rank holds; give a part of it",
         path, max_text_bytes >> 30);
}

std::string read_text(const std::string& path, std::size_t bytes_left) {
  std::ifstream file = open_for_reading(path);
  if (std::filesystem::is_regular_file(path) && std::filesystem::file_size(path) > bytes_left) {
    refuse_size(path);
  }
  std::string text;
  std::string block(std::size_t{1} << 16, '\0');
  while (file) {
    file.read(block.data(), std::ssize(block));
    const std::string_view filled(block.data(), file.gcount());
    text += filled;
    if (text.size() > bytes_left) refuse_size(path);
    if (filled.find('\0') != std::string_view::npos) break;  // Enough to refuse it as binary.
  }
  if (file.bad()) refuse("cannot read '{}' to its end; check the disk", path);
  return text;
}

void add_sentences(Corpus& corpus, WordCounter& counter, std::string_view text,
                   const std::string& path, std::int64_t max_tokens) {
  const auto open_length = [&] { return std::ssize(corpus.tokens) - corpus.bounds.back(); };
  const auto end_sentence = [&] { corpus.bounds.push_back(std::ssize(corpus.tokens)); };
  const std::size_t tokens_before = corpus.tokens.size();

  for_each_token(text, path, [&](const std::string& spelling) {
    const Token word = counter.count(spelling);
    corpus.tokens.push_back(word);
    const bool stops =
        open_length() >= shortest_sentence && ends_sentence(counter.words()[word].text);
    if (stops || open_length() == max_tokens) end_sentence();
  });
  if (open_length() > 0) end_sentence();
  if (corpus.tokens.size() == tokens_before) refuse("'{}' is empty; give files of text", path);
}

/// Renumbers the tokens, commonest first. Ties go to the word that came first in the text.
void choose_vocabulary(Corpus& corpus, const std::vector<WordCounter::Word>& words, int size) {
  std::vector<Token> commonest(words.size());
  std::iota(commonest.begin(), commonest.end(), 0);
  std::ranges::sort(commonest, {}, [&](Token word) { return std::pair(-words[word].count, word); });
  commonest.resize(std::min<std::size_t>(words.size(), size - first_word_token));

  corpus.vocabulary = {"[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"};
  std::vector<Token> renumbered(words.size(), unknown_token);
  for (const Token word : commonest) {
    renumbered[word] = static_cast<Token>(corpus.vocabulary.size());
    corpus.vocabulary.push_back(words[word].text);
  }
  for (Token& token : corpus.tokens) token = renumbered[token];
}

}  // namespace

std::string Corpus::vocabulary_text() const {
  std::string text;
  for (const std::string& word : vocabulary) text.append(word).push_back('\n');
  return text;
}

std::string Corpus::fingerprint() const {
  const std::string words = vocabulary_text();
  const std::array parts{distinit::view_of("", words), distinit::view_of("", tokens),
                         distinit::view_of("", bounds)};
  return distinit::fingerprint(parts).hex();
}

Corpus read_corpus(const std::vector<std::string>& paths, const ModelShape& shape) {
  const int longest_sentence = (shape.tokens - 3) / 2;  // [CLS] first [SEP] second [SEP]
  Corpus corpus;
  WordCounter counter;
  std::size_t bytes_left = max_text_bytes;
  for (const std::string& path : paths) {
    const std::string text = read_text(path, bytes_left);
    bytes_left -= text.size();
    add_sentences(corpus, counter, text, path, longest_sentence);
  }

  const std::int64_t sentences = std::ssize(corpus.bounds) - 1;
  if (sentences < std::int64_t{min_sentences}) {
    refuse("the data is too small: training needs {} sentences and it has {}; give more text",
           min_sentences, sentences);
  }
  choose_vocabulary(corpus, counter.words(), shape.vocabulary);
  const std::int64_t held_out = std::min(sentences / 10, max_validation_sentences);
  corpus.training = {.first = 0, .sentences = sentences - held_out};
  corpus.validation = {.first = sentences - held_out, .sentences = held_out};
  return corpus;
}

}  // namespace trainer
