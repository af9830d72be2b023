#pragma once

namespace distinit::cli {

/// Forks, and returns in the child, which should become Open MPI's launcher. The parent exits with
/// the child's status, and until then makes up for two of the launcher's faults.
///
/// The launcher answers SIGTERM by killing its ranks within a second, too soon for them to save. So
/// the parent sends such signals to the ranks on this host. And the launcher may deadlock when a
/// rank fails in MPI_Init. The parent then kills it, and exits with status 1.
///
/// The launcher's stderr passes through the parent, which applies a BannerFilter.
void fork_launcher_parent();

}  // namespace distinit::cli
