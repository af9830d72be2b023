#pragma once

#include <array>
#include <cstddef>
#include <distinit/detail/core.hpp>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "collective/butterfly.hpp"
#include "collective/call.hpp"
#include "collective/combine.hpp"
#include "collective/progress.hpp"
#include "collective/queue.hpp"
#include "support/attachments.hpp"
#include "support/buffer.hpp"
#include "transport/host_memory.hpp"
#include "transport/tags.hpp"

namespace distinit::detail {

/// A `Combine` that takes the bitwise or, so that a flag of any rank reaches all ranks.
void combine_or(const std::byte* lower, const std::byte* upper, std::byte* result,
                std::size_t bytes);

/// A small amount of data that travels in the exchange that opens a collective. The ranks' payloads
/// are combined in the order of the sum tree.
struct Payload {
  std::span<const std::byte> bytes{};
  Combine combine = nullptr;
  /// These two are for a payload that grows as it is combined. `tail` initially follows `bytes`,
  /// and `size_of` reads a payload's size from its header. Without them, all ranks' payloads have
  /// one size.
  std::span<const std::byte> tail{};
  std::size_t (*size_of)(const std::byte* payload) = nullptr;
  /// Where the combined payload goes, which may be `bytes`. If this is null, read the result from
  /// `Channel::payload`.
  std::byte* result = nullptr;
};

/// Throws if this rank has not joined `group`, which is then empty.
void require_member(const Group& group);

/// Throws like `require_member`, and in a forked child, which has no channel.
[[nodiscard]] Channel& channel_of(const Group& group);

/// The state behind a `Group`: its members, its queue of collectives and its shared memory. Every
/// collective begins with `open`, an exchange that checks that all ranks make the same call. Its
/// data then moves through `send`, `receive` or `host_memory`.
///
/// There are two ways to write a collective. One that has an asynchronous form is a `Task`, which
/// `start` runs or queues. One that always blocks is ordinary code that begins with `enter`.
class Channel {
 public:
  /// The most bytes of a `Payload`.
  static constexpr std::size_t max_payload = 16384;

  /// The right to make a collective call on this group, which one thread has at a time.
  using Claim = std::unique_lock<std::recursive_mutex>;

  /// A guard for a blocking collective that is under way on this rank. While it exists, other
  /// collectives on the group are refused. If an exception destroys it on this rank alone, the
  /// ranks are out of step, and the job fails.
  class [[nodiscard]] Collective {
   public:
    Collective(Collective&&) noexcept = default;
    ~Collective();

   private:
    friend Channel;
    Collective(Channel& channel, std::string_view kind);

    Channel* channel_;
    Claim claim_;
    Progress::InCall in_call_;
    int exceptions_ = std::uncaught_exceptions();
  };

  /// Does not communicate. `comm` is the communicator that the program gets from `Group::comm`.
  Channel(const Connection& connection, Progress& progress, Members members, Comm comm);

  [[nodiscard]] int rank() const { return members_.rank; }
  [[nodiscard]] int size() const { return host_map().size(); }
  [[nodiscard]] const Members& members() const { return members_; }
  [[nodiscard]] const HostMap& host_map() const { return members_.host_map; }
  [[nodiscard]] const Comm& comm() const { return comm_; }
  /// The number of the last collective that has opened.
  [[nodiscard]] std::uint64_t sequence() const { return queue_.sequence; }
  [[nodiscard]] Progress& progress() const { return *progress_; }
  [[nodiscard]] Attachments& attachments() { return attachments_; }

  /// Keeps other threads out of the group, also during a call that consists of several collectives.
  /// Throws if this thread may not make a call now. `kind` names the call in that error.
  [[nodiscard]] Claim claim(std::string_view kind);
  /// The same without the checks. The claim is empty if another thread is in a collective.
  [[nodiscard]] Claim try_claim() { return {in_use_, std::try_to_lock}; }

  /// Runs a collective on `group`, or queues it. `make_task` gets the channel, and a copy of `call`
  /// that outlives the task.
  static Work start(const Group& group, const Call& call, Mode mode, const auto& make_task) {
    Channel& channel = channel_of(group);
    if (mode == Mode::blocking) {
      const Collective collective(channel, call.kind);
      channel.run(make_task(channel, call));
      return {};
    }
    const Claim claim = channel.claim(call.kind);
    auto operation = std::make_unique<Operation>(group.channel(), channel.queue_, call);
    operation->task = make_task(channel, operation->call.get());
    return channel.progress_->submit(std::move(operation));
  }

  // For tasks.

  /// Finishes once all ranks have made the same call. If their calls differ, or one has a
  /// `failure`, all ranks throw the same error.
  Task open(const Call& call, Payload payload);
  /// The same, and replaces `bytes` with the combined payload of all ranks.
  Task open(const Call& call, std::span<std::byte> bytes = {}, Combine combine = nullptr) {
    return open(call, {.bytes = bytes, .combine = combine, .result = bytes.data()});
  }
  /// The combined payload, until the next call opens.
  [[nodiscard]] const std::byte* payload() const { return combined_; }
  /// Whether the last call was optional, and was dropped because some ranks made another call.
  [[nodiscard]] bool has_dropped_call() const { return outgoing_.has_problem != 0; }

  /// The asynchronous operation whose task is running, or null in a blocking call.
  [[nodiscard]] Operation* running_operation() const {
    return queue_.pending.empty() ? nullptr : queue_.pending.front();
  }

  /// Throws an error that all ranks have found at the same point, so the job can go on.
  [[noreturn]] void throw_together(ErrorKind kind, const std::string& message);

