// Loads the CUDA plug-in, and through it NCCL, when they are first needed.

#include <dlfcn.h>

#include <filesystem>

#include "device/plugin.hpp"
#include "facts/shared_library.hpp"
#include "support/immortal.hpp"

namespace distinit::detail::device {
namespace {

/// The name has the whole version, since the plug-in's interface may change in any release. It is
/// empty in a build without CUDA.
constexpr std::string_view plugin_file = DISTINIT_CUDA_PLUGIN;

const Plugin& load_plugin() {
  if (!built_with_cuda()) {
    fail(ErrorKind::system,
         "this distinit was built without CUDA. Build it where the CUDA Toolkit and NCCL are "
         "installed, with -DDISTINIT_CUDA=ON.");
  }
  const std::filesystem::path path = own_folder() / plugin_file;
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const entry = library != nullptr ? dlsym(library, "distinit_cuda_plugin") : nullptr;
  if (entry == nullptr)
    fail(ErrorKind::system, "cannot load {}: {}. Install distinit again.", path.string(),
         dlerror());
  return *reinterpret_cast<const Plugin* (*)()>(entry)();
}

Guarded<std::string>& suggested_nccl() { return immortal<Guarded<std::string>, Nccl>(); }

}  // namespace

bool built_with_cuda() noexcept { return !plugin_file.empty(); }

const Plugin& plugin() {
  static const Plugin& loaded = load_plugin();
  return loaded;
}

Nccl& nccl() {
  static Nccl& loaded = plugin().nccl(suggested_nccl().load());
  return loaded;
}

void suggest_nccl(std::string path) { suggested_nccl().store(std::move(path)); }

std::string library_versions() {
  return fmt::format("CUDA {}, NCCL {}", plugin().cuda_version(), nccl().version());
}

}  // namespace distinit::detail::device
