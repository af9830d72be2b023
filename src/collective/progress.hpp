#pragma once

#include <atomic>
#include <condition_variable>
#include <distinit/work.hpp>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "collective/activity.hpp"
#include "collective/queue.hpp"
#include "collective/stall_detector.hpp"

namespace distinit::detail {

/// Why and how a rank exits.
struct ExitInfo {
  /// Such as "exited with status 1".
  std::string reason;
  /// An error of this rank alone, if it exits because of one. Equal errors of several ranks are
  /// logged once.
  std::string error{};
  /// An error that other ranks have thrown too, if it exits because of one, and whether this rank
  /// has logged it.
  std::string shared_error{};
  bool has_logged = false;
  /// After a clean exit, the rank waits for the other ranks without a deadline. Otherwise it waits
  /// only briefly.
  bool is_clean = true;
};

/// The progress engine, which runs the operations of all of a job's groups. An operation is a
/// `Task` in a `Queue`, and advances only when it is polled. A thread that waits for one operation
/// polls all of them, so ranks may wait in different orders. While no thread waits, a background
/// thread polls, if MPI's thread level allows one.
///
/// It also holds the job's fault. Once that is set, all transfers are cancelled and every call
/// throws. One lock guards the queues and their MPI calls, and a waiting thread releases it between
/// polls.
class Progress {
 public:
  using Lock = std::unique_lock<std::recursive_mutex>;
  using Poll = std::function<PollResult()>;

  /// Marks this thread as inside a call, so that a signal or log handler cannot make another call.
  class InCall {
   public:
    explicit InCall(Queue& queue) noexcept;
    InCall(InCall&& other) noexcept;
    ~InCall();

   private:
    std::optional<Queue*> outer_;
  };

  explicit Progress(const Connection& connection);

  [[nodiscard]] Lock lock() { return Lock(mutex_); }

  [[nodiscard]] Activity& activity() { return activity_; }
  void set_stack_source(StackSource* stacks);

  /// Throws if the job has ended or failed, or if this thread or process may not make a call.
  /// `kind` names the call in the error.
  void check_caller(std::string_view kind) const;

  /// Sets the deadline of waits; zero means none. Before the first call, waits neither warn nor
  /// time out.
  void set_timeout(Seconds timeout);
  /// Takes no lock.
  [[nodiscard]] Seconds timeout() const { return timeout_; }
  [[nodiscard]] Seconds time_before_warning() const;
  /// `check` is called now and then during a long wait. If it throws, the job cannot go on.
  void set_interrupt_check(std::function<void()> check);

  /// `stop` is called under the lock when the job fails. It cancels transfers outside MPI, such as
  /// NCCL's.
  void set_fault_handler(std::function<void(const Fault&)> stop);

  /// Runs `task` on this thread, after the queue's pending operations.
  void run(Queue& queue, Task task);

  /// Starts an operation, or queues it behind the pending ones. Pass `is_waited_for` if the caller
  /// waits at once, so that the background thread is not needed.
  Work submit(std::unique_ptr<Operation> operation, bool is_waited_for = false);
  void unpark(Queue& queue);
  [[nodiscard]] bool test(Operation& operation);
  void wait(Operation& operation);

  /// Sets `Operation::may_end_when_queued`. It does nothing if MPI allows no background thread,
  /// because nobody could then enforce the deadline of the GPU's work.
  void allow_end_when_queued(const Operation& operation) const {
    if (allows_thread_) operation.may_end_when_queued = true;
  }
  /// Has the background thread call `is_over` now and then, under the lock, until it returns true.
  /// It replaces the earlier function. The caller holds the lock.
  void watch(std::function<bool()> is_over);

  /// Calls `callback` once the operation has finished or the job has failed, which may be at once.
  /// Until then the operation has a deadline, as if a thread waited for it. The callback runs on
  /// any thread and under the lock, so it must not block, throw or call distinit. It replaces the
  /// operation's earlier callback.
  void when_done(const Operation& operation, std::function<void()> callback);
  /// Advances all operations until `is_over` returns true. Returns false at once if no callback is
  /// outstanding.
  bool wait_for_callbacks(const std::function<bool()>& is_over);

  /// `wait` for the destructor of a `Work`. Returns false if the job has failed before the
  /// operation has finished.
  [[nodiscard]] bool wait_quietly(Operation& operation) noexcept;

  /// Calls `poll` under the lock until it is done. If it stays blocked, this warns, and at the
  /// deadline throws an error that names the ranks for which `queue` waits.
  void wait_for(Queue& queue, const Poll& poll);

  /// What this rank tells others about itself. The caller holds the lock.
  [[nodiscard]] RankState state_of(const Queue& queue) const;

  /// Why the job cannot go on, if it cannot.
  [[nodiscard]] std::optional<Fault> fault() const;
  [[nodiscard]] bool has_failed() const { return has_failed_; }

