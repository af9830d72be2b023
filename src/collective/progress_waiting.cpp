// How a thread waits. It first spins, then yields, and then sleeps for growing periods. While it
// sleeps, the stall detector warns of the wait and enforces its deadline.

#include <sched.h>

#include <algorithm>

#include "collective/progress.hpp"
#include "support/fail.hpp"
#include "support/log.hpp"

namespace distinit::detail {
namespace {

using namespace std::chrono_literals;

/// A peer that is running answers within microseconds, so a wait begins by spinning.
constexpr auto spinning_time = 100us;

/// Then the thread yields, which lets a peer on the same core run. MPI moves data only while it is
/// polled, so the thread yields for longer once all ranks have arrived and only data is missing.
constexpr auto yielding_time_for_ranks = 5ms;
constexpr auto yielding_time_for_data = 500ms;

/// After that the thread sleeps between polls, for a small part of the time waited so far.
constexpr auto longest_period = 10ms;

/// A spinning thread reads the clock and releases the lock only after this many polls, since each
/// of those costs as much as a poll.
constexpr int polls_between_clock_readings = 16;

/// A wait also polls MPI, so that the program's own transfers move. It starts to do so only after
/// this time, so that a short wait does not pay for it.
constexpr auto time_before_polling = 20us;

/// A rank that has waited this long asks whether its peer has exited. If the peer has, the rank
/// waits this long again for a message that may still be on its way.
constexpr auto time_before_asking = 1s;

/// How long the destructor of a `Work` waits while an exception unwinds the stack. That exception
/// may be the very reason why the peers never arrive.
constexpr auto wait_while_unwinding = 10s;

void relax_processor() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

/// Registers the calling thread as waiting, so that the background thread leaves the polling to it.
class Progress::Waiting {
 public:
  Waiting(Progress& progress, Queue& queue, Lock& lock)
      : progress_(progress),
        lock_(lock),
        waiter_{&queue, std::this_thread::get_id()},
        in_call_(queue) {
    progress.waiters_.push_back(waiter_);
  }
  Waiting(const Waiting&) = delete;
  Waiting& operator=(const Waiting&) = delete;

  ~Waiting() {
    if (!lock_) lock_.lock();
    progress_.waiters_.erase(std::ranges::find(progress_.waiters_, waiter_));
    if (progress_.has_thread_ && !progress_.active_.empty()) progress_.has_work_.notify_one();
  }

