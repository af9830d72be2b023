#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <distinit/detail/step_model.hpp>
#include <distinit/error.hpp>
#include <distinit/torch/assignments.hpp>
#include <distinit/torch/hooks.hpp>
#include <distinit/torch/init.hpp>
#include <distinit/torch/model_snapshot.hpp>
#include <list>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

// Not part of the public API.

namespace distinit::torch::detail {

using distinit::detail::TensorAddress;
using distinit::detail::TensorIndices;
using distinit::detail::TensorTable;

/// Lets the step driver read and change a LibTorch model. It lists the tensors, lends their memory,
/// hooks autograd, and sets the summed gradients. The driver makes all decisions. This class is in
/// a header so that it is compiled against the program's own LibTorch.
class TorchModel final : public distinit::detail::StepModel {
 public:
  TorchModel(const Context& dist, ModelSource source)
      : dist_(dist), source_(std::move(source)), own_device_(device(dist)) {}

  std::optional<TensorTable> read_table() override {
    snapshot_ = ModelSnapshot(source_(), own_device_);
    return snapshot_.table;
  }

  std::optional<TensorTable> peek_table() override {
    return ModelSnapshot(source_(), own_device_).table;
  }

  void release_memories() override { snapshot_.memories.clear(); }

  void check_settings() override { require_switches_as_set_up(dist_); }

  void use_gpu(bool uses_gpu) override { sum_device_ = uses_gpu ? own_device_ : at::kCPU; }

  void* cuda_stream() override {
#ifdef DISTINIT_TORCH_HAS_CUDA_ALLOCATOR
    if (sum_device_.is_cuda()) return c10::cuda::getCurrentCUDAStream(sum_device_.index()).stream();
#endif
    return nullptr;
  }

  std::shared_ptr<void> allocate(std::size_t bytes, bool for_sum) override {
    at::Tensor memory;
    if (for_sum) totals_.reset();
    try {
      memory = at::empty({static_cast<std::int64_t>(bytes)},
                         at::TensorOptions(sum_device_).dtype(at::kByte));
    } catch (const c10::OutOfMemoryError&) {
      return nullptr;
    }
    if (for_sum) totals_ = memory;
    return {std::make_shared<at::Tensor>(memory), memory.data_ptr()};
  }

  std::vector<TensorAddress> borrow_values(TensorIndices tensors) override {
    staged_.clear();
    std::vector<TensorAddress> addresses(tensors.size());
    for (std::size_t position = 0; position < tensors.size(); ++position) {
      const at::Tensor& memory = snapshot_.memories[tensors[position]];
      if (!has_values(memory)) continue;
      at::Tensor dense = memory;
      const at::Device target = memory.device() == sum_device_ ? sum_device_ : at::kCPU;
      if (memory.device() != target || !memory.is_non_overlapping_and_dense()) {
        dense = in_memory_order(memory).to(target).contiguous();
        staged_.emplace_back(in_memory_order(memory), dense);
      }
      addresses[position] = {dense.data_ptr(), dense.is_cuda()};
    }
    return addresses;
  }

  void return_values(bool were_written) override {
    for (const auto& [memory, copy] : std::exchange(staged_, {})) {
      if (were_written) memory.copy_(copy);
    }
  }

  distinit::detail::UndoneAssignments undo_assignments(const FindTensors& /*find_written*/,
                                                       bool keeps_values) override {
    return assignments_.undo(snapshot_, keeps_values);
  }

  std::vector<std::string> redo_assignments(std::string_view description) override {
    return assignments_.redo(snapshot_, description);
  }

  /// LibTorch has no hook for a layer's calls, so a micro-batch counts as one.
  std::vector<distinit::detail::LayerActivity> take_layer_activity() override {
    std::vector<distinit::detail::LayerActivity> activity;
    activity.reserve(snapshot_.normalization_layers.size());
    for (const auto& [layer, counts_batches] : snapshot_.normalization_layers)
      activity.push_back({layer->is_training(), layer->is_training() && !counts_batches ? 1 : 0});
    return activity;
  }

  void hook_gradients(TensorIndices parameters, GradientHook hook) override {
    gradients_.clear();
    offered_.assign(parameters.size(), {});
    for (std::size_t position = 0; position < parameters.size(); ++position) {
      const at::Tensor& tensor = snapshot_.tensors[parameters[position]];
      if (!tensor.requires_grad() || !tensor.is_leaf() || tensor.device() != sum_device_) continue;
      hooks_.emplace_back(tensor, [this, hook, position, index = parameters[position]] {
        // An unusual gradient waits for `take_gradients`, where an error can reach all ranks.
        const at::Tensor& gradient = snapshot_.tensors[index].grad();
        if (!gradient.defined() || gradient.layout() != at::kStrided || !has_values(gradient) ||
            !fits(index, gradient))
          return;
        const at::Tensor values = dense_gradient(index, gradient);
        if (!values.is_cpu()) offered_[position].push_back(values);
        hook(position, values.data_ptr(), cuda_stream());
      });
    }
  }

  /// Leaves the gradients undefined, so that autograd moves the next ones in and adds nothing.
  std::vector<std::optional<const void*>> take_gradients(TensorIndices parameters) override {
    hooks_.clear();
    gradients_.clear();
    std::vector<std::optional<const void*>> values(parameters.size());
    for (std::size_t position = 0; position < parameters.size(); ++position) {
      const std::size_t index = parameters[position];
      const at::Tensor& tensor = snapshot_.tensors[index];
      const at::Tensor gradient = std::exchange(tensor.mutable_grad(), {});
      // The driver refuses a parameter that has been converted or resized.
      if (!gradient.defined() || !fits(index, tensor)) continue;
      values[position] = gradients_.emplace_back(dense_gradient(index, gradient)).data_ptr();
    }
    return values;
  }

