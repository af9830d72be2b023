#pragma once

#include "support/environment.hpp"
#include "support/findings.hpp"

// The option `portable`: the same bits on any x86-64 CPU with AVX2.

namespace distinit::detail {

/// What a program that starts with `inherited` needs besides. It is an error if this CPU cannot
/// honour the option, or if one of the user's variables defeats it.
[[nodiscard]] Environment portable_variables(const Environment& inherited, Findings& findings);

/// Sets those variables, and switches the libraries that are loaded already. It is an error if one
/// of them cannot be switched. Call it again when more have been loaded.
void make_process_portable(Findings& findings);

}  // namespace distinit::detail
