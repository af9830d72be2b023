#pragma once

namespace distinit::cli {

/// Open MPI's launcher answers SIGTERM by killing its ranks within a second, too soon for them to
/// save. So this forks, and returns in the child, which should become the launcher. The parent
/// sends such signals to the ranks on this host, and exits with the child's status.
void fork_signal_relay();

}  // namespace distinit::cli
