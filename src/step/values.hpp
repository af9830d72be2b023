#pragma once

#include <cstddef>
#include <cstdint>
#include <distinit/detail/step_model.hpp>
#include <distinit/group.hpp>
#include <memory>
#include <span>
#include <vector>

#include "step/table.hpp"

namespace distinit::detail {

/// A copy of one tensor's values, in host memory or on the GPU.
struct ValueCopy {
  std::shared_ptr<void> memory{};
  std::size_t bytes = 0;
  bool is_on_gpu = false;

  [[nodiscard]] TensorAddress address() const { return {memory.get(), is_on_gpu}; }
};

/// Hashes, reads and writes the values of a model's tensors, in host memory or on the GPU. It
/// borrows their addresses from the `StepModel` for each call. GPU work is queued on the
/// framework's current CUDA stream, and results in host memory are complete when a call returns.
class TensorValues {
 public:
  /// `model` and `table` must outlive it.
  TensorValues(Group group, StepModel& model, const StepTable& table)
      : group_(std::move(group)), model_(model), table_(table) {}

  /// Sets whether tensors on the GPU are handled there. Otherwise they go through host memory.
  void use_gpu(bool uses_gpu);

  /// Returns one hash for each tensor. Equal values give equal hashes on ranks that agree in
  /// `use_gpu`.
  [[nodiscard]] std::vector<std::uint64_t> hashes_of(TensorIndices tensors);

  /// Allocates `copy` for the tensor. With `stays_on_device`, a tensor on the GPU gets GPU memory.
  void reserve(ValueCopy& copy, std::size_t tensor, bool stays_on_device);

  /// `read` copies each tensor to the address at the same position in `places`. `write` copies
  /// back.
  void read(TensorIndices tensors, std::span<const TensorAddress> places);
  void write(TensorIndices tensors, std::span<const TensorAddress> places);

  /// These do the same with one buffer in host memory, in which the tensors lie end to end.
  [[nodiscard]] std::vector<std::byte> read_packed(TensorIndices tensors);
  void write_packed(TensorIndices tensors, std::span<std::byte> bytes);
  [[nodiscard]] std::size_t packed_size(TensorIndices tensors) const;

 private:
  enum class Direction { read, write };

  void copy(TensorIndices tensors, std::span<const TensorAddress> places, Direction direction);
  [[nodiscard]] std::vector<TensorAddress> places_in(std::byte* bytes, TensorIndices tensors) const;

  Group group_;
  StepModel& model_;
  const StepTable& table_;
  bool uses_gpu_ = false;
};

}  // namespace distinit::detail
