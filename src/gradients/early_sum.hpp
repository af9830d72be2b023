#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <vector>

#include "collective/channel.hpp"

namespace distinit::detail {

/// An asynchronous sum that starts before its input is complete.
///
/// The backward pass releases the input from front to back, and the sum's task waits whenever it
/// has caught up. The amount released is a number whose unit the task and its caller agree on:
/// bytes on the host, and buckets on GPUs.
class EarlySum {
 public:
  /// How much the task may read. The task shares this object with its caller.
  class Released {
   public:
    [[nodiscard]] std::size_t amount() const { return amount_; }

    [[nodiscard]] bool covers(std::size_t wanted, const Channel& channel) const {
      // A rank may exit from inside a micro-batch, and its exit waits for the sum to end.
      return amount_ >= wanted || is_all_ || channel.progress().is_exiting();
    }

    /// Await this to sleep until `covers(wanted)`, so that the progress thread leaves its core.
    [[nodiscard]] auto sleep_until(std::size_t wanted, Channel& channel) {
      return channel.parked_until([this, wanted, &channel] {
        // The flag is set before the test, so that a release between the two still wakes the task.
        is_asleep_ = true;
        if (covers(wanted, channel)) is_asleep_ = false;
        return !is_asleep_;
      });
    }

   private:
    friend EarlySum;

    std::atomic<std::size_t> amount_ = 0;
    std::atomic<bool> is_all_ = false;
    std::atomic<bool> is_asleep_ = false;
  };

  /// Collective on `group`, and does not block. `make_task` receives the channel, the call and a
  /// `shared_ptr<Released>`. `memory` is kept until the task has ended, and is never released on
  /// the progress thread, which a framework's memory may not allow.
  EarlySum(const Group& group, const Call& call, const auto& make_task,
           std::vector<std::shared_ptr<void>> memory = {})
      : group_(group),
        memory_(std::move(memory)),
        work_(Channel::start(group, call, Mode::async, [&](Channel& channel, const Call& kept) {
          return make_task(channel, kept, released_);
        })) {}
  EarlySum(const EarlySum&) = delete;
  EarlySum& operator=(const EarlySum&) = delete;
  /// Does not block. If the sum is still running, the job finishes it.
  ~EarlySum();

  [[nodiscard]] std::size_t released() const { return released_->amount(); }
  /// Lets the task read the first `amount` of its input.
  void release(std::size_t amount);
  /// Lets the task run to its end, even if the rest of the input was never written.
  void release_all() noexcept;

  /// Wait for it only after `release_all`.
  [[nodiscard]] Work& work() { return work_; }

 private:
  void wake();

  Group group_;
  std::vector<std::shared_ptr<void>> memory_;
  std::shared_ptr<Released> released_ = std::make_shared<Released>();
  Work work_;
};

/// Collective. Makes the group for an `EarlySum`, so that the program's own collectives on `parent`
/// do not queue behind the sum. Unlike a split by the program, this does not set
/// `Job::uses_groups`.
[[nodiscard]] Group private_copy_of(const Group& parent);

}  // namespace distinit::detail
