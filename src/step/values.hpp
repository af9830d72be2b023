#pragma once

#include <cstddef>
#include <cstdint>
#include <distinit/detail/step_model.hpp>
#include <distinit/group.hpp>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "device/stream_order.hpp"
#include "step/table.hpp"

namespace distinit::detail {

/// The GPU's kernels can reach pinned host memory, and not ordinary host memory.
enum class Residence { host, pinned, gpu };

/// Where one tensor's values are copied to or from.
struct ValuePlace {
  std::byte* data = nullptr;
  Residence residence = Residence::host;
  /// It may be set only if a kernel makes the copy, between a tensor on the GPU and memory that the
  /// GPU can reach.
  device::IfChanged condition{};
};

/// The step driver's own memory, such as a copy of a tensor.
struct ValueBuffer {
  std::shared_ptr<void> memory{};
  std::size_t bytes = 0;
  Residence residence = Residence::host;

  [[nodiscard]] ValuePlace at(std::size_t offset) const {
    return {static_cast<std::byte*>(memory.get()) + offset, residence};
  }
  [[nodiscard]] Address address() const { return address_of(memory.get()); }
};

/// Lays tensors out one after another in a buffer, each aligned for vectors.
struct PackedTensors {
  PackedTensors() = default;
  PackedTensors(const StepTable& table, TensorIndices indices);

  /// The tensors' places, if the first lies at `start`.
  [[nodiscard]] std::vector<ValuePlace> places_from(ValuePlace start) const;

  std::vector<std::size_t> tensors;
  std::vector<std::size_t> offsets;
  std::size_t bytes = 0;
};

/// The hashes of some tensors at one moment, by position. `TensorValues` takes and reads them.
class TensorHashes {
 public:
  /// The address of a hash in the GPU's memory, or 0 if the host has computed it.
  [[nodiscard]] Address address_on_gpu(std::size_t position) const {
    return is_on_gpu_[position] ? on_gpu_.address() + position * sizeof(std::uint64_t) : 0;
  }

 private:
  friend class TensorValues;

  std::vector<bool> is_on_gpu_;
  std::vector<std::uint64_t> by_host_;
  ValueBuffer on_gpu_;
  /// The copy of `on_gpu_` that the host reads.
  ValueBuffer arrived_;
};

/// Hashes, reads and writes the values of a model's tensors, in host memory or on the GPU. It
/// borrows their addresses from the `StepModel` for each call.
///
/// The GPU's work is queued on the framework's current CUDA stream. The host waits only when it
/// asks for a result, and when values cross between the GPU and ordinary host memory.
class TensorValues {
 public:
  /// `model` and `table` must outlive it.
  TensorValues(Group group, StepModel& model, const StepTable& table)
      : group_(std::move(group)), model_(model), table_(table) {}

  /// Sets whether tensors on the GPU are handled there. Otherwise they go through host memory.
  void use_gpu(bool uses_gpu);
  [[nodiscard]] bool uses_gpu() const { return gpu_ != nullptr; }

  /// Equal values give equal hashes on ranks that agree in `use_gpu`.
  void hash(TensorIndices tensors, TensorHashes& hashes);
  [[nodiscard]] std::uint64_t hash_at(const TensorHashes& hashes, std::size_t position);

  /// Gives `buffer` this size and residence, which is the host unless the GPU is used. Returns true
  /// if that has taken new memory.
  bool reserve(ValueBuffer& buffer, std::size_t bytes, Residence residence);

  /// `read` copies each tensor to the place at the same position. `write` copies back.
  void read(TensorIndices tensors, std::span<const ValuePlace> places);
  void write(TensorIndices tensors, std::span<const ValuePlace> places);

  /// Calls `queue_work` with the GPU's driver and the current stream, in order with the other work.
  void on_gpu(const std::function<void(device::Driver&, device::Stream)>& queue_work);
  /// Returns once the host may read all that has been copied to pinned memory.
  void wait();

 private:
  enum class Direction { read, write };

  void copy(TensorIndices tensors, std::span<const ValuePlace> places, Direction direction);

  Group group_;
  StepModel& model_;
  const StepTable& table_;
  /// Null unless the GPU is used.
  const device::OwnGpu* gpu_ = nullptr;
  std::optional<device::StreamOrder> order_;
  bool has_queued_work_ = false;
};

}  // namespace distinit::detail
