#pragma once

#include <string>

#include "collective/job.hpp"

namespace distinit::detail {

/// Starts this rank's diagnostics thread, which runs until the job ends or fails. It supplies the
/// stack traces for a warning about a late rank. It also warns of an idle job, and of stragglers.
/// It does not start without MPI_THREAD_MULTIPLE, or in a single process without a launcher.
void start_diagnostics_thread(Job& job);

/// `reader` returns the frames of all Python threads, as faulthandler writes them.
void set_python_frame_reader(std::string (*reader)());

}  // namespace distinit::detail
