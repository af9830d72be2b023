// How operations start and advance, and the background thread. progress_waiting.cpp has the waits,
// and progress_faults.cpp has faults and the rank's exit.

#include "collective/progress.hpp"

#include <sched.h>

#include <algorithm>

#include "support/fail.hpp"
#include "support/fork.hpp"
#include "support/helper_thread.hpp"
#include "transport/mpi.hpp"

namespace distinit::detail {

using namespace std::chrono_literals;

Progress::InCall::InCall(Queue& queue) noexcept : outer_(std::exchange(current_queue, &queue)) {}

Progress::InCall::InCall(InCall&& other) noexcept : outer_(std::exchange(other.outer_, {})) {}

Progress::InCall::~InCall() {
  if (outer_) current_queue = *outer_;
}

Progress::Progress(const Connection& connection)
    : connection_(&connection),
      needs_main_thread_(needs_main_thread()),
      allows_thread_(allows_concurrent_calls()),
      stall_detector_(connection, [this](std::uint64_t queue) { return state_in(queue); }) {}

void Progress::check_caller(std::string_view kind) const {
  refuse_in_child(kind);
  throw_if_failed();
  if (current_queue != nullptr) {
    refuse_call("{} was called from a handler during {}; have the handler set a flag instead", kind,
                current_queue->call.get().describe());
  }
  if (is_closed_) refuse_call("{} was called after the job was finalized", kind);
  if (needs_main_thread_) refuse_off_main_thread(kind);
}

void Progress::set_timeout(Seconds timeout) {
  const Lock lock(mutex_);
  timeout_ = timeout;
  limits_ = {.warning = time_before_warning()};
  if (timeout > 0s) limits_.deadline = timeout;
}

Seconds Progress::time_before_warning() const {
  return timeout() > 0s ? std::min<Seconds>(60s, timeout() / 2) : 60s;
}

void Progress::set_stack_source(StackSource* stacks) {
  const Lock lock(mutex_);
  stall_detector_.set_stack_source(stacks);
}

void Progress::set_interrupt_check(std::function<void()> check) {
  const Lock lock(mutex_);
  interrupt_check_ = std::move(check);
}

void Progress::set_fault_handler(std::function<void(const Fault&)> stop) {
  const Lock lock(mutex_);
  fault_handler_ = std::move(stop);
}

Work Progress::submit(std::unique_ptr<Operation> operation, bool is_waited_for) {
  const Lock lock(mutex_);
  if (allows_thread_ && !is_waited_for && !has_thread_) {
    std::thread(&Progress::run_in_background, this).detach();
    has_thread_ = true;
  }
  Queue& queue = *operation->queue;
  active_.reserve(active_.size() + 1);
  queue.pending.push_back(operation.get());
  if (queue.pending.size() == 1) active_.push_back(&queue);
  // Poll the operation now, so that the peers need not wait for the background thread to wake up.
  advance_all();
  if (!is_waited_for) has_work_.notify_one();
  return Work(std::move(operation));
}

void Progress::when_done(const Operation& operation, std::function<void()> callback) {
  const Lock lock(mutex_);
  if (operation.is_done || has_failed_) return callback();
  operation.queue->callbacks[&operation] = std::move(callback);
}

void Progress::watch(std::function<bool()> is_over) {
  watched_ = std::move(is_over);
  has_work_.notify_one();
}

void Progress::unpark(Queue& queue) {
  const Lock lock(mutex_);
  queue.is_parked = false;
  has_work_.notify_one();
}

bool Progress::advance_all() {
  bool has_advanced = false;
  for (std::size_t i = 0; i < active_.size() && !has_failed_;) {
    if (advance_queue(*active_[i], has_advanced)) ++i;
  }
  return has_advanced;
}

/// Polls the queue's operations in order until one must wait. Returns whether the queue is still
/// active.
bool Progress::advance_queue(Queue& queue, bool& has_advanced) {
  const InCall in_call(queue);
  for (;;) {
    Operation& operation = *queue.pending.front();
    PollResult result = PollResult::done;
    try {
      const ScopedFloatMode mode(operation.float_mode);
      result = operation.task.poll();
    } catch (const SharedError&) {
      operation.error = std::current_exception();
    } catch (const std::exception&) {
      operation.error = std::current_exception();
      interrupt(queue);
    }
    if (result == PollResult::blocked) return true;
    has_advanced = true;
    ++queue.advances;
    if (result == PollResult::advanced) return true;

    queue.fails_together = false;
    operation.task = {};
    queue.pending.pop_front();
    const bool is_idle = queue.pending.empty();
    if (is_idle) std::erase(active_, &queue);
    const auto callback = queue.callbacks.extract(&operation);
    // The owner of the `Work` may now destroy the operation, and with it the queue.
    operation.is_done = true;
    if (callback) callback.mapped()();
    if (is_idle || has_failed_) return !is_idle;
  }
}

/// Polls while no other thread does. The longer nothing has advanced, the longer it sleeps between
/// polls.
void Progress::run_in_background() {
  constexpr auto yielding_time = 100us;
  constexpr auto longest_pause = 1ms;
  constexpr auto time_between_messages = 100ms;
  constexpr auto time_between_watches = 10ms;

  const auto lacks_callbacks = [](const Queue* queue) { return queue->callbacks.empty(); };

  begin_helper_thread();
  Lock lock(mutex_);
  Clock::time_point last_advance = Clock::now();
  Clock::time_point last_served = last_advance;
  Clock::time_point last_watched = last_advance;
  while (!is_closed_ && !has_failed_) {
    if (watched_ && Clock::now() - last_watched >= time_between_watches) {
      last_watched = Clock::now();
      if (watched_()) watched_ = nullptr;
      // The program may be blocked in CUDA, where it cannot hear of another rank's fault.
      if (watched_) look_for_fault();
      continue;
    }
    if (std::ranges::all_of(active_, &Queue::is_parked)) {
      if (watched_) {
        has_work_.wait_for(lock, time_between_watches);
      } else {
        has_work_.wait(lock);
      }
      last_advance = Clock::now();
      continue;
    }
    // A waiting thread polls all operations itself.
    if (!waiters_.empty()) {
      has_work_.wait_for(lock, longest_pause);
      continue;
    }
    const bool has_advanced = advance_all();
    const Clock::time_point now = Clock::now();
    if (has_advanced) last_advance = now;
    if (now - last_served > time_between_messages && !has_failed_) {
      last_served = now;
      if (const auto fault = stall_detector_.serve()) set_fault(*fault);
    }
    if (const Clock::duration idle = now - last_advance; idle > yielding_time) {
      for (Queue* const queue : active_) {
        if (!queue->callbacks.empty() && !has_failed_) check_polled_wait(*queue);
      }
      has_work_.wait_for(lock, std::min<Clock::duration>(idle / 16, longest_pause));
    } else {
      // A yield may lose a whole time slice to a computing thread, and so delay a callback.
      const bool yields = std::ranges::all_of(active_, lacks_callbacks);
      lock.unlock();
      if (yields) sched_yield();
      lock.lock();
    }
  }
}

}  // namespace distinit::detail
