#pragma once

#include <string>

#include "collective/job.hpp"

namespace distinit::detail {

/// Starts the thread that speaks for this rank whatever its program does, until the job ends. It
/// gives stacks to the monitor, and warns of a job in which nobody waits, and of stragglers.
void start_watcher(Job& job);

/// `reader` returns the frames of all Python threads, as faulthandler writes them.
void set_python_frame_reader(std::string (*reader)());

}  // namespace distinit::detail
