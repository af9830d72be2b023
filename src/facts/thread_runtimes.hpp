#pragma once

#include <map>
#include <string>
#include <vector>

#include "facts/shared_library.hpp"
#include "support/findings.hpp"

namespace distinit::detail {

/// Returns the program itself, and each loaded library whose name suggests OpenMP or BLAS.
[[nodiscard]] std::vector<SharedLibrary> libraries_with_threads();

/// Sets the thread count of each loaded OpenMP and BLAS library through its own function. Setting
/// OMP_NUM_THREADS would be too late, since they read it before main(). Warns if a library then
/// reports another count.
void set_thread_runtimes(int threads, Findings& findings);

/// Returns the thread count that each runtime reports now, by its name. If several copies of a
/// runtime are loaded, it is their largest count.
[[nodiscard]] std::map<std::string, int> runtime_thread_counts();

}  // namespace distinit::detail
