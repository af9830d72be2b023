// Ends the process when a call that cannot be interrupted, such as MPI_Init, misses its deadline.

#include "runtime/deadline.hpp"

#include <unistd.h>

#include <algorithm>

#include "support/helper_thread.hpp"
#include "support/job_events.hpp"
#include "support/log.hpp"
#include "transport/mpi.hpp"

namespace distinit::detail {

DeadlineThread::DeadlineThread(const std::function<void(DeadlineThread&)>& watch)
    : thread_([this, watch] {
        begin_helper_thread();
        watch(*this);
      }) {}

DeadlineThread::~DeadlineThread() {
  cancel_.set_value();
  thread_.join();
}

bool DeadlineThread::sleep_until(Seconds since_start) {
  const auto end = start_ + std::chrono::duration_cast<Clock::duration>(since_start);
  // The clock must be read often, to tell a suspended process from one that sleeps.
  for (;;) {
    const auto step = std::min<Clock::duration>(end - clock_.now(), RunningClock::longest_step / 2);
    if (cancelled_.wait_for(step) == std::future_status::ready) return false;
    if (step <= Clock::duration::zero()) return true;
  }
}

void end_stuck_process(const std::string& error) {
  constexpr std::chrono::seconds time_for_each_step{2};
  if (!error.empty())
    start_detached([error] { log_verbatim(LogLevel::error, error); }).wait_for(time_for_each_step);
  start_detached([error] {
    if (!error.empty()) report_event(event::failed, error);
    report_event(event::broken);
  }).wait_for(time_for_each_step);
  start_detached(remove_mpi_segments).wait_for(time_for_each_step);
  // MPI_Abort crashes or loses the status while MPI_Init is under way.
  _exit(1);
}

}  // namespace distinit::detail
