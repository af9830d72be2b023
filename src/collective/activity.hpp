#pragma once

#include <pthread.h>
#include <sys/types.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "collective/call.hpp"
#include "support/clock.hpp"

namespace distinit::detail {

struct Queue;

/// The two ids of a thread: Linux's, and the pthread handle, which Python uses.
struct ThreadId {
  pid_t in_kernel = 0;
  pthread_t handle = 0;
};

/// How long a rank has waited in distinit's calls during some period.
struct Waits {
  Clock::duration period{};
  Clock::duration waited{};
  /// `waited` without the few longest waits, such as a wait for a checkpoint.
  Clock::duration waited_regularly{};
  /// The rank's share of the work: how many leaves of the most recent sum it has computed.
  int share = 1;
};

/// If it is set, each thread that has waited long in distinit calls it between polls. The
/// diagnostics thread sets it while it wants a thread's stack.
inline std::atomic<void (*)()> waiting_hook = nullptr;

/// A record of this rank's recent calls and waits, from which src/watch reports stuck and slow
/// ranks. The `note_` functions write it, mostly under the job's lock. Readers do not need that
/// lock, since a rank may be stuck while it holds the lock.
class Activity {
 public:
  Activity();

  /// Records that the queue's current operation begins.
  void note_call(const Queue& queue);
  /// Records a sign of life from a thread that is inside a call.
  void note_poll() { polls_.store(polls_.load(relaxed) + 1, relaxed); }
  /// Records time spent waiting. Consecutive notes with the same non-zero `id` are parts of one
  /// wait.
  void note_wait(Clock::duration time, std::uint64_t id = 0);
  void note_caller();
  void note_share(int leaves) { share_.store(leaves, relaxed); }

  /// A counter that changes with each `note_call`, `note_poll` and `note_wait`.
  [[nodiscard]] std::uint64_t polls() const { return polls_.load(relaxed); }
  /// The thread that last made a collective call, or zeros.
  [[nodiscard]] ThreadId caller() const {
    return {caller_.load(relaxed), caller_handle_.load(relaxed)};
  }
  /// Descriptions of the most recent calls, oldest first.
  [[nodiscard]] std::vector<std::string> last_calls() const;
  /// Returns the waits since the previous call of this function.
  [[nodiscard]] Waits take_waits();

 private:
  static constexpr std::memory_order relaxed = std::memory_order_relaxed;

  struct Entry {
    StoredCall call;
    std::string group;
    std::uint64_t sequence = 0;
    bool is_message = false;
  };

  std::atomic<std::uint64_t> polls_ = 0;
  std::atomic<pid_t> caller_ = 0;
  std::atomic<pthread_t> caller_handle_ = 0;
  std::atomic<int> share_ = 1;

  mutable std::mutex mutex_;
  std::array<Entry, 3> entries_;
  std::uint64_t calls_ = 0;

  Clock::time_point period_start_ = Clock::now();
  Clock::duration waited_{};
  /// These exclude the latest wait, which may still grow.
  std::array<Clock::duration, 4> longest_waits_{};
  Clock::duration latest_wait_{};
  std::uint64_t latest_id_ = 0;
};

}  // namespace distinit::detail
