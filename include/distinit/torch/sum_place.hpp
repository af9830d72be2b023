#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <cstddef>
#include <cstdint>
#include <distinit/torch/init.hpp>
#include <memory>
#include <optional>
#include <string_view>

// Not part of the public API.

namespace distinit::torch::detail {

/// Where a step's gradients are summed: in host memory, or on the rank's GPU.
class SumPlace {
 public:
  explicit SumPlace(at::Device device = at::kCPU) : device_(device) {}

  /// Why a rank whose device is `own` cannot sum on a GPU; empty if it can.
  [[nodiscard]] static std::string_view obstacle(at::Device own, bool has_parameters_there) {
    if (!own.is_cuda()) return "its LibTorch has no working CUDA";
    if (!has_parameters_there) return "its parameters are not all on distinit::torch::device()";
#ifdef DISTINIT_TORCH_HAS_CUDA_ALLOCATOR
    return "";
#else
    return "the program was compiled without CUDA's headers on its include path";
#endif
  }

  [[nodiscard]] at::Device device() const { return device_; }

  /// The calling thread's.
  [[nodiscard]] void* stream() const {
#ifdef DISTINIT_TORCH_HAS_CUDA_ALLOCATOR
    if (device_.is_cuda()) return c10::cuda::getCurrentCUDAStream(device_.index()).stream();
#endif
    return nullptr;
  }

  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes) {
    last_ =
        at::empty({static_cast<std::int64_t>(bytes)}, at::TensorOptions(device_).dtype(at::kByte));
    return {std::make_shared<at::Tensor>(last_), last_.data_ptr()};
  }

  /// A tensor over one of the totals. On a GPU it shares the allocator's storage, so that
  /// `record_stream` works, but is no view, so that `detach_` does.
  [[nodiscard]] at::Tensor total_at(const std::shared_ptr<void>& total, at::IntArrayRef sizes,
                                    at::ScalarType type) {
    if (device_.is_cpu())
      return at::from_blob(total.get(), sizes, [total](void* /*data*/) {}, type);
    const at::Tensor tensor = at::empty({0}, at::TensorOptions(device_).dtype(type));
    const std::ptrdiff_t offset =
        static_cast<char*>(total.get()) - static_cast<char*>(last_.data_ptr());
    tensor.set_(last_.storage(), offset / tensor.element_size(), sizes);
    // PyTorch cannot save a storage that is seen as several types.
    if (!shared_type_) shared_type_ = type;
    return type == shared_type_ ? tensor : tensor.clone();
  }

  void forget_totals() { last_.reset(); }

 private:
  at::Device device_;
  at::Tensor last_;
  std::optional<at::ScalarType> shared_type_;
};

}  // namespace distinit::torch::detail
