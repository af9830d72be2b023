#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "collective/call.hpp"
#include "collective/monitor.hpp"
#include "support/float_mode.hpp"
#include "support/task.hpp"
#include "transport/roster.hpp"
#include "transport/transfers.hpp"

namespace distinit::detail {

class Channel;
struct Operation;

/// Who a group's ranks are, and how to reach them. It never changes.
struct Members {
  Roster roster;
  int rank = 0;
  /// The same on all members. It is 0 for the world.
  std::uint64_t id = 0;
  /// Such as "world/1".
  std::string name = "world";
  /// Each rank's range of tags for this group; just one if all have the same.
  std::vector<int> tag_ranges{0};

  [[nodiscard]] bool is_world() const { return id == 0; }
  /// Such as "group 'world/1' of ranks 2-3 (node0)".
  [[nodiscard]] std::string describe() const;
  /// `message`, which says which group it is about unless that is the world.
  [[nodiscard]] std::string about(std::string_view message) const;
};

/// Operations that run one after another: a group's collectives, or the messages from one of its
/// ranks to another. Different queues run side by side. `Progress` guards what is in here.
struct Queue {
  /// `only_peer` is the other end of a queue of messages. Both ends have the same `queue_id`.
  Queue(const Members& group, MPI_Comm traffic, std::uint64_t queue_id, int only_peer = -1)
      : members(&group), id(queue_id), peer(only_peer), transfers(traffic) {}

  /// `to` and `from` are ranks of the group, and `tag` is an offset within its range.
  void send(int to, int tag, std::span<const std::byte> bytes);
  void receive(int from, int tag, std::span<std::byte> bytes);

  /// To be awaited.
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

  /// Those that were started asynchronously and have not finished. The first is running.
  std::list<Operation*> pending;
  /// Grows whenever one of them advances.
  std::uint64_t steps = 0;

  // The operation that is running, or ran last.
  std::uint64_t sequence = 0;
  StoredCall call;
  /// The rank of the group whose opening message is due, or -1 if none is.
  int awaited = -1;
  /// It waits for its own caller, so the progress thread need not poll it.
  bool is_parked = false;
  /// It is this rank's exit.
  bool is_leaving = false;
  /// The exception in flight is thrown on every rank.
  bool fails_together = false;
};

/// What a `Work` owns.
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
  /// Its caller's, so that the bits do not depend on which thread polls it.
  FloatMode float_mode;
  int exceptions_at_start = std::uncaught_exceptions();

  /// Once this is set, `error` is final and no other thread touches the operation.
  std::atomic<bool> is_done = false;
  std::exception_ptr error;
  std::atomic<bool> has_thrown = false;

  /// The wait that a series of tests makes up, since the queue last advanced.
  struct Testing {
    std::uint64_t steps;
    RunningClock clock;
    Clock::time_point last_test;
    Monitor::Wait wait;
  };
  std::optional<Testing> testing;
};

}  // namespace distinit::detail
