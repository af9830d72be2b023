#pragma once

namespace distinit::detail {

/// Installs handlers that shut the job down in order, however this rank ends: by exit(), by
/// MPI_Finalize() or by an uncaught exception.
void arrange_teardown();

}  // namespace distinit::detail
