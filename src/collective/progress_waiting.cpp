// How a thread waits: it spins, then yields, then sleeps under the monitor's eye.

#include <sched.h>

#include <algorithm>

#include "collective/progress.hpp"
#include "collective/waiting_hook.hpp"
#include "support/fail.hpp"
#include "support/log.hpp"

namespace distinit::detail {
namespace {

using namespace std::chrono_literals;

/// A peer that is running answers within microseconds. Yielding lets one run that shares our core,
/// but may hand a whole time slice to a data loader. After that the peer is busy, and we sleep for
/// a small part of the time waited so far. MPI moves data only while it is polled, so that starts
/// later once all ranks are in the collective.
constexpr auto spinning_time = 100us;
constexpr auto yielding_time_for_ranks = 5ms;
constexpr auto yielding_time_for_data = 500ms;
constexpr auto longest_sleep = 10ms;

/// Reading the clock and dropping the lock would each delay a spinning rank as much as a poll does.
constexpr int polls_between_clock_readings = 16;

/// The program's own transfers also move only while MPI is polled. A call that is about to return
/// should not pay for that.
constexpr auto time_before_polling = 20us;

/// A rank that has waited this long asks whether its peer has exited. If so, it allows as long
/// again for a message that is still on its way.
constexpr auto time_before_asking = 1s;

/// The exception that destroys a `Work` may be the very reason that its peers never come.
constexpr auto patience_while_unwinding = 10s;

void relax_processor() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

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
    if (is_done()) return Step::done;
    return std::exchange(seen, queue.steps) != queue.steps ? Step::advanced : Step::blocked;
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

bool Progress::wait_quietly(Operation& operation) noexcept {
  Queue& queue = *operation.queue;
  const bool is_unwinding = std::uncaught_exceptions() > operation.exceptions_at_start;
  RunningClock clock(Clock::now());
  const Clock::time_point end = clock.now() + patience_while_unwinding;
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
  const auto poll = [&] { return operation.is_done ? Step::done : Step::blocked; };
  if (poll_once(poll) == Step::done) return true;

  if (!operation.testing || operation.testing->steps != queue.steps) {
    const Clock::time_point now = Clock::now();
    operation.testing = {queue.steps, RunningClock(now), now, start_waiting(queue, now)};
  }
  Operation::Testing& testing = *operation.testing;
  const Clock::time_point now = testing.clock.now();
  // A longer gap means that the rank has computed.
  if (const Clock::duration gap = now - std::exchange(testing.last_test, now); gap < longest_sleep)
    activity_.note_wait(gap, testing.wait.id);
  watch(queue, testing.wait, now);
  return false;
}

void Progress::poll_until_done(Queue& queue, const Poll& poll, Lock& lock) {
  // The deadline is for each step, so that a long transfer on a slow link does not run into it.
  for (Step step = poll_once(poll); step != Step::done;) step = wait_for_step(queue, poll, lock);
}

Step Progress::poll_once(const Poll& poll) {
  if (is_closed_ && !has_failed_)
    refuse_call("the job was finalized while this thread was in a call");
  if (!active_.empty() && advance_all()) ++fruitful_polls_;
  // Another operation may just have found a fault, which has cancelled this one's transfers.
  if (has_failed_) break_with(*fault_);
  return poll();
}

Step Progress::wait_for_step(Queue& queue, const Poll& poll, Lock& lock) {
  const bool all_have_arrived = queue.awaited < 0;
  const Clock::duration yielding_time =
      all_have_arrived ? yielding_time_for_data : yielding_time_for_ranks;
  const Clock::time_point start = Clock::now();
  for (Clock::duration waited{}; waited < yielding_time; waited = Clock::now() - start) {
    const bool spins = !connection_->is_oversubscribed() && waited < spinning_time;
    for (int left = spins ? polls_between_clock_readings : 1; left > 0; --left) {
      if (const Step step = poll_once(poll); step != Step::blocked) {
        activity_.note_wait(spins ? Clock::duration() : waited);
        return step;
      }
      relax_processor();
    }
    // Once all ranks are in the call, polling would slow a sum in shared memory. But between hosts,
    // a send that MPI calls complete may still wait in its queue.
    const bool polls = all_have_arrived ? !spins && connection_->node_count() > 1
                                        : !spins || waited > time_before_polling;
    if (polls && queue.transfers.empty()) queue.transfers.poll_mpi();
    lock.unlock();
    if (!spins) sched_yield();
    lock.lock();
  }
  return wait_slowly(queue, poll, lock, start);
}

Step Progress::wait_slowly(Queue& queue, const Poll& poll, Lock& lock, Clock::time_point start) {
  RunningClock clock(start);
  Monitor::Wait wait = start_waiting(queue, start);
  // Other operations may be moving, and should not pay for this one's sleep.
  Clock::time_point last_activity = start;
  for (std::uint64_t fruitful = fruitful_polls_;;) {
    const Clock::time_point now = clock.now();
    if (const Step step = poll_once(poll); step != Step::blocked) {
      activity_.note_wait(now - start);
      return step;
    }
    if (std::exchange(fruitful, fruitful_polls_) != fruitful_polls_) last_activity = now;
    watch(queue, wait, now);
    check_interrupts(queue, lock);
    const bool has_mpi_work = let_mpi_progress(queue.transfers, lock);
    lock.unlock();
    if (!has_mpi_work)
      std::this_thread::sleep_for(
          std::min<Clock::duration>((now - last_activity) / 64, longest_sleep));
    lock.lock();
  }
}

Monitor::Wait Progress::start_waiting(const Queue& queue, Clock::time_point start) {
  return monitor_.start_waiting(start, limits_, [this, &queue] { return state_of(queue); });
}

void Progress::watch(const Queue& queue, Monitor::Wait& wait, Clock::time_point now) {
  activity_.note_poll();
  if (const auto hook = waiting_hook.load()) hook();
  // MPI may fail because a peer has died. The probe names that peer, which MPI's text does not.
  if (queue.transfers.error() != MPI_SUCCESS) monitor_.give_up_by(wait, now);
  // A rank's exit is itself a collective of the world, so there it shows as a mismatch.
  if (!queue.holds_world_collectives() && queue.awaited >= 0 &&
      now - wait.since > time_before_asking &&
      monitor_.has_exited(queue.members->roster.job_rank(queue.awaited))) {
    monitor_.give_up_by(wait, now + time_before_asking);
  }
  if (const auto verdict = monitor_.poll(wait, now)) break_with(*verdict);
}

void Progress::check_interrupts(Queue& queue, Lock& lock) {
  // A copy, since the handler that it runs may end the job.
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
  if (has_failed_) break_with(*fault_);
}

/// Returns whether MPI still has work. MPI does not say whether a poll has moved data, but such a
/// poll takes much longer than an idle one. The first after a sleep is always slow, since the
/// caches are cold.
bool Progress::let_mpi_progress(const Transfers& transfers, Lock& lock) {
  constexpr auto look = 20us;
  constexpr auto look_after_work = 300us;
  transfers.poll_mpi();
  const Clock::time_point start = Clock::now();
  for (Clock::time_point now = start, end = start + look;
       now < end && !has_failed_ && !is_closed_;) {
    if (now - start > longest_sleep) return true;
    transfers.poll_mpi();
    const Clock::duration took = Clock::now() - now;
    quickest_mpi_poll_ = std::min(quickest_mpi_poll_, took);
    const bool has_worked = took > 4 * quickest_mpi_poll_ + 5us;
    lock.unlock();
    if (connection_->is_oversubscribed() && now - start > look) sched_yield();
    lock.lock();
    now = Clock::now();
    if (has_worked) end = now + look_after_work;
  }
  return false;
}

}  // namespace distinit::detail
