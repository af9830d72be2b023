#include "cuda/status.hpp"

#include "support/text.hpp"

namespace distinit::detail::cuda {
namespace {

std::string_view remedy_for(cudaError_t code) {
  switch (code) {
    case cudaErrorInsufficientDriver:
      return " Install a driver that is as new as this CUDA runtime, or set gpus=none.";
    case cudaErrorStubLibrary:
      return " Take the toolkit's stubs folder off LD_LIBRARY_PATH.";
    case cudaErrorNoDevice:
      return " CUDA_VISIBLE_DEVICES must not change after dist_init().";
    case cudaErrorDevicesUnavailable:
      return " The GPU's compute mode bars this process: see `nvidia-smi -q -d COMPUTE`.";
    case cudaErrorMemoryAllocation:
      return " Free some of the GPU's memory, or put fewer ranks on it.";
    case cudaErrorNoKernelImageForDevice:
      return " Build distinit with this GPU in DISTINIT_CUDA_ARCHITECTURES.";
    default:
      return "";
  }
}

}  // namespace

void check(cudaError_t code, std::string_view action) {
  if (code == cudaSuccess) return;
  cudaGetLastError();  // Else the caller's next check of a kernel launch would get it too.
  throw GpuError(fmt::format("{} failed: {} (CUDA error {}).{}", action, cudaGetErrorString(code),
                             static_cast<int>(code), remedy_for(code)));
}

void check(ncclResult_t code, std::string_view action) {
  if (code == ncclSuccess || code == ncclInProgress) return;
  const char* const last = ncclGetLastError(nullptr);
  const std::string_view details = trimmed(last != nullptr ? last : "");
  throw GpuError(fmt::format("{} failed: {} (NCCL error {}){}{}. NCCL_DEBUG=INFO shows more.",
                             action, ncclGetErrorString(code), static_cast<int>(code),
                             details.empty() ? "" : ": ", details));
}

std::string nccl_version() {
  int code = 0;
  check(ncclGetVersion(&code), "ncclGetVersion");
  return fmt::format("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
}

}  // namespace distinit::detail::cuda
