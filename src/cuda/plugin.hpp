#pragma once

#include <cstddef>
#include <distinit/context.hpp>
#include <distinit/dtype.hpp>
#include <distinit/label.hpp>
#include <distinit/sum.hpp>
#include <memory>
#include <span>
#include <string>

// distinit::cuda for the parts of distinit that must also run where CUDA is not installed. Each
// call does what its namesake in <distinit/cuda.hpp> does. A `stream` is a cudaStream_t.

namespace distinit::detail {

/// Elements on the rank's GPU, or in host memory on a rank that has none.
template <class Void>
struct DeviceSpan {
  Void* data = nullptr;
  std::size_t elements = 0;

  [[nodiscard]] std::size_t size() const noexcept { return elements; }
};

using DeviceInput = DeviceSpan<const void>;
using DeviceOutput = DeviceSpan<void>;

/// A `cuda::TreeSum` of any type. Takes one span for each of its sizes. An input that has its
/// number of elements but no data stands for zeros.
class DeviceSum {
 public:
  virtual ~DeviceSum() = default;

  [[nodiscard]] virtual LeafRange my_leaves() const noexcept = 0;
  [[nodiscard]] virtual std::span<const std::size_t> sizes() const noexcept = 0;
  virtual void add(int leaf, std::span<const DeviceInput> tensors, void* stream) = 0;
  virtual void finish(std::span<const DeviceOutput> totals, void* stream) = 0;
  virtual void reset() noexcept = 0;
};

class CudaPlugin {
 public:
  virtual ~CudaPlugin() = default;

  /// The loaded libraries, such as "CUDA 13.0, NCCL 2.28.9". Does not start CUDA.
  [[nodiscard]] virtual std::string versions() const = 0;

  [[nodiscard]] virtual int device(const Context& dist, int index) const = 0;
  virtual void bind_thread(const Context& dist, int index) const = 0;

  /// Collective.
  [[nodiscard]] virtual std::unique_ptr<DeviceSum> tree_sum(const Group& group, DType dtype,
                                                            int leaves,
                                                            std::span<const std::size_t> sizes,
                                                            Label label) const = 0;
  /// Collective.
  virtual void allreduce_sum(const Group& group, DType dtype, DeviceOutput values, void* stream,
                             Label label) const = 0;

  /// Fills `host` from `device` after `stream`'s earlier work, and waits for it.
  virtual void copy_to_host(const Context& dist, std::span<std::byte> host, const void* device,
                            void* stream) const = 0;

  /// Collective. Runs an `ncclAllReduce` on the world communicator, and returns how many GPUs took
  /// part. Every rank throws if NCCL cannot start or the sum is wrong.
  [[nodiscard]] virtual int try_nccl(const Context& dist) const = 0;
};

/// Whether distinit::cuda was built along with this library.
[[nodiscard]] bool built_with_cuda() noexcept;

/// Loads libdistinit_cuda from this library's folder, once. Throws the reason if it cannot.
[[nodiscard]] const CudaPlugin& cuda_plugin();

}  // namespace distinit::detail
