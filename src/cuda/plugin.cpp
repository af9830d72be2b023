// The entry point of libdistinit_cuda. libdistinit loads this library when it first needs a GPU,
// and looks up `distinit_cuda_plugin` by name.

#include <cuda.h>

#include "cuda/bindings.hpp"
#include "support/immortal.hpp"

namespace distinit::detail::device {
namespace {

class CudaPlugin final : public Plugin {
 public:
  std::string cuda_version() override { return cuda_version_text(CUDA_VERSION); }
  Driver& driver() override { return load_driver(); }
  Nccl& nccl(std::span<const std::string> paths) override { return load_nccl(paths); }
};

}  // namespace
}  // namespace distinit::detail::device

extern "C" distinit::detail::device::Plugin* distinit_cuda_plugin() {
  return &distinit::detail::immortal<distinit::detail::device::CudaPlugin>();
}
