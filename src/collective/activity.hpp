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

/// A thread as Linux knows it, and as Python does.
struct ThreadId {
  pid_t in_kernel = 0;
  pthread_t handle = 0;
};

/// How long a rank has waited in distinit's calls during some period.
struct Waits {
  Clock::duration period{};
  Clock::duration waited{};
  /// Without the longest few waits, such as that for a checkpoint.
  Clock::duration waited_regularly{};
  /// Its part of the work: the leaves that it has of the latest sum.
  int share = 1;
};

/// What this rank has done lately. The notes are made under the job's lock, and read without it,
/// since a rank may be stuck while it holds that lock.
class Activity {
 public:
  Activity();

  /// The queue's operation begins.
  void note_call(const Queue& queue);
  /// It is in a call, and running.
  void note_poll() { polls_.store(polls_.load(relaxed) + 1, relaxed); }
  /// A wait may be noted in parts, with one `id` other than 0.
  void note_wait(Clock::duration time, std::uint64_t id = 0);
  void note_caller();
  void note_share(int leaves) { share_.store(leaves, relaxed); }

  /// Changes whenever one of the first three is called.
  [[nodiscard]] std::uint64_t polls() const { return polls_.load(relaxed); }
  /// The thread that last made a collective call, or zeros.
  [[nodiscard]] ThreadId caller() const {
    return {caller_.load(relaxed), caller_handle_.load(relaxed)};
  }
  /// Oldest first.
  [[nodiscard]] std::vector<std::string> last_calls() const;
  /// Since it was last taken.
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
  /// Without the latest wait, which may go on.
  std::array<Clock::duration, 4> longest_waits_{};
  Clock::duration latest_wait_{};
  std::uint64_t latest_id_ = 0;
};

}  // namespace distinit::detail