  /// Checks whether another rank has announced a fault. It works outside any call, and never
  /// blocks.
  void look_for_fault();

  /// Whether the program has ended, so that a parked operation will get no more input. The caller
  /// holds the lock.
  [[nodiscard]] bool is_exiting() const { return is_exiting_; }
  [[nodiscard]] bool is_closed() const { return is_closed_; }

  /// Fails the job with a fault that all ranks already know, and throws it.
  [[noreturn]] void throw_fault(const Fault& fault);
  /// Fails the job, and throws `message`. The other ranks throw it as soon as they wait.
  [[noreturn]] void abandon(ErrorKind kind, const std::string& message);
  /// Fails the job, because this rank alone has left an operation halfway. The other ranks are told
  /// only when this rank exits, so that it can save its work first.
  void interrupt(Queue& queue);

  // The steps of a rank's exit, in this order.

  /// Returns false if another thread is in a call.
  [[nodiscard]] bool begin_exit();
  /// Finishes the pending operations, and sets the time limits for the world's last collective.
  void finish_pending(const ExitInfo& exit);
  /// Gives a failing rank more time, once all ranks have arrived at the last collective. Returns
  /// false if this rank has no deadline there.
  bool extend_exit_deadline();
  /// Restores the usual time limits, for the collectives of the teardown steps.
  void end_last_meeting();
  /// Tells the other ranks if this one was interrupted, so that they come to their teardown too.
  void announce_interruption(const ExitInfo& exit);
  /// Refuses all further calls. Returns whether all ranks are ending, so that MPI can be finalized.
  [[nodiscard]] bool close(const ExitInfo& exit, bool has_met);

 private:
  struct Waiter {
    Queue* queue;
    std::thread::id thread;
    friend bool operator==(const Waiter&, const Waiter&) = default;
  };
  class Waiting;

  // progress.cpp
  bool advance_all();
  [[nodiscard]] bool advance_queue(Queue& queue, bool& has_advanced);
  void run_in_background();

  /// A `Poll` that is done when `is_done` returns true. Any advance of the queue's pending
  /// operations gives `PollResult::advanced`, which restarts the deadline.
  [[nodiscard]] static Poll poll_of(const Queue& queue, std::function<bool()> is_done);
  void poll_until_done(Queue& queue, const Poll& poll, Lock& lock);
  [[nodiscard]] PollResult poll_once(const Poll& poll);
  [[nodiscard]] PollResult wait_for_advance(Queue& queue, const Poll& poll, Lock& lock);
  [[nodiscard]] PollResult wait_slowly(Queue& queue, const Poll& poll, Lock& lock,
                                       Clock::time_point start);
  [[nodiscard]] StallDetector::Wait start_waiting(const Queue& queue, Clock::time_point start);
  void check_for_stall(const Queue& queue, StallDetector::Wait& wait, Clock::time_point now);
  void check_polled_wait(Queue& queue);
  void check_interrupts(Queue& queue, Lock& lock);
  void poll_mpi_then_sleep(const Transfers& transfers, Clock::duration period, Lock& lock);

  // progress_faults.cpp
  void throw_if_failed() const;
  void set_fault(const Fault& fault, Queue* interrupted = nullptr);
  [[nodiscard]] std::optional<RankState> state_in(std::uint64_t queue) const;
  [[nodiscard]] bool close_after_interruption(const ExitInfo& exit);

  /// The queue of the call that this thread is in.
  static inline thread_local Queue* current_queue = nullptr;

  const Connection* connection_;
  const bool needs_main_thread_;
  const bool allows_thread_;

  /// Recursive, since a signal handler may end the job from inside a call.
  std::recursive_mutex mutex_;
  Activity activity_;
  StallDetector stall_detector_;
  std::atomic<Seconds> timeout_{};
  StallDetector::Limits limits_;
  StallDetector::Limits usual_limits_;
  std::function<void()> interrupt_check_;
  std::function<void(const Fault&)> fault_handler_;
  std::function<bool()> watched_;

  /// The queues that have pending operations.
  std::vector<Queue*> active_;
  /// The threads that are waiting now.
  std::vector<Waiter> waiters_;
  /// Counts the polls by waiting threads in which some pending operation has advanced.
  std::uint64_t advancing_polls_ = 0;

  std::condition_variable_any has_work_;
  bool has_thread_ = false;

  /// Never changes once `has_failed_` is set.
  std::optional<Fault> fault_;
  std::atomic<bool> has_failed_ = false;
  /// This rank was interrupted, and the others do not know yet.
  bool must_announce_ = false;
  /// Set while a failing rank finishes its pending operations and makes the last collective.
  const ExitInfo* failing_exit_ = nullptr;
  bool is_exiting_ = false;
  std::atomic<bool> is_closed_ = false;
};

}  // namespace distinit::detail
