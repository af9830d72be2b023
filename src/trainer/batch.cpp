// Builds BERT's pre-training samples: it pairs sentences and masks some of their words.

#include "batch.hpp"

#include <algorithm>

namespace trainer {
namespace {

using distinit::RandomStream;
using distinit::UniformInt;

/// Returns the sentence after `first` half of the time, and otherwise any other sentence.
std::int64_t choose_second(Split split, std::int64_t first, RandomStream& random) {
  const std::int64_t next = first + 1;
  if (random.draw(UniformInt(0, 2)) == 1) return next;
  const std::int64_t other = random.draw(UniformInt(0, split.sentences - 1));
  return other < next ? other : other + 1;
}

void append_sentence(Batch& batch, std::span<const Token> sentence, int segment,
                     std::vector<std::int64_t>& word_positions) {
  for (const Token token : sentence) {
    word_positions.push_back(std::ssize(batch.tokens));
    batch.tokens.push_back(token);
  }
  batch.tokens.push_back(separator_token);
  batch.segments.resize(batch.tokens.size(), segment);
}

/// As in BERT, 15% of the words are predicted. Of those, 80% are masked and 10% are replaced at
/// random.
void mask_words(Batch& batch, std::vector<std::int64_t> word_positions, int max_predictions,
                std::int64_t vocabulary, RandomStream& random) {
  const std::int64_t share = (std::ssize(word_positions) * 15 + 50) / 100;
  random.shuffle(word_positions);
  word_positions.resize(std::clamp<std::int64_t>(share, 1, max_predictions));
  for (const std::int64_t position : word_positions) {
    std::int64_t& token = batch.tokens[position];
    batch.positions.push_back(position);
    batch.answers.push_back(token);
    const std::int64_t choice = random.draw(UniformInt(0, 10));
    if (choice < 8) token = mask_token;
    if (choice == 8) token = random.draw(UniformInt(first_word_token, vocabulary));
  }
}

}  // namespace

std::vector<distinit::TensorView> Batch::views() const {
  using distinit::view_of;
  return {view_of("tokens", tokens), view_of("segments", segments), view_of("positions", positions),
          view_of("answers", answers), view_of("is_next", is_next)};
}

Batch make_batch(const Corpus& corpus, Split split, const ModelShape& shape,
                 const RandomStream& masking, std::int64_t step,
                 std::span<const std::int64_t> samples) {
  Batch batch;
  for (const std::int64_t sample : samples) {
    RandomStream random = masking.for_sample(step, split.first + sample);
    const std::int64_t second = choose_second(split, sample, random);
    batch.is_next.push_back(second == sample + 1 ? 1 : 0);

    std::vector<std::int64_t> word_positions;
    batch.tokens.push_back(class_token);
    append_sentence(batch, corpus.sentence(split.first + sample), /*segment=*/0, word_positions);
    append_sentence(batch, corpus.sentence(split.first + second), /*segment=*/1, word_positions);
    batch.tokens.resize(batch.samples() * shape.tokens, padding_token);
    batch.segments.resize(batch.tokens.size(), 0);
    mask_words(batch, std::move(word_positions), shape.predictions, std::ssize(corpus.vocabulary),
               random);
  }
  return batch;
}

}  // namespace trainer
