#pragma once

#include "support/environment.hpp"
#include "support/findings.hpp"

// Applies the option `portable`, which gives the same bits on any x86-64 CPU with AVX2.

namespace distinit::detail {

/// Returns the variables that portable mode must add to the environment `inherited`. It reports an
/// error if this CPU lacks AVX2 or FMA, or if one of the user's variables contradicts portable
/// mode.
[[nodiscard]] Environment portable_variables(const Environment& inherited, Findings& findings);

/// Sets those variables, and switches the loaded libraries to portable kernels. It reports an error
/// for a library that cannot be switched. Call it again after more libraries have been loaded.
void make_process_portable(Findings& findings);

}  // namespace distinit::detail
