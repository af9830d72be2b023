#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <distinit/detail/step_model.hpp>
#include <distinit/torch/init.hpp>
#include <distinit/torch/model_source.hpp>
#include <distinit/torch/tensors.hpp>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

// Not part of the public API.

namespace distinit::torch::detail {

/// A LibTorch model's parameters and buffers at one moment. It holds the table that describes them
/// to the step driver, and the tensors behind the table's rows. It copies no values.
class ModelSnapshot {
 public:
  ModelSnapshot() = default;

  /// `gpu` is the rank's device, which is the CPU if LibTorch has no GPU to use.
  ModelSnapshot(const ModelParts& parts, at::Device gpu) {
    for (const NamedTensor& item : parts.parameters) add(item, /*is_parameter=*/true, gpu);
    for (const NamedTensor& item : parts.buffers) add(item, /*is_parameter=*/false, gpu);
    for (const auto& layer : parts.layers) add_if_normalization(layer);
    table.threads = at::get_num_threads();
    if (!gpu.is_cuda()) table.gpu_problem = "its LibTorch has no working CUDA";
#ifndef DISTINIT_TORCH_HAS_CUDA_ALLOCATOR
    if (gpu.is_cuda())
      table.gpu_problem = "the program was compiled without CUDA's headers on its include path";
#endif
  }

  distinit::detail::TensorTable table;
  /// The model's tensors, by index in the table.
  std::vector<at::Tensor> tensors;
  /// Aliases of `tensors`, which keep the original memory if `set_data` replaces it. An alias is
  /// undefined if the tensor's values cannot be read.
  std::vector<at::Tensor> memories;
  /// The table's normalization layers, each with whether it counts its batches.
  std::vector<std::pair<Layers::value_type, bool>> normalization_layers;

 private:
  void add(const NamedTensor& item, bool is_parameter, at::Device gpu) {
    const at::Tensor& tensor = item.tensor;
    // LibTorch lists a shared tensor under each of its names.
    if (!tensor.defined() ||
        !index_of_.emplace(tensor.unsafeGetTensorImpl(), tensors.size()).second)
      return;
    const bool is_readable =
        tensor.layout() == at::kStrided && !tensor.is_quantized() && has_values(tensor);
    const bool is_trainable = is_parameter && tensor.requires_grad();
    distinit::detail::TensorInfo& info = table.tensors.emplace_back();
    info.id = reinterpret_cast<std::uintptr_t>(tensor.unsafeGetTensorImpl());
    info.name = item.name;
    info.type = c10::toString(tensor.scalar_type());
    info.dtype = dtype_for(tensor.scalar_type());
    if (!tensor.is_nested()) info.shape = tensor.sizes().vec();
    info.bytes = is_readable ? tensor.nbytes() : 0;
    info.is_on_gpu = gpu.is_cuda() && tensor.device() == gpu;
    info.is_on_host = tensor.is_cpu();
    info.is_parameter = is_parameter;
    info.is_trainable = is_trainable;
    if (!is_readable && !tensor.is_inference()) info.version = tensor._version();
    if (is_parameter && !is_trainable && tensor.grad().defined()) {
      info.gradient_version =
          reinterpret_cast<std::uintptr_t>(tensor.grad().unsafeGetTensorImpl()) +
          tensor.grad()._version();
    }
    tensors.push_back(tensor);
    memories.push_back(is_readable ? tensor.variable_data() : at::Tensor());
  }

  void add_if_normalization(const std::shared_ptr<const ::torch::nn::Module>& layer) {
    const std::optional<RunningBuffers> buffers = running_buffers_of(*layer);
    if (!buffers) return;
    std::vector<std::size_t> indices;
    for (const at::Tensor& tensor : {buffers->mean, buffers->variance, buffers->batch_count}) {
      const auto found = index_of_.find(tensor.unsafeGetTensorImpl());
      if (found == index_of_.end() || table.tensors[found->second].bytes == 0) return;
      indices.push_back(found->second);
    }
    table.normalization_layers.push_back({indices[0], indices[1], indices[2], buffers->momentum});
    normalization_layers.emplace_back(layer, buffers->counts_batches);
  }

  std::unordered_map<const c10::TensorImpl*, std::size_t> index_of_;
};

}  // namespace distinit::torch::detail
