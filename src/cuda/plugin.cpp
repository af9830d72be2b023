// The entry point of libdistinit_cuda. libdistinit loads this library when it first needs a GPU,
// and looks up `distinit_cuda_plugin` by name.

#include <cuda.h>

#include "cuda/bindings.hpp"

extern "C" const distinit::detail::device::Plugin* distinit_cuda_plugin() {
  using namespace distinit::detail::device;
  static constexpr Plugin functions{[] { return cuda_version_text(CUDA_VERSION); }, load_driver,
                                    load_nccl};
  return &functions;
}
