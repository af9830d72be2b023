#pragma once

#include "collective/job.hpp"

// A program that a rank starts inherits the launcher's variables. If that child started MPI, it
// would be mistaken for its parent and hang the job. Each rank therefore records its context in an
// environment variable, by which `dist_init()` recognizes a child.

namespace distinit::detail {

inline constexpr const char* parent_variable = "DISTINIT_PARENT";

void export_parent_context(const Job& job);

/// Whether this process has inherited a rank's identity under a launcher.
[[nodiscard]] bool would_pass_for_parent();

/// Whether RANK and WORLD_SIZE now say that this process is one of several ranks.
[[nodiscard]] bool is_named_as_torch_rank();

/// If this process is a rank's worker, fills `job` with that rank's context, without MPI, and
/// returns true. Any other child throws if MPI would mistake it for its parent. Otherwise this
/// returns false, and the process starts a job of its own.
[[nodiscard]] bool start_as_child(bool is_worker, Job& job);

}  // namespace distinit::detail
