// Finds the shared libraries that this process has loaded, so that start-up can configure them.

#include "facts/shared_library.hpp"

#include <link.h>

#include <algorithm>
#include <string_view>

namespace distinit::detail {
namespace {

/// The "libcuda" of "/usr/lib/libcuda.so.1".
std::string_view stem_of_library(std::string_view path) {
  path.remove_prefix(path.rfind('/') + 1);
  return path.substr(0, path.find('.'));
}

}  // namespace

SharedLibrary SharedLibrary::if_loaded(const char* name) {
  // For a library that is not loaded, dlopen would search every folder, and some may be on a
  // network.
  const std::vector<std::string> paths = loaded_library_paths();
  if (std::ranges::count(paths, stem_of_library(name), stem_of_library) == 0) return none();
  return SharedLibrary(dlopen(name, RTLD_LAZY | RTLD_NOLOAD));
}

std::vector<std::string> loaded_library_paths() {
  std::vector<std::string> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t /*size*/, void* found) {
        if (library->dlpi_name[0] != '\0') {
          static_cast<std::vector<std::string>*>(found)->emplace_back(library->dlpi_name);
        }
        return 0;
      },
      &paths);
  return paths;
}

std::filesystem::path own_folder() {
  static const int anchor = 0;
  Dl_info library_info{};
  dladdr(&anchor, &library_info);
  return std::filesystem::absolute(library_info.dli_fname).parent_path();
}

}  // namespace distinit::detail
