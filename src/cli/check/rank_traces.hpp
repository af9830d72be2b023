#pragma once

#include "cli/check/attempt.hpp"

namespace distinit::cli {

/// Under `check --torch`, each rank writes a trace of its own, because the tracer cannot
/// communicate. This merges them into the run's one trace, and removes them.
///
/// The trace gets its `end` line only if the run succeeded. Throws an input error if the ranks did
/// not record anything that can be compared.
void merge_rank_traces(const Attempt& attempt, bool is_portable);

}  // namespace distinit::cli
