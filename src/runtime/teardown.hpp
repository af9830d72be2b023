#pragma once

namespace distinit::detail {

/// Has the job end in order however this rank ends: by exit(), by MPI_Finalize() or by an exception
/// that nothing catches.
void arrange_teardown();

}  // namespace distinit::detail
