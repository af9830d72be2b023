#pragma once

#include <cuda_runtime_api.h>

#include "cuda/plugin.hpp"
#include "support/hidden.hpp"

// `cuda::TreeSum` and `cuda::allreduce_sum`, for a type that is known only at run time.

namespace distinit::detail::cuda {

[[nodiscard]] std::unique_ptr<DeviceSum> make_tree_sum(const Group& group, DType dtype, int leaves,
                                                       std::span<const std::size_t> sizes,
                                                       Label label);

DISTINIT_HIDDEN void sum_in_place(const Group& group, DType dtype, DeviceOutput values,
                                  cudaStream_t stream, Label label);

}  // namespace distinit::detail::cuda
