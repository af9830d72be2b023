// The SGD and AdamW of distinit-train. Every rank applies the same update to the same summed
// gradients.

#include "optimizer.hpp"

#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace trainer {
namespace {

// These are the values of the original BERT code, whose epsilon is larger than PyTorch's 1e-8.
constexpr double max_grad_norm = 1.0;
constexpr double beta1 = 0.9;
constexpr double beta2 = 0.999;
constexpr double adam_epsilon = 1e-6;
constexpr double weight_decay = 0.01;

/// Every rank holds the whole gradient, so this needs no sum over ranks.
double gradient_norm(const distinit::torch::NamedTensors& parameters) {
  double squares = 0;
  for (const auto& [name, parameter] : parameters) {
    const at::Tensor gradient = parameter.grad().flatten();
    squares += gradient.dot(gradient).item<double>();
  }
  return std::sqrt(squares);
}

}  // namespace

Optimizer::Optimizer(distinit::torch::NamedTensors parameters, UpdateRule rule,
                     double learning_rate)
    : parameters_(std::move(parameters)), rule_(rule), learning_rate_(learning_rate) {
  if (rule_ != UpdateRule::adamw) return;
  for (const auto& [name, parameter] : parameters_) {
    means_.push_back({"adamw.mean." + name, at::zeros_like(parameter)});
    mean_squares_.push_back({"adamw.mean_square." + name, at::zeros_like(parameter)});
  }
}

double Optimizer::update(std::int64_t step) {
  const double norm = gradient_norm(parameters_);
  const double clip_factor = max_grad_norm / std::max(max_grad_norm, norm);
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    if (rule_ == UpdateRule::adamw) {
      update_by_adamw(i, clip_factor, step);
    } else {
      const at::Tensor& parameter = parameters_[i].tensor;
      parameter.detach().add_(parameter.grad(), -learning_rate_ * clip_factor);
    }
  }
  return norm;
}

void Optimizer::update_by_adamw(std::size_t index, double clip_factor, std::int64_t step) {
  const at::Tensor weights = parameters_[index].tensor.detach();
  const at::Tensor& gradient = parameters_[index].tensor.grad();
  const at::Tensor& mean = means_[index].tensor;
  const at::Tensor& mean_square = mean_squares_[index].tensor;
  mean.mul_(beta1).add_(gradient, (1 - beta1) * clip_factor);
  mean_square.mul_(beta2).addcmul_(gradient, gradient, (1 - beta2) * clip_factor * clip_factor);

  // Both moving averages start from zero, which biases them by this factor.
  const auto bias_correction = [step](double decay) { return 1 - std::pow(decay, step); };
  const at::Tensor scale = mean_square.div(bias_correction(beta2)).sqrt_().add_(adam_epsilon);
  // As in BERT, biases and layer-norm gains do not decay. They are the tensors of one dimension.
  if (weights.dim() > 1) weights.mul_(1 - learning_rate_ * weight_decay);
  weights.addcdiv_(mean, scale, -learning_rate_ / bias_correction(beta1));
}

distinit::torch::NamedTensors Optimizer::state() const {
  distinit::torch::NamedTensors tensors = means_;
  tensors.insert(tensors.end(), mean_squares_.begin(), mean_squares_.end());
  return tensors;
}

}  // namespace trainer
