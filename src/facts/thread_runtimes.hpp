#pragma once

#include <map>
#include <string>
#include <vector>

#include "facts/shared_library.hpp"
#include "support/findings.hpp"

namespace distinit::detail {

/// The program, and each loaded library whose name is that of an OpenMP or BLAS runtime.
[[nodiscard]] std::vector<SharedLibrary> libraries_with_threads();

/// Sets the thread count of each loaded OpenMP and BLAS library, once, by its own setter: they have
/// read their variables before main(). Warns of any that then reports another count.
void set_thread_runtimes(int threads, Findings& findings);

/// The counts that those libraries report, which a program may have changed itself. Of several
/// copies of one, the largest.
[[nodiscard]] std::map<std::string, int> runtime_thread_counts();

}  // namespace distinit::detail
