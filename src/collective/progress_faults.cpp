// How operations end when the job ends: by a fault, or because this rank exits.

#include <fmt/format.h>

#include <algorithm>

#include "collective/progress.hpp"
#include "support/buffer.hpp"
#include "support/fail.hpp"

namespace distinit::detail {
namespace {

using namespace std::chrono_literals;

/// How long a failing rank waits for the others before it ends the job.
constexpr Seconds wait_after_failure = 2s;

}  // namespace

std::optional<Fault> Progress::fault() const { return has_failed_ ? fault_ : std::nullopt; }

void Progress::throw_if_failed() const {
  if (has_failed_) throw SharedError(fault_->kind, fault_->message, /*is_reporter=*/false);
}

void Progress::set_fault(const Fault& fault, Queue* interrupted) {
  const Lock lock(mutex_);
  if (has_failed_) return;
  fault_ = fault;
  has_failed_ = true;
  has_work_.notify_one();

  std::set<Transfers*> all;
  if (interrupted != nullptr) all.insert(&interrupted->transfers);
  for (Queue* const queue : active_) all.insert(&queue->transfers);
  for (const Waiter& waiter : waiters_) all.insert(&waiter.queue->transfers);
  if (!Transfers::cancel(all)) keep_buffers_for_ever();
  if (fault_handler_) fault_handler_(fault);
  for (Queue* const queue : active_) {
    for (const auto& [operation, callback] : std::exchange(queue->callbacks, {})) callback();
  }
}

void Progress::look_for_fault() {
  const Lock lock(mutex_, std::try_to_lock);
  if (!lock || !waiters_.empty() || has_failed_ || is_exiting_) return;
  if (const auto fault = stall_detector_.serve()) set_fault(*fault);
}

void Progress::throw_fault(const Fault& fault) {
  set_fault(fault);
  throw SharedError(fault.kind, fault.message, /*is_reporter=*/false);
}

void Progress::abandon(ErrorKind kind, const std::string& message) {
  const Lock lock(mutex_);
  const Fault fault{kind, with_own_name(without_own_name(message))};
  if (!has_failed_) stall_detector_.announce(fault);
  throw_fault(fault);
}

void Progress::interrupt(Queue& queue) {
  const Lock lock(mutex_);
  if (has_failed_) return;
  set_fault({.kind = ErrorKind::rank_left,
             .message = with_own_name(fmt::format("was interrupted in {} ({})",
                                                  queue.call.get().describe(), queue.place())),
             .is_interruption = true},
            &queue);
  must_announce_ = true;
}

RankState Progress::state_of(const Queue& queue) const {
  RankState state = queue.state();
  if (failing_exit_ != nullptr) {
    state.is_leaving = true;
    state.activity = failing_exit_->reason;
    state.failure = failing_exit_->error;
    state.shared_error = failing_exit_->shared_error;
    state.has_logged = failing_exit_->has_logged;
  }
  return state;
}

std::optional<RankState> Progress::state_in(std::uint64_t queue) const {
  for (const Queue* const active : active_) {
    if (active->id == queue) return state_of(*active);
  }
  for (const Waiter& waiter : waiters_) {
    if (waiter.queue->id == queue) return state_of(*waiter.queue);
  }
  return std::nullopt;
}

bool Progress::begin_exit() {
  const Lock lock(mutex_);
  const auto is_other = [](const Waiter& waiter) {
    return waiter.thread != std::this_thread::get_id();
  };
  if (std::ranges::any_of(waiters_, is_other)) return false;
  // A signal handler that exits, or an uncaught exception, leaves the current call without
  // unwinding it.
  if (Queue* const queue = std::exchange(current_queue, nullptr)) {
    if (!queue->fails_together) interrupt(*queue);
  }
  interrupt_check_ = nullptr;
  usual_limits_ = limits_;
  return true;
}

void Progress::finish_pending(const ExitInfo& exit) {
  Lock lock(mutex_);
  is_exiting_ = true;
  if (!exit.is_clean) limits_ = {.deadline = wait_after_failure};
  failing_exit_ = exit.is_clean ? nullptr : &exit;
  while (!active_.empty()) {
    // The queue must outlive its last operation, whose `Work` another thread may own.
    const std::shared_ptr<Channel> owner = active_.front()->pending.front()->channel;
    Queue& queue = *active_.front();
    lock.unlock();
    wait_for(queue, poll_of(queue, [&] { return queue.pending.empty(); }));
    lock.lock();
  }
  if (exit.is_clean) limits_.deadline.reset();
  stall_detector_.announce_exit();
}

bool Progress::extend_exit_deadline() {
  if (limits_.deadline) limits_.deadline = 60s;
  return limits_.deadline.has_value();
}

void Progress::end_last_meeting() {
  const Lock lock(mutex_);
  limits_ = usual_limits_;
  failing_exit_ = nullptr;
}

void Progress::announce_interruption(const ExitInfo& exit) {
  const Lock lock(mutex_);
  if (!std::exchange(must_announce_, false)) return;
  Fault fault = *fault_;
  fault.message += ", and " + exit.reason;
  stall_detector_.announce_unless_told(fault);
}

bool Progress::close(const ExitInfo& exit, bool has_met) {
  const Lock lock(mutex_);
  is_closed_ = true;
  has_work_.notify_one();
  const bool all_leave = has_failed_ ? close_after_interruption(exit) : has_met;
  if (all_leave) stall_detector_.drain();
  return all_leave;
}

/// After an interruption the ranks are out of step, but alive. If all of them exit, as when a
/// signal reaches each, they can still finalize MPI. The launcher then reports their own exit
/// statuses. Returns whether all ranks have arrived at a barrier in time.
bool Progress::close_after_interruption(const ExitInfo& exit) {
  if (!fault_->is_interruption) return false;
  announce_interruption(exit);
  if (buffers_are_kept()) return false;

  const auto limit = exit.is_clean ? limits_.deadline : wait_after_failure;
  Transfers barrier(connection_->traffic());
  barrier.start_barrier();
  RunningClock clock(Clock::now());
  for (const Clock::time_point start = clock.now(); !barrier.test();) {
    if (barrier.error() != MPI_SUCCESS || (limit && clock.now() - start >= limit)) return false;
    std::this_thread::sleep_for(1ms);
  }
  return true;
}

}  // namespace distinit::detail