  void set_gradients(TensorIndices parameters,
                     std::span<const std::shared_ptr<void>> totals) override {
    release_gradients();
    for (std::size_t position = 0; position < parameters.size(); ++position) {
      const at::Tensor& tensor = snapshot_.tensors[parameters[position]];
      tensor.mutable_grad() = laid_out_like(tensor, tensor_over(totals[position], tensor));
    }
    totals_.reset();
  }

  std::vector<void*> keep_gradients(TensorIndices parameters, bool unused_get_zeros) override {
    std::vector<void*> addresses;
    addresses.reserve(parameters.size());
    for (const std::size_t index : parameters) {
      const at::Tensor& tensor = snapshot_.tensors[index];
      at::Tensor& gradient = tensor.mutable_grad();
      if (!gradient.defined()) {
        if (unused_get_zeros && tensor.requires_grad()) gradient = at::zeros_like(tensor);
      } else if (!fits(index, gradient) || !is_own_plain_gradient(tensor, gradient)) {
        gradient = at::empty_like(tensor).copy_(dense_gradient(index, gradient));
      }
      addresses.push_back(gradient.defined() ? gradient.data_ptr() : nullptr);
    }
    return addresses;
  }

  void drop_gradients(TensorIndices parameters) override {
    release_gradients();
    for (const std::size_t index : parameters) snapshot_.tensors[index].mutable_grad().reset();
  }

 private:
  /// Returns a view whose dimensions are sorted by decreasing stride.
  static at::Tensor in_memory_order(const at::Tensor& tensor) {
    std::vector<std::int64_t> order(tensor.dim());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(),
                             [&](std::int64_t dimension) { return tensor.stride(dimension); });
    return tensor.permute(order);
  }

  /// Fused optimizers need a gradient to be laid out as its parameter is.
  static at::Tensor laid_out_like(const at::Tensor& parameter, const at::Tensor& values) {
    if (!parameter.is_contiguous()) return at::empty_like(parameter).copy_(values);
    // A contiguous tensor may have any stride in a dimension of length 1.
    at::Tensor gradient = values.to(parameter.device());
    if (gradient.strides() != parameter.strides())
      gradient.as_strided_(parameter.sizes(), parameter.strides());
    return gradient;
  }

  /// Whether `gradient` is laid out as its parameter is, in memory that nobody else uses.
  static bool is_own_plain_gradient(const at::Tensor& parameter, const at::Tensor& gradient) {
    return gradient.layout() == at::kStrided && has_values(gradient) && !gradient.requires_grad() &&
           !gradient.is_neg() && gradient.strides() == parameter.strides() &&
           gradient.use_count() == 1 && gradient.storage().use_count() == 1 &&
           gradient.storage().resizable() && gradient.storage().nbytes() == gradient.nbytes();
  }

  /// Whether `tensor` has the type and shape that the table gives at `index`.
  [[nodiscard]] bool fits(std::size_t index, const at::Tensor& tensor) const {
    const distinit::detail::TensorInfo& info = snapshot_.table.tensors[index];
    return dtype_for(tensor.scalar_type()) == info.dtype && tensor.sizes().equals(info.shape);
  }

  [[nodiscard]] at::Tensor dense_gradient(std::size_t index, const at::Tensor& gradient) const {
    const std::string& name = snapshot_.table.tensors[index].name;
    if (!fits(index, gradient)) {
      throw Error(ErrorKind::input,
                  c10::str("the gradient of '", name, "' is ", gradient.scalar_type(),
                           gradient.sizes(), "; give it the type and shape of the parameter"));
    }
    return dense_on(sum_device_, name, gradient);
  }

  /// Wraps a summed gradient in a tensor. On a GPU the tensor shares the allocator's storage, so
  /// that `record_stream` works. It is not a view, so that `detach_` works too.
  [[nodiscard]] at::Tensor tensor_over(const std::shared_ptr<void>& total,
                                       const at::Tensor& parameter) {
    const at::ScalarType type = parameter.scalar_type();
    if (sum_device_.is_cpu())
      return at::from_blob(total.get(), parameter.sizes(), [total](void* /*data*/) {}, type);
    const at::Tensor tensor = at::empty({0}, at::TensorOptions(sum_device_).dtype(type));
    const std::ptrdiff_t offset =
        static_cast<char*>(total.get()) - static_cast<char*>(totals_.data_ptr());
    tensor.set_(totals_.storage(), offset / tensor.element_size(), parameter.sizes());
    // PyTorch cannot save a storage that is seen as several types.
    if (!shared_type_) shared_type_ = type;
    return type == shared_type_ ? tensor : tensor.clone();
  }

  void release_gradients() {
    hooks_.clear();
    gradients_.clear();
    offered_.clear();
  }

  Context dist_;
  ModelSource source_;
  at::Device own_device_;
  /// The device on which the step's gradients are summed.
  at::Device sum_device_ = at::kCPU;

  ModelSnapshot snapshot_;
  Assignments assignments_;
  /// Borrowed tensors, each with the dense copy that the driver works on.
  std::vector<std::pair<at::Tensor, at::Tensor>> staged_;

  std::list<AccumulateGradHook> hooks_;
  /// The gradients of the most recent micro-batch.
  std::vector<at::Tensor> gradients_;
  /// For each hooked parameter, the gradients that the GPU may still have to read.
  std::vector<std::vector<at::Tensor>> offered_;
  /// The GPU memory in which the step's summed gradients lie.
  at::Tensor totals_;
  /// Only gradients of this type share the storage of `totals_`. The others are copies.
  std::optional<at::ScalarType> shared_type_;
};

}  // namespace distinit::torch::detail
