#pragma once

#include <mpi.h>

#include <string>
#include <string_view>

#include "transport/comm.hpp"

// The MPI library as a whole: its start, its end and its limits.

namespace distinit::detail {

/// Starts MPI unless it runs, and returns whether it had to.
bool start_mpi();
void finalize_mpi();

/// Has MPI_Finalize call `hook` first, while MPI still works.
void before_mpi_finalize(void (*hook)());

[[nodiscard]] bool has_mpi_started();
[[nodiscard]] bool is_mpi_running();
[[nodiscard]] int mpi_world_size();

/// Whether this thread is in the handler of a signal that came during a call of MPI, ours or the
/// program's.
[[nodiscard]] bool has_signal_interrupted_mpi();

/// For a job that ends without MPI_Finalize. Open MPI's launcher removes the job's files in
/// /dev/shm, but not on a host that it cannot reach.
void remove_mpi_segments();

/// The first phrase of MPI's version text, as MPI spaces it. It can be asked before MPI starts.
[[nodiscard]] std::string mpi_version();
/// The same with single blanks, such as "Open MPI v4.1.4".
[[nodiscard]] std::string mpi_name();

[[nodiscard]] std::string mpi_error_text(int code);
[[nodiscard]] int largest_mpi_tag();

/// Whether the running MPI was started with less than MPI_THREAD_SERIALIZED.
[[nodiscard]] bool needs_main_thread();
/// Whether a thread of ours may call MPI while the program does.
[[nodiscard]] bool allows_concurrent_calls();

/// Throws on any thread but the one that started MPI.
void refuse_off_main_thread(std::string_view call);

/// The handles by which other languages know communicators.
[[nodiscard]] MPI_Comm comm_from_handle(MPI_Fint handle);
[[nodiscard]] MPI_Fint handle_of_comm(const Comm& comm);

}  // namespace distinit::detail
