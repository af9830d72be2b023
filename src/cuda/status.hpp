#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <distinit/error.hpp>
#include <string>
#include <string_view>

#include "support/fail.hpp"
#include "support/hidden.hpp"

namespace distinit::detail::cuda {

/// CUDA or NCCL refused on this rank, and no other rank knows of it yet.
class GpuError : public Error {
 public:
  explicit GpuError(std::string_view message) : Error(ErrorKind::system, with_own_name(message)) {}
};

/// Throw a `GpuError` that names `action`, the code and its remedy. In progress is no error.
DISTINIT_HIDDEN void check(cudaError_t code, std::string_view action);
DISTINIT_HIDDEN void check(ncclResult_t code, std::string_view action);

/// Of the loaded library, such as "2.28.9".
[[nodiscard]] std::string nccl_version();

}  // namespace distinit::detail::cuda
