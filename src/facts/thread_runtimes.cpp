// Sets and reads the thread counts of the OpenMP and BLAS libraries that the process has loaded.

#include "facts/thread_runtimes.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <set>

namespace distinit::detail {
namespace {

struct ThreadRuntime {
  std::string_view name;
  const char* setter;
  const char* getter;
};

// NumPy and SciPy ship OpenBLAS with renamed symbols. MKL's lower-case names are not listed, since
// they are Fortran's and take a pointer.
constexpr auto thread_runtimes = std::to_array<ThreadRuntime>({
    {"OpenMP", "omp_set_num_threads", "omp_get_max_threads"},
    {"OpenBLAS", "openblas_set_num_threads", "openblas_get_num_threads"},
    {"OpenBLAS", "openblas_set_num_threads64_", "openblas_get_num_threads64_"},
    {"OpenBLAS", "openblas_set_num_threads_64", "openblas_get_num_threads_64"},
    {"OpenBLAS", "scipy_openblas_set_num_threads", "scipy_openblas_get_num_threads"},
    {"OpenBLAS", "scipy_openblas_set_num_threads64_", "scipy_openblas_get_num_threads64_"},
    {"OpenBLAS", "scipy_openblas_set_num_threads_64", "scipy_openblas_get_num_threads_64"},
    {"FlexiBLAS", "flexiblas_set_num_threads", "flexiblas_get_num_threads"},
    {"MKL", "MKL_Set_Num_Threads", "MKL_Get_Max_Threads"},
    {"BLIS", "bli_thread_set_num_threads", "bli_thread_get_num_threads"},
});

}  // namespace

std::vector<SharedLibrary> libraries_with_threads() {
  constexpr std::array name_parts{"omp.", "omp-", "omp5", "blas", "mkl_rt", "mkl_intel", "blis"};
  std::vector<SharedLibrary> libraries{SharedLibrary::program()};
  for (const std::string& path : loaded_library_paths()) {
    const std::string_view file = std::string_view(path).substr(path.rfind('/') + 1);
    if (std::ranges::any_of(name_parts, [&](const char* part) {
          return file.find(part) != std::string_view::npos;
        })) {
      libraries.push_back(SharedLibrary::if_loaded(path.c_str()));
    }
  }
  return libraries;
}

void set_thread_runtimes(int threads, Findings& findings) {
  // Each copy of a library is identified by its getter, since a profiler may wrap the setter.
  std::set<int (*)()> done;
  for (const SharedLibrary& library : libraries_with_threads()) {
    for (const ThreadRuntime& runtime : thread_runtimes) {
      auto* const get = library.find<int()>(runtime.getter);
      if (library.find<void()>(runtime.setter) == nullptr ||
          (get != nullptr && !done.insert(get).second))
        continue;

      if (runtime.name == "BLIS") {
        library.find<void(std::int64_t)>(runtime.setter)(threads);
      } else {
        library.find<void(int)>(runtime.setter)(threads);
      }
      if (get != nullptr && get() != threads) {
        findings.warnings.push_back(fmt::format(
            "{} was set to {} threads but uses {}; its build or its own variables limit it",
            runtime.name, threads, get()));
      }
    }
  }
}

std::map<std::string, int> runtime_thread_counts() {
  std::map<std::string, int> counts;
  for (const SharedLibrary& library : libraries_with_threads()) {
    for (const ThreadRuntime& runtime : thread_runtimes) {
      auto* const get = library.find<int()>(runtime.getter);
      if (get == nullptr) continue;
      int& count = counts[std::string(runtime.name)];
      count = std::max(count, get());
    }
  }
  return counts;
}

}  // namespace distinit::detail
