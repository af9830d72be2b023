#pragma once

#include <cstdint>
#include <distinit/torch/tensors.hpp>

#include "settings.hpp"

namespace trainer {

/// SGD or AdamW at a constant rate, on gradients clipped to a norm of 1. LibTorch's optimizers
/// would work too, but their state tensors have no names under which a checkpoint could store them.
class Optimizer {
 public:
  Optimizer(distinit::torch::NamedTensors parameters, UpdateRule rule, double learning_rate);

  /// Takes step number `step`, counted from 1, and leaves the gradients as they are. Returns their
  /// norm before clipping.
  double update(std::int64_t step);

  /// The tensors that the optimizer keeps from step to step.
  [[nodiscard]] distinit::torch::NamedTensors state() const;

 private:
  void update_by_adamw(std::size_t index, double clip_factor, std::int64_t step);

  distinit::torch::NamedTensors parameters_;
  UpdateRule rule_;
  double learning_rate_;
  distinit::torch::NamedTensors means_;
  distinit::torch::NamedTensors mean_squares_;
};

}  // namespace trainer
