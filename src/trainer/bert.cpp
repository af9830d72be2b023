// The BERT model of distinit-train, in plain LibTorch. Only its initial weights use distinit.

#include "bert.hpp"

#include <cmath>
#include <string>

namespace trainer {
namespace {

using torch::Tensor;
using torch::nn::Embedding;
using torch::nn::LayerNorm;
using torch::nn::Linear;

LayerNorm layer_norm(int size) { return LayerNorm(torch::nn::LayerNormOptions({size}).eps(1e-12)); }

Tensor summed_cross_entropy(const Tensor& scores, const Tensor& answers) {
  return torch::nll_loss(scores.log_softmax(1), answers, {}, at::Reduction::Sum);
}

/// Draws the matrices from distinit's random stream, since LibTorch's normal draws depend on the
/// CPU. Biases start at 0, and layer-norm gains at 1.
void initialize(const torch::nn::Module& model, distinit::RandomStream random) {
  const distinit::TruncatedNormal<float> distribution(0.0F, 0.02F);
  for (const auto& parameter : model.named_parameters()) {
    const Tensor values = parameter.value().detach();
    if (values.dim() == 2) {
      random.fill(std::span(values.data_ptr<float>(), values.numel()), distribution);
    } else {
      values.fill_(parameter.key().ends_with("bias") ? 0 : 1);
    }
  }
}

}  // namespace

class EncoderLayer : public torch::nn::Module {
 public:
  EncoderLayer(const ModelShape& shape, double dropout)
      : heads_(shape.heads),
        dropout_(dropout),
        query_key_value_(
            register_module("query_key_value", Linear(shape.hidden, 3 * shape.hidden))),
        merge_(register_module("merge", Linear(shape.hidden, shape.hidden))),
        attention_norm_(register_module("attention_norm", layer_norm(shape.hidden))),
        expand_(register_module("expand", Linear(shape.hidden, shape.feed_forward))),
        contract_(register_module("contract", Linear(shape.feed_forward, shape.hidden))),
        output_norm_(register_module("output_norm", layer_norm(shape.hidden))) {}

  /// `states` is [sample, token, hidden]; `is_padding` is [sample, 1, 1, token].
  Tensor forward(const Tensor& states, const Tensor& is_padding) {
    const Tensor attended = attention_norm_(states + drop(merge_(attend(states, is_padding))));
    return output_norm_(attended + drop(contract_(torch::gelu(expand_(attended)))));
  }

 private:
  Tensor drop(const Tensor& values) const {
    return torch::dropout(values, dropout_, is_training());
  }

  Tensor attend(const Tensor& states, const Tensor& is_padding) {
    const std::int64_t head_size = states.size(2) / heads_;
    // Queries, keys and values, each [sample, head, token, head_size].
    const std::vector<Tensor> parts = query_key_value_(states)
                                          .view({states.size(0), -1, 3, heads_, head_size})
                                          .permute({2, 0, 3, 1, 4})
                                          .unbind();
    const Tensor scores = parts[0].matmul(parts[1].transpose(2, 3)) / std::sqrt(head_size);
    const Tensor attention = drop(scores.masked_fill(is_padding, -1e9).softmax(3));
    return attention.matmul(parts[2]).transpose(1, 2).flatten(2);
  }

  std::int64_t heads_;
  double dropout_;
  Linear query_key_value_;
  Linear merge_;
  LayerNorm attention_norm_;
  Linear expand_;
  Linear contract_;
  LayerNorm output_norm_;
};

Bert::Bert(const ModelShape& shape, double dropout, const distinit::RandomStream& random)
    : dropout_(dropout) {
  words_ = register_module("words", Embedding(shape.vocabulary, shape.hidden));
  positions_ = register_module("positions", Embedding(shape.tokens, shape.hidden));
  segments_ = register_module("segments", Embedding(2, shape.hidden));
  embedding_norm_ = register_module("embedding_norm", layer_norm(shape.hidden));
  for (int layer = 0; layer < shape.layers; ++layer) {
    layers_.push_back(register_module("layer" + std::to_string(layer),
                                      std::make_shared<EncoderLayer>(shape, dropout)));
  }
  word_transform_ = register_module("word_transform", Linear(shape.hidden, shape.hidden));
  word_norm_ = register_module("word_norm", layer_norm(shape.hidden));
  word_bias_ = register_parameter("word_bias", torch::empty({shape.vocabulary}));
  pooler_ = register_module("pooler", Linear(shape.hidden, shape.pooled));
  next_sentence_ = register_module("next_sentence", Linear(shape.pooled, 2));
  initialize(*this, random);
}

Losses Bert::forward(const Batch& batch) {
  const auto on_device = [&](const std::vector<std::int64_t>& values) {
    return at::tensor(values, at::kLong).to(word_bias_.device());
  };
  const Tensor tokens = on_device(batch.tokens).view({batch.samples(), -1});
  const Tensor segments = on_device(batch.segments).view_as(tokens);
  const Tensor is_padding = tokens.eq(padding_token).view({batch.samples(), 1, 1, -1});

  Tensor states = embedding_norm_(words_(tokens) + positions_->weight + segments_(segments));
  states = torch::dropout(states, dropout_, is_training());
  for (const auto& layer : layers_) states = layer->forward(states, is_padding);

  const Tensor masked = states.flatten(0, 1).index_select(0, on_device(batch.positions));
  const Tensor guesses = word_norm_(torch::gelu(word_transform_(masked)));
  const Tensor word_scores = torch::linear(guesses, words_->weight, word_bias_);
  const Tensor next_scores = next_sentence_(pooler_(states.select(1, 0)).tanh());
  return {.masked_words = summed_cross_entropy(word_scores, on_device(batch.answers)),
          .next_sentence = summed_cross_entropy(next_scores, on_device(batch.is_next))};
}

}  // namespace trainer
