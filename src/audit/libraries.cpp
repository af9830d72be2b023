// Finds the versions of the loaded libraries for a trace's header, so that `check` and `diff` can
// name a changed library as the cause of a difference.

#include "audit/libraries.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <link.h>

#include <array>
#include <cstring>
#include <filesystem>
#include <span>
#include <string_view>
#include <vector>

#include "support/text.hpp"
#include "transport/mpi.hpp"

namespace distinit::detail {
namespace {

struct KnownLibrary {
  std::string_view name;
  std::string_view file_prefix;
};

constexpr auto known_libraries = std::to_array<KnownLibrary>({
    {"LibTorch", "libtorch_cpu."},
    {"LibTorch CUDA", "libtorch_cuda."},
    {"OpenBLAS", "libopenblas"},
    {"OpenBLAS (SciPy's)", "libscipy_openblas"},
    {"BLAS", "libblas."},
    {"BLIS", "libblis"},
    {"MKL", "libmkl_core."},
    {"MKL", "libmkl_rt."},
    {"oneDNN", "libdnnl."},
    {"portable kernels", "libdistinit_portable."},
    {"libm", "libm.so"},
    {"libstdc++", "libstdc++."},
    {"CUDA driver", "libcuda.so"},
    {"CUDA", "libcudart"},
    {"cuBLAS", "libcublas.so"},
    {"cuDNN", "libcudnn.so"},
    {"NCCL", "libnccl.so"},
});

struct LoadedObject {
  /// Empty for the program itself.
  std::string path;
  std::string build_id;
};

/// The start of the linker's hash, which tells builds apart where the file name has no version.
std::string build_id_in(std::span<const unsigned char> notes, std::size_t alignment) {
  constexpr std::size_t shown_bytes = 6;
  const auto padded = [&](std::size_t size) {
    return (size + alignment - 1) / alignment * alignment;
  };
  for (ElfW(Nhdr) note{}; notes.size() >= sizeof note;) {
    std::memcpy(&note, notes.data(), sizeof note);
    const std::size_t content = padded(sizeof note + note.n_namesz);
    const std::size_t end = padded(content + note.n_descsz);
    if (end > notes.size()) break;
    if (note.n_type == NT_GNU_BUILD_ID && note.n_descsz >= shown_bytes) {
      std::string id;
      for (const auto byte : notes.subspan(content, shown_bytes)) id += fmt::format("{:02x}", byte);
      return id;
    }
    notes = notes.subspan(end);
  }
  return {};
}

std::vector<LoadedObject> loaded_objects() {
  std::vector<LoadedObject> objects;
  const auto add = [](dl_phdr_info* info, std::size_t /*size*/, void* list) {
    LoadedObject& object = static_cast<std::vector<LoadedObject>*>(list)->emplace_back();
    object.path = info->dlpi_name;
    for (const ElfW(Phdr) & segment : std::span(info->dlpi_phdr, info->dlpi_phnum)) {
      if (segment.p_type != PT_NOTE || !object.build_id.empty()) continue;
      // NOLINTNEXTLINE(performance-no-int-to-ptr): the loader gives addresses as numbers.
      const auto* notes = reinterpret_cast<const unsigned char*>(info->dlpi_addr + segment.p_vaddr);
      object.build_id = build_id_in({notes, segment.p_memsz}, segment.p_align == 8 ? 8 : 4);
    }
    return 0;
  };
  dl_iterate_phdr(add, &objects);
  return objects;
}

/// Looks in the object itself, since Python loads libraries outside the global scope.
template <class Function>
Function* function_in(const LoadedObject& object, const char* name) {
  void* const handle = dlopen(object.path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return nullptr;
  void* const symbol = dlsym(handle, name);
  dlclose(handle);
  return reinterpret_cast<Function*>(symbol);
}

/// Behind the links there is usually a name with the full version, such as libcuda.so.535.54.03.
std::string describe_object(const LoadedObject& object) {
  std::error_code error;
  const std::filesystem::path named = object.path.empty() ? "/proc/self/exe" : object.path;
  const std::filesystem::path real = canonical(named, error);
  const std::string file = (error ? named : real).filename();
  return object.build_id.empty() ? file : fmt::format("{} (build {})", file, object.build_id);
}

std::string describe_library(std::string_view name, const LoadedObject& object) {
  if (name == "OpenBLAS") {
    // This names the kernels that it picked for the CPU too.
    if (const auto config = function_in<const char*()>(object, "openblas_get_config")) {
      return config();
    }
  } else if (name == "NCCL") {
    int code = 0;
    const auto get_version = function_in<int(int*)>(object, "ncclGetVersion");
    if (get_version != nullptr && get_version(&code) == 0) {
      return fmt::format("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
    }
  }
  return describe_object(object);
}

}  // namespace

std::map<std::string, std::string> loaded_libraries() {
  const std::vector<LoadedObject> objects = loaded_objects();
  std::map<std::string, std::string> versions{{"MPI", mpi_version()},
                                              {"program", describe_object(objects.front())}};
  for (const LoadedObject& object : objects) {
    const std::string file = std::filesystem::path(object.path).filename();
    for (const auto& [name, file_prefix] : known_libraries) {
      if (file.starts_with(file_prefix)) versions.emplace(name, describe_library(name, object));
    }
  }
  return versions;
}

}  // namespace distinit::detail
