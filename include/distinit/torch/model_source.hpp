#pragma once

#include <ATen/core/ivalue.h>
#include <torch/nn/functional/instancenorm.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/instancenorm.h>

#include <distinit/torch/tensors.hpp>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

// Lists the tensors and layers of whatever a `GradientSum` was given. Not part of the public API.

namespace distinit::torch::detail {

using Layers = std::vector<std::shared_ptr<const ::torch::nn::Module>>;

struct ModelParts {
  NamedTensors parameters;
  NamedTensors buffers{};
  Layers layers{};
};

/// Returns a model's parts as they are at the time of the call.
using ModelSource = std::function<ModelParts()>;

/// The buffers of a BatchNorm or InstanceNorm layer.
struct RunningBuffers {
  at::Tensor mean;
  at::Tensor variance;
  at::Tensor batch_count;
  std::optional<double> momentum;
  /// InstanceNorm does not raise its batch count.
  bool counts_batches;
};

template <class Layer, class... OtherLayers>
std::optional<RunningBuffers> running_buffers_as(const ::torch::nn::Module& module,
                                                 bool counts_batches) {
  if (const auto* const layer = dynamic_cast<const Layer*>(&module)) {
    RunningBuffers buffers{layer->running_mean, layer->running_var, layer->num_batches_tracked,
                           std::nullopt, counts_batches};
    if (const c10::optional<double> momentum = layer->options.momentum())
      buffers.momentum = *momentum;
    return buffers;
  }
  if constexpr (sizeof...(OtherLayers) > 0)
    return running_buffers_as<OtherLayers...>(module, counts_batches);
  return std::nullopt;
}

/// Returns the buffers of a BatchNorm or InstanceNorm layer, and nothing for any other layer.
inline std::optional<RunningBuffers> running_buffers_of(const ::torch::nn::Module& layer) {
  namespace nn = ::torch::nn;
  auto buffers = running_buffers_as<nn::BatchNorm1dImpl, nn::BatchNorm2dImpl, nn::BatchNorm3dImpl>(
      layer, /*counts_batches=*/true);
  if (buffers) return buffers;
  return running_buffers_as<nn::InstanceNorm1dImpl, nn::InstanceNorm2dImpl, nn::InstanceNorm3dImpl>(
      layer, /*counts_batches=*/false);
}

ModelParts parts_of(const Module auto& module) {
  ModelParts parts{parameters_of(module)};
  for (const auto& item : module.named_buffers())
    parts.buffers.push_back({item.key(), item.value()});
  if constexpr (requires { module.modules(false); }) {
    for (const auto& layer : module.modules(/*include_self=*/false)) parts.layers.push_back(layer);
  }
  return parts;
}

inline ModelSource source_of(const NamedTensors& parameters) {
  return [parameters] { return ModelParts{parameters}; };
}

/// A module that a `shared_ptr` owns is read again at each step. Any other module is read only
/// once, since it may be moved or destroyed.
ModelSource source_of(const Module auto& module) {
  if constexpr (requires { module.weak_from_this().lock()->named_modules(); }) {
    if (const auto held = module.weak_from_this().lock()) {
      return [held] {
        ModelParts parts = parts_of(*held);
        parts.layers.push_back(held);
        return parts;
      };
    }
  }
  return [parts = parts_of(module)] { return parts; };
}

}  // namespace distinit::torch::detail
