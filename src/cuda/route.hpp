#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <span>

#include "cuda/plugin.hpp"

// The two ways for a sum to travel. Their callers have checked every argument, made the rank's GPU
// current, and entered the collective call.

namespace distinit::detail::cuda {

struct SumShape {
  DType dtype;
  int leaves;
  std::size_t elements;
};

/// The spans of a call add up to `elements`. An input without data stands for zeros.
class Route {
 public:
  virtual ~Route() = default;

  virtual void add(int leaf, std::span<const DeviceInput> values, cudaStream_t stream) = 0;
  /// Takes the memory that the next two need. It comes before the collective call is entered.
  virtual void reserve() = 0;
  virtual void finish(std::span<const DeviceOutput> totals, cudaStream_t stream) = 0;
  /// Instead of `add` and `finish`, where each rank has one leaf.
  virtual void sum_in_place(void* values, cudaStream_t stream) = 0;
  virtual void reset() noexcept = 0;
};

/// Collective the first time, when it starts NCCL.
[[nodiscard]] std::unique_ptr<Route> route_by_nccl(const Context& dist, SumShape shape);

[[nodiscard]] std::unique_ptr<Route> route_by_host(const Group& group, SumShape shape);

}  // namespace distinit::detail::cuda