 private:
  Progress& progress_;
  Lock& lock_;
  Waiter waiter_;
  InCall in_call_;
};

Progress::Poll Progress::poll_of(const Queue& queue, std::function<bool()> is_done) {
  return [&queue, is_done = std::move(is_done), seen = std::uint64_t{0}]() mutable {
    if (is_done()) return PollResult::done;
    return std::exchange(seen, queue.advances) != queue.advances ? PollResult::advanced
                                                                 : PollResult::blocked;
  };
}

void Progress::run(Queue& queue, Task task) {
  Lock lock(mutex_);
  const Waiting waiting(*this, queue, lock);
  if (!queue.pending.empty())
    poll_until_done(queue, poll_of(queue, [&] { return queue.pending.empty(); }), lock);
  poll_until_done(queue, [&task] { return task.poll(); }, lock);
}

void Progress::wait_for(Queue& queue, const Poll& poll) {
  Lock lock(mutex_);
  const Waiting waiting(*this, queue, lock);
  poll_until_done(queue, poll, lock);
}

void Progress::wait(Operation& operation) {
  check_caller("Work::wait");
  wait_for(*operation.queue, poll_of(*operation.queue, [&] { return operation.is_done.load(); }));
}

bool Progress::wait_for_callbacks(const std::function<bool()>& is_over) {
  check_caller("Work::wait");
  Lock lock(mutex_);
  const auto found =
      std::ranges::find_if(active_, [](const Queue* queue) { return !queue->callbacks.empty(); });
  if (found == active_.end()) return false;
  Queue& queue = **found;
  // Another thread may drop the last `Work` of this group while this thread waits.
  const std::shared_ptr<Channel> owner = queue.pending.front()->channel;
  lock.unlock();
  wait_for(queue, poll_of(queue, is_over));
  return true;
}

bool Progress::wait_quietly(Operation& operation) noexcept {
  Queue& queue = *operation.queue;
  const bool is_unwinding = std::uncaught_exceptions() > operation.exceptions_at_start;
  RunningClock clock(Clock::now());
  const Clock::time_point end = clock.now() + wait_while_unwinding;
  try {
    check_caller("the destructor of a Work");
    wait_for(queue, poll_of(queue, [&] {
               if (!operation.is_done && is_unwinding && queue.awaited >= 0 && clock.now() > end)
                 interrupt(queue);
               return operation.is_done.load();
             }));
  } catch (const RefusedCall& refusal) {
    log_verbatim(LogLevel::error, refusal.what());
  } catch (...) {  // NOLINT(bugprone-empty-catch): the job has failed, and has said why.
  }
  // The caller is about to free the buffers.
  if (!operation.is_done) interrupt(queue);
  return operation.is_done;
}

bool Progress::test(Operation& operation) {
  check_caller("Work::test");
  const Lock lock(mutex_);
  Queue& queue = *operation.queue;
  const InCall in_call(queue);
  const auto poll = [&] { return operation.is_done ? PollResult::done : PollResult::blocked; };
  if (poll_once(poll) == PollResult::done) return true;
  check_polled_wait(queue);
  throw_if_failed();
  return false;
}

void Progress::check_polled_wait(Queue& queue) {
  const InCall in_call(queue);
  if (!queue.polled_wait || queue.polled_wait->advances != queue.advances) {
    const Clock::time_point now = Clock::now();
    queue.polled_wait = {queue.advances, RunningClock(now), now, start_waiting(queue, now)};
  }
  Queue::PolledWait& polled = *queue.polled_wait;
  const Clock::time_point now = polled.clock.now();
  // A longer gap between two polls means that the rank has computed, and not waited.
  if (const Clock::duration gap = now - std::exchange(polled.last_poll, now); gap < longest_period)
    activity_.note_wait(gap, polled.wait.id);
  check_for_stall(queue, polled.wait, now);
}

void Progress::poll_until_done(Queue& queue, const Poll& poll, Lock& lock) {
  // The deadline restarts at each advance, so a long transfer on a slow link does not reach it.
  for (PollResult result = poll_once(poll); result != PollResult::done;)
    result = wait_for_advance(queue, poll, lock);
}

PollResult Progress::poll_once(const Poll& poll) {
  if (is_closed_ && !has_failed_)
    refuse_call("the job was finalized while this thread was in a call");
  if (!active_.empty() && advance_all()) ++advancing_polls_;
  // Another operation may just have found a fault, which has cancelled this one's transfers.
  throw_if_failed();
  return poll();
}

PollResult Progress::wait_for_advance(Queue& queue, const Poll& poll, Lock& lock) {
  const bool all_have_arrived = queue.awaited < 0;
  const Clock::duration yielding_time =
      all_have_arrived ? yielding_time_for_data : yielding_time_for_ranks;
  const Clock::time_point start = Clock::now();
  for (Clock::duration waited{}; waited < yielding_time; waited = Clock::now() - start) {
    const bool spins = !connection_->is_oversubscribed() && waited < spinning_time;
    for (int left = spins ? polls_between_clock_readings : 1; left > 0; --left) {
      if (const PollResult result = poll_once(poll); result != PollResult::blocked) {
        activity_.note_wait(spins ? Clock::duration() : waited);
        return result;
      }
      relax_processor();
    }
    // Once all ranks have arrived, polling MPI would slow down a sum in shared memory. Between
    // hosts it is needed anyway, since a send that MPI reports as complete may still be in MPI's
    // queue.
    const bool polls = all_have_arrived ? !spins && connection_->node_count() > 1
                                        : !spins || waited > time_before_polling;
    if (polls && queue.transfers.empty()) queue.transfers.poll_mpi();
    lock.unlock();
    if (!spins) sched_yield();
    lock.lock();
  }
  return wait_slowly(queue, poll, lock, start);
}

PollResult Progress::wait_slowly(Queue& queue, const Poll& poll, Lock& lock,
                                 Clock::time_point start) {
  RunningClock clock(start);
  StallDetector::Wait wait = start_waiting(queue, start);
  // The sleeps stay short as long as any other operation advances.
  Clock::time_point last_activity = start;
  for (std::uint64_t seen = advancing_polls_;;) {
    const Clock::time_point now = clock.now();
    if (const PollResult result = poll_once(poll); result != PollResult::blocked) {
      activity_.note_wait(now - start);
      return result;
    }
    if (std::exchange(seen, advancing_polls_) != advancing_polls_) last_activity = now;
    check_for_stall(queue, wait, now);
    throw_if_failed();
    check_interrupts(queue, lock);
    poll_mpi_then_sleep(queue.transfers,
                        std::min<Clock::duration>((now - last_activity) / 64, longest_period),
                        lock);
  }
}

StallDetector::Wait Progress::start_waiting(const Queue& queue, Clock::time_point start) {
  return stall_detector_.start_waiting(start, limits_, [this, &queue] { return state_of(queue); });
}

/// Warns of a long wait, and fails the job at the deadline.
void Progress::check_for_stall(const Queue& queue, StallDetector::Wait& wait,
                               Clock::time_point now) {
  activity_.note_poll();
  if (const auto hook = waiting_hook.load()) hook();
  // MPI may fail because a peer has died. The probe names that peer, which MPI's text does not.
  if (queue.transfers.error() != MPI_SUCCESS) stall_detector_.give_up_by(wait, now);
  // The world's collectives need no exit notice. An exit is itself a collective of the world, so
  // there it shows up as a mismatch.
  if (!queue.holds_world_collectives() && queue.awaited >= 0 &&
      now - wait.since > time_before_asking &&
      stall_detector_.has_exited(queue.members->host_map.job_rank(queue.awaited))) {
    stall_detector_.give_up_by(wait, now + time_before_asking);
  }
  if (const auto fault = stall_detector_.poll(wait, now)) set_fault(*fault);
}

void Progress::check_interrupts(Queue& queue, Lock& lock) {
  // This is a copy, since a signal handler that `check` runs may end the job and reset the member.
  if (const auto check = interrupt_check_) {
    lock.unlock();
    try {
      check();
    } catch (...) {
      interrupt(queue);
      throw;
    }
    lock.lock();
  }
  throw_if_failed();
}

/// Polls MPI for as long as it is moving data, and then sleeps for `period`. The data may be
/// another group's, or the program's own.
///
/// MPI does not say whether a poll has moved data, so a poll that takes much longer than the
/// quickest one counts as busy. A wrong guess costs only time. A fixed schedule cannot replace
/// this: it either keeps an idle rank's core busy, or slows a large transfer many times over.
void Progress::poll_mpi_then_sleep(const Transfers& transfers, Clock::duration period, Lock& lock) {
  constexpr auto least_polling_time = 20us;
  constexpr auto polling_time_after_busy_poll = 300us;
  static Clock::duration quickest = Clock::duration::max();  // The lock guards it.

  // The first poll after a sleep is not timed, since cold caches always make it slow.
  transfers.poll_mpi();
  const Clock::time_point start = Clock::now();
  for (Clock::time_point now = start, end = start + least_polling_time;
       now < end && !has_failed_ && !is_closed_;) {
    // MPI is still busy, but the caller must check its own condition now and then.
    if (now - start > longest_period) return;
    transfers.poll_mpi();
    const Clock::duration took = Clock::now() - now;
    quickest = std::min(quickest, took);
    const bool was_busy = took > 4 * quickest + 5us;
    lock.unlock();
    if (connection_->is_oversubscribed() && now - start > least_polling_time) sched_yield();
    lock.lock();
    now = Clock::now();
    if (was_busy) end = now + polling_time_after_busy_poll;
  }
  lock.unlock();
  std::this_thread::sleep_for(period);
  lock.lock();
}

}  // namespace distinit::detail
