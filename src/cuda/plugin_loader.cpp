// Part of libdistinit, so it needs no CUDA.

#include <dlfcn.h>

#include <filesystem>

#include "cuda/plugin.hpp"
#include "support/fail.hpp"

namespace distinit::detail {
namespace {

/// With the whole version, since the interface may change in any release.
constexpr std::string_view plugin_file = DISTINIT_CUDA_PLUGIN;

const CudaPlugin& load_plugin() {
  if (!built_with_cuda()) {
    fail(ErrorKind::system,
         "this distinit was built without CUDA. Build it where the CUDA Toolkit and NCCL are "
         "installed, with -DDISTINIT_CUDA=ON.");
  }
  Dl_info own{};
  dladdr(plugin_file.data(), &own);
  const auto path = std::filesystem::path(own.dli_fname).replace_filename(plugin_file);
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const entry = library != nullptr ? dlsym(library, "distinit_cuda_plugin") : nullptr;
  if (entry == nullptr) {
    fail(ErrorKind::system,
         "cannot load {}: {}. It needs the CUDA runtime and NCCL on LD_LIBRARY_PATH.",
         path.string(), dlerror());
  }
  return *reinterpret_cast<const CudaPlugin* (*)()>(entry)();
}

}  // namespace

bool built_with_cuda() noexcept { return !plugin_file.empty(); }

const CudaPlugin& cuda_plugin() {
  static const CudaPlugin& plugin = load_plugin();
  return plugin;
}

}  // namespace distinit::detail
