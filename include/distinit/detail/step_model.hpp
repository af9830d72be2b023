#pragma once

#include <cstddef>
#include <cstdint>
#include <distinit/dtype.hpp>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// What the step driver needs of a framework's model. Not part of the public API.

namespace distinit::detail {

/// One parameter or buffer. A tensor that has several names is listed once.
struct TensorInfo {
  /// Stays the same for as long as the model holds the same tensor object.
  std::uint64_t id = 0;
  std::string name;
  /// The framework's name for the element type, such as "torch.float32".
  std::string type;
  /// Unset if `DType` lacks the element type.
  std::optional<DType> dtype{};
  std::vector<std::int64_t> shape{};
  /// The size of its values. It is 0 if they cannot be read, as for a sparse or meta tensor.
  std::size_t bytes = 0;
  /// A tensor on a device other than the rank's GPU has neither of these.
  bool is_on_gpu = false;
  bool is_on_host = false;
  bool is_parameter = false;
  bool is_trainable = false;
  /// Counts the writes to a tensor whose values cannot be read. It is 0 for any other tensor.
  std::uint64_t version = 0;
  /// Changes whenever a frozen parameter gets a gradient. It is 0 if the tensor has no gradient.
  std::uint64_t gradient_version = 0;
  /// Whether the rank holds only a shard of it. `shape` is then the whole tensor's, `bytes` and the
  /// values are the shard's, and `version` counts the writes.
  bool is_sharded = false;

  friend bool operator==(const TensorInfo&, const TensorInfo&) = default;
};

/// A BatchNorm or InstanceNorm layer that keeps running statistics.
struct NormalizationLayer {
  /// The indices of its buffers in the table.
  std::size_t mean = 0;
  std::size_t variance = 0;
  std::size_t batch_count = 0;
  /// Unset for the plain average of all batches.
  std::optional<double> momentum{};

  friend bool operator==(const NormalizationLayer&, const NormalizationLayer&) = default;
};

/// A model's parameters and buffers at one moment.
struct TensorTable {
  std::vector<TensorInfo> tensors{};
  std::vector<NormalizationLayer> normalization_layers{};
  /// The number of threads that the framework uses inside one operation.
  int threads = 1;
  /// Why the framework cannot work on the rank's GPU; empty if it can.
  std::string gpu_problem{};

  friend bool operator==(const TensorTable&, const TensorTable&) = default;
};

/// Positions in the most recent `TensorTable`.
using TensorIndices = std::span<const std::size_t>;

/// The dense values of one tensor.
struct TensorAddress {
  /// Null if the tensor's memory has been freed.
  void* data = nullptr;
  bool is_on_gpu = false;
};

/// The assignments of a micro-batch that were undone. An assignment replaces a tensor or its
/// memory, or changes `requires_grad`, where a write changes values in place.
struct UndoneAssignments {
  /// In the framework's own format. It is empty if there was nothing.
  std::string description{};
  /// The indices of the tensors that were replaced, or given new memory.
  std::vector<std::size_t> tensors{};
};

/// What a normalization layer has done in a micro-batch.
struct LayerActivity {
  bool is_training = false;
  /// How often it has run in training mode without raising its batch count, as InstanceNorm does.
  std::int64_t uncounted_calls = 0;
};

/// The hooks through which a `StepDriver` reads and changes a model. LibTorch and Python each
/// implement them. They make no decisions and do not communicate.
class StepModel {
 public:
  /// Takes a position among the hooked parameters, its dense gradient, and the current CUDA stream.
  using GradientHook = std::function<void(std::size_t position, const void* values, void* stream)>;
  using FindTensors = std::function<std::vector<std::size_t>()>;

  virtual ~StepModel() = default;

  /// Lists the model as it is now. The other members refer to the most recent table. It may return
  /// nothing if that table is still right.
  [[nodiscard]] virtual std::optional<TensorTable> read_table() = 0;
  /// The same, but the other members keep referring to the earlier table.
  [[nodiscard]] virtual std::optional<TensorTable> peek_table() = 0;
  /// Drops the references to the memory that the tensors had when the table was read. It is called
  /// between steps, when the program may move the model.
  virtual void release_memories() = 0;
  /// Refuses the framework's settings if they would make the step depend on the layout.
  virtual void check_settings() = 0;

  /// Sets whether values and gradients are passed in the GPU's memory, or in host memory.
  virtual void use_gpu(bool uses_gpu) = 0;
  /// The calling thread's current CUDA stream, or null if the GPU is not used.
  [[nodiscard]] virtual void* cuda_stream() = 0;
  /// Allocates GPU memory, or returns null if there is no room. The summed gradients lie in the
  /// latest memory that was allocated `for_sum`.
  [[nodiscard]] virtual std::shared_ptr<void> allocate(std::size_t bytes, bool for_sum) = 0;

  /// Returns the addresses of the memory that these tensors had when the table was read. A tensor
  /// is copied if it is not dense, or if the driver cannot reach its device. The addresses are
  /// valid until `return_values`.
  [[nodiscard]] virtual std::vector<TensorAddress> borrow_values(TensorIndices tensors) = 0;
  /// If the driver has written to the borrowed values, any copies go back into their tensors.
  virtual void return_values(bool were_written) = 0;

  /// Undoes what a micro-batch has assigned. `find_written` returns the tensors that it has written
  /// in place instead. That may wait for the GPU, so call it only if the answer matters. With
  /// `keeps_values`, the new values are kept for `redo_assignments`.
  [[nodiscard]] virtual UndoneAssignments undo_assignments(const FindTensors& find_written,
                                                           bool keeps_values) = 0;
  /// Makes the assignments of a description from any rank. Returns the names of the tensors that
  /// got new memory, whose values the driver then fills in.
  [[nodiscard]] virtual std::vector<std::string> redo_assignments(std::string_view description) = 0;

  /// Returns what each normalization layer has done in the micro-batch that has just ended.
  [[nodiscard]] virtual std::vector<LayerActivity> take_layer_activity() = 0;

  /// Calls `hook` whenever autograd has added to one of these gradients, until `take_gradients` or
  /// `drop_gradients`. The hook may be called from autograd's threads.
  virtual void hook_gradients(TensorIndices parameters, GradientHook hook) = 0;
  /// Takes the dense gradients away from their parameters. A parameter without one gives no value.
  /// They last until the next micro-batch's are taken, or the gradients are set or dropped.
  [[nodiscard]] virtual std::vector<std::optional<const void*>> take_gradients(
      TensorIndices parameters) = 0;
  /// Gives each of these parameters its summed gradient, in its own type and shape.
  virtual void set_gradients(TensorIndices parameters,
                             std::span<const std::shared_ptr<void>> totals) = 0;
  /// Makes autograd's own gradients the sum, in a job that has nothing to add to them. One is
  /// copied only if it shares its memory, or is not laid out as `set_gradients` would leave it.
  /// With `unused_get_zeros`, a trainable parameter that has no gradient gets zeros.
  /// Returns each gradient's address, or null. Its elements lie there without gaps, in any order.
  [[nodiscard]] virtual std::vector<void*> keep_gradients(TensorIndices parameters,
                                                          bool unused_get_zeros) = 0;
  virtual void drop_gradients(TensorIndices parameters) = 0;
};

}  // namespace distinit::detail
