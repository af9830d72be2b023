#pragma once

#include "collective/job.hpp"

// A program that a rank starts inherits the launcher's variables. If it started MPI, it would be
// mistaken for its parent and hang the job. So a rank records its context in an environment
// variable.

namespace distinit::detail {

inline constexpr const char* parent_variable = "DISTINIT_PARENT";

void export_parent_context(const Job& job);

/// Whether this process has inherited a rank's identity under a launcher.
[[nodiscard]] bool would_pass_for_parent();

/// Returns false unless this process descends from a rank. A worker then gets that rank's context,
/// without MPI. Any other program throws, unless it has a launcher of its own or its parent none.
[[nodiscard]] bool start_as_child(bool is_worker, Job& job);

}  // namespace distinit::detail
