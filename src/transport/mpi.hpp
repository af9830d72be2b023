#pragma once

#include <mpi.h>

#include <string>
#include <string_view>

#include "transport/comm.hpp"

// The MPI library as a whole: its start, its end and its limits.

namespace distinit::detail {

/// Starts MPI unless it is running. Returns whether this call has started it.
bool start_mpi();
void finalize_mpi();

/// Makes MPI_Finalize call `hook` first, while MPI still works.
void before_mpi_finalize(void (*hook)());

[[nodiscard]] bool has_mpi_started();
[[nodiscard]] bool is_mpi_running();
[[nodiscard]] int mpi_world_size();

/// Marks this thread as being inside one of distinit's MPI calls. If the thread is still marked
/// when the rank exits, a signal handler has interrupted that call.
struct InMpiCall {
  InMpiCall() noexcept { is_marked = true; }
  InMpiCall(const InMpiCall&) = delete;
  InMpiCall& operator=(const InMpiCall&) = delete;
  ~InMpiCall() { is_marked = false; }

  static inline thread_local bool is_marked = false;
};

/// Removes MPI's files from /dev/shm, for a job that ends without MPI_Finalize. Open MPI's launcher
/// removes them too, but not on a host that it cannot reach.
void remove_mpi_segments();

/// The first phrase of MPI's version text, with MPI's own spacing. It works before MPI has started.
[[nodiscard]] std::string mpi_version();
/// The same with single blanks, such as "Open MPI v4.1.4".
[[nodiscard]] std::string mpi_name();

/// Whether the library is MPICH or is derived from it, as Intel MPI and MVAPICH are.
[[nodiscard]] bool has_mpich_abi();

[[nodiscard]] std::string mpi_error_text(int code);
[[nodiscard]] int largest_mpi_tag();

/// Whether the running MPI was started with less than MPI_THREAD_SERIALIZED.
[[nodiscard]] bool needs_main_thread();
/// Whether a thread of ours may call MPI while the program does.
[[nodiscard]] bool allows_concurrent_calls();

/// Throws on any thread but the one that started MPI.
void refuse_off_main_thread(std::string_view call);

/// Convert between a communicator and its Fortran handle, which is how mpi4py passes it.
[[nodiscard]] MPI_Comm comm_from_handle(MPI_Fint handle);
[[nodiscard]] MPI_Fint handle_of_comm(const Comm& comm);

}  // namespace distinit::detail
