#pragma once

#include "reduce/partial.hpp"
#include "reduce/tree.hpp"

namespace distinit::detail {

/// Runs a merge in host memory, in one pass. Its result must be wide. `addition` is the stack
/// program for its inputs.
void merge_on_host(const Merge& merge, const Addition& addition);

}  // namespace distinit::detail
