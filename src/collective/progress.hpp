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
#include "collective/monitor.hpp"
#include "collective/queue.hpp"

namespace distinit::detail {

/// How a rank ends.
struct ExitInfo {
  /// Such as "exited with status 1".
  std::string reason;
  /// What it caught, if anything. It is logged once for all ranks that say the same.
  std::string error{};
  /// Or else what other ranks throw too, and whether this is the one that has logged it.
  std::string shared_error{};
  bool has_logged = false;
  /// It waits for the others without a deadline, rather than for a moment.
  bool is_clean = true;
};

/// Runs the operations of all of a job's groups, and holds the fault that ends them all.
///
/// Whoever waits for one operation advances every other, so ranks may wait in different orders.
/// While nobody waits, a thread does, if MPI allows. One lock guards the queues and all of our MPI
/// calls; a waiting thread drops it between polls.
class Progress {
 public:
  using Lock = std::unique_lock<std::recursive_mutex>;
  using Poll = std::function<Step()>;

  /// Marks this thread as inside a call, so that a handler which calls back is refused.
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

  /// Throws if the call, which `kind` names, comes at the wrong time or place.
  void check_caller(std::string_view kind) const;

  /// Zero is no deadline. Until this is called, waits neither warn nor end.
  void set_timeout(Seconds timeout);
  /// Takes no lock.
  [[nodiscard]] Seconds timeout() const { return timeout_; }
  /// `check` is called now and then during a long wait. If it throws, the job cannot go on.
  void set_interrupt_check(std::function<void()> check);

  /// `stop` is called once the job has failed, under the lock, to end what MPI does not carry.
  void set_fault_handler(std::function<void(const Verdict&)> stop);

  /// Runs `task` on this thread, after the queue's pending operations.
  void run(Queue& queue, Task task);

  /// Starts an operation, or queues it behind those that are pending. `is_waited_for` says that the
  /// caller waits at once, so that no thread need start.
  Work submit(std::unique_ptr<Operation> operation, bool is_waited_for = false);
  void unpark(Queue& queue);
  [[nodiscard]] bool test(Operation& operation);
  void wait(Operation& operation);
  /// For a `Work` that is being destroyed. Returns false if the job has failed instead.
  [[nodiscard]] bool wait_quietly(Operation& operation) noexcept;

  /// Calls `poll` under the lock until it is done, without spinning for long. If it stays blocked,
  /// this warns, and at the deadline throws, naming the ranks that `queue` waits for.
  void wait_for(Queue& queue, const Poll& poll);

  /// What this rank tells others about itself. The caller holds the lock.
  [[nodiscard]] RankState state_of(const Queue& queue) const;

  /// Why the job cannot go on, if it cannot.
  [[nodiscard]] std::optional<Verdict> fault() const;
  [[nodiscard]] bool has_failed() const { return has_failed_; }

  /// For a rank that may be in no call: takes a fault that another has announced. Never blocks.
  void look_for_fault();

  /// The program has ended, and gives its operations no more input. The caller holds the lock.
  [[nodiscard]] bool is_exiting() const { return is_exiting_; }
  [[nodiscard]] bool is_closed() const { return is_closed_; }

  /// Throws a fault that all ranks know of.
  [[noreturn]] void break_with(const Verdict& verdict);
  /// Throws `message` here, and on the other ranks as soon as they wait.
  [[noreturn]] void abandon(ErrorKind kind, const std::string& message);
  /// This rank alone has left an operation halfway. The others are told only when it ends, so that
  /// it can save its work first.
  void interrupt(Queue& queue);

  // The steps of a rank's exit, in this order.

  /// Returns false if another thread is in a call.
  [[nodiscard]] bool begin_exit();
  /// Finishes what is in flight, and sets the limits for the last meeting.
  void finish_pending(const ExitInfo& exit);
  /// All ranks have come to that meeting, so a failing one need not hurry any more. Returns false
  /// if this rank has no deadline there.
  bool extend_exit_deadline();
  /// Restores the limits, for the collectives of teardown.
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

  // progress_waiting.cpp
  /// Waits for `is_done`, and counts any advance of the queue's pending operations as a step.
  [[nodiscard]] static Poll poll_of(const Queue& queue, std::function<bool()> is_done);
  void poll_until_done(Queue& queue, const Poll& poll, Lock& lock);
  [[nodiscard]] Step poll_once(const Poll& poll);
  [[nodiscard]] Step wait_for_step(Queue& queue, const Poll& poll, Lock& lock);
  [[nodiscard]] Step wait_slowly(Queue& queue, const Poll& poll, Lock& lock,
                                 Clock::time_point start);
  [[nodiscard]] Monitor::Wait start_waiting(const Queue& queue, Clock::time_point start);
  void watch(const Queue& queue, Monitor::Wait& wait, Clock::time_point now);
  void check_interrupts(Queue& queue, Lock& lock);
  bool let_mpi_progress(const Transfers& transfers, Lock& lock);

  // progress_faults.cpp
  void set_fault(const Verdict& verdict, Queue* interrupted = nullptr);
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
  Monitor monitor_;
  std::atomic<Seconds> timeout_{};
  Monitor::Limits limits_;
  Monitor::Limits usual_limits_;
  std::function<void()> interrupt_check_;
  std::function<void(const Verdict&)> fault_handler_;

  /// The queues that have pending operations, and those that a thread waits for.
  std::vector<Queue*> active_;
  std::vector<Waiter> waiters_;
  /// Counts the polls of waiting threads in which a pending operation advanced.
  std::uint64_t fruitful_polls_ = 0;
  Clock::duration quickest_mpi_poll_ = Clock::duration::max();

  std::condition_variable_any has_work_;
  bool has_thread_ = false;

  /// Never changes once `has_failed_` is set.
  std::optional<Verdict> fault_;
  std::atomic<bool> has_failed_ = false;
  /// This rank was interrupted, and the others do not know yet.
  bool must_announce_ = false;
  /// Set while a failing rank finishes what is in flight, and meets the others for the last time.
  const ExitInfo* failing_exit_ = nullptr;
  bool is_exiting_ = false;
  std::atomic<bool> is_closed_ = false;
};

}  // namespace distinit::detail
