#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "collective/call.hpp"
#include "collective/stall_detector.hpp"
#include "support/float_mode.hpp"
#include "support/task.hpp"
#include "transport/host_map.hpp"
#include "transport/transfers.hpp"

namespace distinit::detail {

class Channel;
struct Operation;

/// The ranks of a group, and how to address them. It never changes.
struct Members {
  HostMap host_map;
  /// This rank's number in the group.
  int rank = 0;
  /// The group's id, which is the same on all members. It is 0 for the world.
  std::uint64_t id = 0;
  /// Such as "world/1".
  std::string name = "world";
  /// Each rank's range of MPI tags for this group. There is only one entry if all ranks have the
  /// same.
  std::vector<int> tag_ranges{0};

  [[nodiscard]] bool is_world() const { return id == 0; }
  /// Such as "group 'world/1' of ranks 2-3 (node0)".
  [[nodiscard]] std::string describe() const;
  /// Puts the group's description in front of `message`, unless the group is the world.
  [[nodiscard]] std::string about(std::string_view message) const;
};

/// Operations that run one after another. Each group has one queue for its collectives, and one for
/// each direction of point-to-point messages with each peer. Different queues advance
/// independently. The lock of `Progress` guards all fields.
struct Queue {
  /// `only_peer` is the other rank of a point-to-point queue. All ranks of a queue pass the same
  /// `queue_id`.
  Queue(const Members& group, MPI_Comm traffic, std::uint64_t queue_id, int only_peer = -1)
      : members(&group), id(queue_id), peer(only_peer), transfers(traffic) {}

  /// `to` and `from` are ranks of the group, and `tag` is an offset within its range.
  void send(int to, int tag, std::span<const std::byte> bytes);
  void receive(int from, int tag, std::span<std::byte> bytes);

  /// `co_await` this to wait for all transfers that have been started.
  [[nodiscard]] auto transfers_done() {
    return until([this] { return transfers.test(); });
  }

  [[nodiscard]] bool holds_world_collectives() const { return members->is_world() && peer < 0; }

  /// Such as "collective 7 in group 'local/0' of ranks 0-1 (node0)".
  [[nodiscard]] std::string place() const;
  [[nodiscard]] RankState state() const;

  const Members* members;
  std::uint64_t id;
  int peer;
  Transfers transfers;

  /// The asynchronous operations that have not finished. The first one is running.
  std::list<Operation*> pending;
  /// Increases whenever a pending operation advances.
  std::uint64_t advances = 0;
  /// The completion callbacks of pending operations; see `Progress::when_done`.
  std::map<const Operation*, std::function<void()>> callbacks;

  /// A wait in which no thread blocks: the program tests a `Work` again and again, or expects a
  /// callback. It begins anew whenever `advances` changes.
  struct PolledWait {
    std::uint64_t advances;
    RunningClock clock;
    Clock::time_point last_poll;
    StallDetector::Wait wait;
  };
  std::optional<PolledWait> polled_wait;

  // The remaining fields describe the operation that is running, or that ran last.
  std::uint64_t sequence = 0;
  StoredCall call;
  /// The rank of the group whose opening message is due, or -1 if none is.
  int awaited = -1;
  /// The operation waits for this rank's own program, so the background thread need not poll it.
  bool is_parked = false;
  /// The operation is this rank's exit.
  bool is_leaving = false;
  /// The operation is throwing an error that every rank throws, so the ranks stay in step.
  bool fails_together = false;
};

/// What an operation has queued on the GPU, and has not waited for. The layer `device` implements
/// it.
class QueuedOnGpu {
 public:
  virtual ~QueuedOnGpu() = default;

  /// Makes the later work of a CUDA stream wait for it.
  virtual void precede(void* stream) const = 0;
  /// Blocks until the GPU has finished it.
  virtual void wait() const = 0;
};

/// The state of one asynchronous operation. Its `Work` owns it, and its queue points to it until it
/// has finished.
struct Operation {
  Operation(std::shared_ptr<Channel> owner, Queue& own_queue, Call own_call)
      : channel(std::move(owner)), queue(&own_queue) {
    own_call.script_site = script_site_of_thread();
    call.assign(own_call);
  }

  std::shared_ptr<Channel> channel;
  Queue* queue;
  StoredCall call;
  Task task;
  /// The floating-point mode of the thread that started the operation. Every poll uses this mode,
  /// so that the bits do not depend on which thread polls.
  FloatMode float_mode;
  int exceptions_at_start = std::uncaught_exceptions();

  /// Set if a stream will wait for the operation. Its task may then end as soon as the GPU's work
  /// is queued, and sets `left_on_gpu` if it does.
  mutable std::atomic<bool> may_end_when_queued = false;
  std::shared_ptr<const QueuedOnGpu> left_on_gpu;

  /// Once this is set, `error` is final and no other thread touches the operation.
  std::atomic<bool> is_done = false;
  std::exception_ptr error;
  std::atomic<bool> has_thrown = false;
};

}  // namespace distinit::detail
