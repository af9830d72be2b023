#pragma once

#include "support/findings.hpp"

namespace distinit::detail {

/// Sets the thread count of each loaded OpenMP and BLAS library, once, by its own setter: they have
/// read their variables before main(). Warns of any that then reports another count.
void set_thread_runtimes(int threads, Findings& findings);

}  // namespace distinit::detail
