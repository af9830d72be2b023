#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <distinit/random.hpp>
#include <memory>
#include <vector>

#include "batch.hpp"
#include "settings.hpp"

namespace trainer {

/// The cross-entropies of a micro-batch, summed over its predictions. They are not averaged,
/// because micro-batches hold different numbers of predictions.
struct Losses {
  torch::Tensor masked_words;
  torch::Tensor next_sentence;
};

class EncoderLayer;

/// BERT with both of its pre-training heads. The word embeddings also score the predictions.
class Bert : public torch::nn::Module {
 public:
  /// Builds the model on the CPU. The weights come from `random`, so they are the same on any rank
  /// and processor.
  Bert(const ModelShape& shape, double dropout, const distinit::RandomStream& random);

  /// Needs at least one sample.
  [[nodiscard]] Losses forward(const Batch& batch);

 private:
  double dropout_;
  torch::nn::Embedding words_{nullptr};
  torch::nn::Embedding positions_{nullptr};
  torch::nn::Embedding segments_{nullptr};
  torch::nn::LayerNorm embedding_norm_{nullptr};
  std::vector<std::shared_ptr<EncoderLayer>> layers_;
  torch::nn::Linear word_transform_{nullptr};
  torch::nn::LayerNorm word_norm_{nullptr};
  torch::Tensor word_bias_;
  torch::nn::Linear pooler_{nullptr};
  torch::nn::Linear next_sentence_{nullptr};
};

}  // namespace trainer