  /// These start a transfer. Transfers between two ranks with the same `tag`, from 0 up, match in
  /// order.
  void send(int peer, int tag, std::span<const std::byte> bytes) {
    queue_.send(peer, tags::first_data + tag, bytes);
  }
  void receive(int peer, int tag, std::span<std::byte> bytes) {
    queue_.receive(peer, tags::first_data + tag, bytes);
  }
  [[nodiscard]] auto transfers_done() { return queue_.transfers_done(); }
  /// For a task that waits for its older transfers while newer ones are in flight.
  [[nodiscard]] Transfers& transfers() { return queue_.transfers; }

  /// Like `until`, for a condition that this rank's own program makes true. The progress thread
  /// sleeps meanwhile, so the program must then call `unpark`.
  [[nodiscard]] auto parked_until(auto is_ready) {
    return until([this, is_ready] { return !(queue_.is_parked = !is_ready()); });
  }
  void unpark() { progress_->unpark(queue_); }

  Task broadcast_task(std::span<std::byte> bytes, int root);

  /// Null if the ranks of this host communicate through MPI. Read it only after `open`, since the
  /// group's first call maps the memory.
  [[nodiscard]] HostMemory* host_memory() const { return host_memory_.get(); }
  /// Whether this rank has neighbours on its host, and no memory that it shares with them.
  [[nodiscard]] bool lacks_host_memory() const { return has_neighbours_ && !host_memory_; }
  /// Memory for the running collective's own messages. MPI may still write to a buffer after a
  /// failure, so a task's local variables are not safe for that.
  [[nodiscard]] Buffer& scratch() { return scratch_; }

  /// The queue of the point-to-point messages to `peer`, or of those from `peer`.
  [[nodiscard]] Queue& message_queue(int peer, bool is_sending);

  // For collectives that only block.

  /// A blocking `open`. Keep the returned guard until the call's data has moved.
  Collective enter(const Call& call, std::span<std::byte> payload = {}, Combine combine = nullptr);

  /// A whole collective that consists only of the opening exchange.
  void agree(const Call& call, std::span<std::byte> payload = {}, Combine combine = nullptr) {
    static_cast<void>(enter(call, payload, combine));
  }

  void broadcast(std::span<std::byte> bytes, int root) { run(broadcast_task(bytes, root)); }
  void broadcast(std::string& text, int root) { run(broadcast_text(text, root)); }

  /// Returns every rank's text on rank 0, and an empty list on the others.
  [[nodiscard]] std::vector<std::string> gather(std::string_view text);

  /// Polls `done` until it returns true. The wait has the usual deadline.
  void wait_until(const std::function<bool()>& done);

  /// Throws rank 0's `message` on every rank.
  [[noreturn]] void fail_together(ErrorKind kind, std::string message);

  /// A whole collective. Returns the ranks' `own` texts as a list for a message, on every rank. The
  /// list is empty if all texts are.
  [[nodiscard]] std::string list_by_rank(std::string_view own);

  /// A whole collective. Throws `problem` on every rank, followed by that list.
  [[noreturn]] void fail_with_list(ErrorKind kind, std::string_view problem, std::string_view own);

  /// The world's last collective, which each rank makes when it exits. Returns whether all ranks
  /// exit cleanly. Throws if some ranks are not exiting.
  [[nodiscard]] bool meet_to_leave(const ExitInfo& exit);

 private:
  /// One message of the opening exchange.
  struct alignas(64) Envelope {
    std::uint64_t signature;
    /// Not 0 once any rank has seen another signature, or has a failure to report.
    std::uint64_t has_problem;
    std::array<std::byte, max_payload> payload;
  };
  static constexpr std::size_t envelope_header_bytes = offsetof(Envelope, payload);
  static_assert(sizeof(Envelope) <= HostMemory::message_bytes);

  void run(Task task) { progress_->run(queue_, std::move(task)); }

  void begin_exchange(const Payload& payload);
  void post(int peer, int round, const Payload& payload);
  [[nodiscard]] const std::byte* opening_message(int peer, int round);
  void merge(const std::byte* message, int index, const Payload& payload);
  Task diagnose(Fault& fault);
  Task settle_mismatch(bool& drops_call);

  [[nodiscard]] bool shares_memory_with(int peer) const {
    return host_memory_ && host_memory_->reaches(peer);
  }
  Task share_host_memory();
  Task broadcast_text(std::string& text, int root);
  /// Leaves the result in `texts_`.
  Task gather_texts(std::string text);

  Envelope outgoing_{};
  Envelope incoming_{};
  /// The combined payload of this rank and the ranks that it has heard from so far.
  const std::byte* combined_ = nullptr;
  Progress* progress_;
  MPI_Comm traffic_;
  Comm comm_;
  Members members_;
  std::vector<ButterflyRound> rounds_;
  Queue queue_;
  /// The key is the peer, and whether this rank is the sender.
  std::map<std::pair<int, bool>, Queue> message_queues_;

  bool has_neighbours_;
  bool has_tried_host_memory_ = false;
  std::unique_ptr<HostMemory> host_memory_;

  /// The mutex behind a `Claim`. It is recursive, since one call may consist of several
  /// collectives.
  std::recursive_mutex in_use_;
  Buffer scratch_;
  /// The buffers of `gather_texts` and `broadcast_text`. Like `scratch_`, they outlive a failure.
  std::vector<std::string> texts_;
  Attachments attachments_;
};

}  // namespace distinit::detail
