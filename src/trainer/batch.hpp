#pragma once

#include <cstdint>
#include <distinit/random.hpp>
#include <distinit/tensor_view.hpp>
#include <span>
#include <vector>

#include "corpus.hpp"
#include "settings.hpp"

namespace trainer {

/// The samples of one leaf (micro-batch), as BERT's inputs and targets. Each sample is "[CLS] first
/// sentence [SEP] second sentence [SEP]", padded to a fixed length.
struct Batch {
  /// These have a row for each sample. `segments` is 1 at the tokens of the second sentence.
  std::vector<std::int64_t> tokens;
  std::vector<std::int64_t> segments;
  /// For each prediction: its place in `tokens`, and the token that stood there.
  std::vector<std::int64_t> positions;
  std::vector<std::int64_t> answers;
  /// For each sample: 1 if its second sentence follows its first in the text.
  std::vector<std::int64_t> is_next;

  [[nodiscard]] std::int64_t samples() const { return std::ssize(is_next); }
  [[nodiscard]] std::int64_t predictions() const { return std::ssize(answers); }

  /// Views of all fields, for the audit's trace.
  [[nodiscard]] std::vector<distinit::TensorView> views() const;
};

/// Pairs and masks the `samples` of a split. A sample's draws come from `masking`, the step and its
/// own number, so they do not depend on its leaf or rank.
[[nodiscard]] Batch make_batch(const Corpus& corpus, Split split, const ModelShape& shape,
                               const distinit::RandomStream& masking, std::int64_t step,
                               std::span<const std::int64_t> samples);

}  // namespace trainer
