#include "runtime/deadline.hpp"

#include <unistd.h>

#include <algorithm>

#include "support/helper_thread.hpp"
#include "support/log.hpp"
#include "transport/mpi.hpp"

namespace distinit::detail {

DeadlineThread::DeadlineThread(const std::function<void(DeadlineThread&)>& watch)
    : thread_([this, watch] {
        begin_helper_thread();
        watch(*this);
      }) {}

DeadlineThread::~DeadlineThread() {
  {
    const std::scoped_lock lock(mutex_);
    is_called_off_ = true;
  }
  woken_.notify_one();
  thread_.join();
}

bool DeadlineThread::sleep_until(Seconds since_start) {
  std::unique_lock lock(mutex_);
  const auto time = start_ + std::chrono::duration_cast<Clock::duration>(since_start);
  for (Clock::time_point now = clock_.now(); !is_called_off_ && now < time; now = clock_.now()) {
    woken_.wait_for(lock, std::min<Clock::duration>(time - now, RunningClock::longest_step / 2));
  }
  return !is_called_off_;
}

void end_stuck_process(const std::string& error) {
  constexpr std::chrono::seconds time_for_each_step{2};
  if (!error.empty())
    start_detached([error] { log_verbatim(LogLevel::error, error); }).wait_for(time_for_each_step);
  start_detached(remove_mpi_segments).wait_for(time_for_each_step);
  // MPI_Abort crashes or loses the status while MPI_Init is under way.
  _exit(1);
}

}  // namespace distinit::detail
