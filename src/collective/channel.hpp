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

/// A bitwise or.
void combine_or(const std::byte* lower, const std::byte* upper, std::byte* result,
                std::size_t bytes);

/// Data that travels with the check of a call, and is combined in the sum tree's order.
struct Payload {
  std::span<const std::byte> bytes{};
  Combine combine = nullptr;
  /// For a payload that grows as it is combined: what follows `bytes` at first, and how to tell its
  /// size from its start. Otherwise matching calls must have payloads of one size.
  std::span<const std::byte> tail{};
  std::size_t (*size_of)(const std::byte* payload) = nullptr;
  /// Where the combined payload goes, which may be `bytes`. If null, see `Channel::payload`.
  std::byte* result = nullptr;
};

/// Throws if this process is no member of `group`.
[[nodiscard]] Channel& channel_of(const Group& group);

/// The state behind a `Group`, and the one way for its ranks to talk. Every collective opens with
/// an exchange that numbers it and checks that all ranks make the same call. Then its data moves.
///
/// The collectives of training are tasks, which `start` runs or queues. Others, which only ever
/// block, are a series of calls that begins with `enter`.
class Channel {
 public:
  static constexpr std::size_t max_payload = 16384;

  using Claim = std::unique_lock<std::recursive_mutex>;

  /// A blocking collective that is under way on this rank. While it lives, any other on the group
  /// is refused. If an exception leaves it on this rank alone, the job cannot go on.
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

  /// `comm` is the program's. The first call throws if the ranks differ in `version`, which is such
  /// as 10203 for 1.2.3. The world's constructor is collective, and no other is.
  Channel(const Connection& connection, Progress& progress, Members members, Comm comm,
          std::uint32_t version);

  [[nodiscard]] int rank() const { return members_.rank; }
  [[nodiscard]] int size() const { return roster().size(); }
  [[nodiscard]] const Members& members() const { return members_; }
  [[nodiscard]] const Roster& roster() const { return members_.roster; }
  [[nodiscard]] const Comm& comm() const { return comm_; }
  /// The number of the last collective that has opened.
  [[nodiscard]] std::uint64_t sequence() const { return queue_.sequence; }
  [[nodiscard]] Progress& progress() const { return *progress_; }
  [[nodiscard]] Attachments& attachments() { return attachments_; }

  /// Keeps other threads out of a call that is made of several collectives. Throws if the call,
  /// which `kind` names, comes at the wrong time or place.
  [[nodiscard]] Claim claim(std::string_view kind);
  /// The same without any check. It owns nothing if another thread is in a collective.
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

  /// Ends once all ranks have made the same call. Else all throw the same error.
  Task open(const Call& call, Payload payload);
  /// The same, and replaces `bytes` by the payload of all ranks.
  Task open(const Call& call, std::span<std::byte> bytes = {}, Combine combine = nullptr) {
    return open(call, {.bytes = bytes, .combine = combine, .result = bytes.data()});
  }
  /// The combined payload, until the next call opens.
  [[nodiscard]] const std::byte* payload() const { return combined_; }
  /// Whether the last call was optional, and some ranks made another.
  [[nodiscard]] bool has_dropped_call() const { return own_.has_trouble != 0; }

  /// For an error that all ranks have found at the same point.
  [[noreturn]] void throw_together(ErrorKind kind, const std::string& message);

  /// Start transfers. Those between two ranks with one `tag`, from 0 up, pair up in order.
  void send(int peer, int tag, std::span<const std::byte> bytes) {
    queue_.send(peer, tags::first_data + tag, bytes);
  }
  void receive(int peer, int tag, std::span<std::byte> bytes) {
    queue_.receive(peer, tags::first_data + tag, bytes);
  }
  [[nodiscard]] auto transfers_done() { return queue_.transfers_done(); }
  /// For a task that waits for its older transfers while newer ones are in flight.
  [[nodiscard]] Transfers& transfers() { return queue_.transfers; }

  /// As `until`, for something that this rank's program does, which then calls `unpark`.
  [[nodiscard]] auto parked_until(auto is_ready) {
    return until([this, is_ready] { return !(queue_.is_parked = !is_ready()); });
  }
  void unpark() { progress_->unpark(queue_); }

  Task broadcast_task(std::span<std::byte> bytes, int root);

  /// Null if this host's ranks talk through MPI. It may change as the group's first call opens.
  [[nodiscard]] HostMemory* host_memory() const { return host_memory_.get(); }
  /// Whether this rank has neighbours on its host, and no memory that it shares with them.
  [[nodiscard]] bool lacks_host_memory() const { return has_neighbours_ && !host_memory_; }
  /// For the running collective's own messages. Unlike a task's frame, it outlives a failure.
  [[nodiscard]] Buffer& scratch() { return scratch_; }

  /// Of the messages to `peer`, or of those from it.
  [[nodiscard]] Queue& message_queue(int peer, bool is_sending);

  // For collectives that only block.

  /// As `open`. Keep the result until the call's data has moved.
  Collective enter(const Call& call, std::span<std::byte> payload = {}, Combine combine = nullptr);

  /// A whole collective that has no further data.
  void agree(const Call& call, std::span<std::byte> payload = {}, Combine combine = nullptr) {
    static_cast<void>(enter(call, payload, combine));
  }

  void broadcast(std::span<std::byte> bytes, int root) { run(broadcast_task(bytes, root)); }
  void broadcast(std::string& text, int root) { run(broadcast_text(text, root)); }

  /// Every rank's text, by rank, on rank 0; nothing on the others.
  [[nodiscard]] std::vector<std::string> gather(std::string_view text);

  /// Polls `done`, under the deadline.
  void wait_until(const std::function<bool()>& done);

  /// Throws rank 0's `message` on every rank.
  [[noreturn]] void fail_together(ErrorKind kind, std::string message);

  /// A whole collective. Throws `problem` on every rank, followed by what each gives as its `own`
  /// side of it.
  [[noreturn]] void fail_with_sides(ErrorKind kind, std::string_view problem, std::string_view own);

  /// The world's last collective. Returns whether all ranks end cleanly, and throws if some go on.
  [[nodiscard]] bool meet_to_leave(const ExitInfo& exit);

 private:
  /// What travels in the opening exchange.
  struct alignas(64) Envelope {
    std::uint64_t signature;
    std::uint32_t has_trouble;
    /// Every release has it here. It is 0 in 0.1.0.
    std::uint32_t version;
    std::array<std::byte, max_payload> payload;
  };
  static_assert(sizeof(Envelope) <= HostMemory::message_bytes);

  void run(Task task) { progress_->run(queue_, std::move(task)); }

  void begin_exchange(const Payload& payload);
  void post(int peer, int round, const Payload& payload);
  [[nodiscard]] const std::byte* opening_message(int peer, int round);
  void merge(const std::byte* message, int index, const Payload& payload);
  void check_version(int peer, const std::byte* message);
  Task diagnose(Verdict& verdict);
  Task settle_mismatch(bool& drops_call);

  [[nodiscard]] bool shares_memory_with(int peer) const {
    return host_memory_ && host_memory_->reaches(peer);
  }
  Task share_host_memory();
  Task broadcast_text(std::string& text, int root);
  /// Leaves the result in `texts_`.
  Task gather_texts(std::string text);

  Envelope own_{};
  Envelope incoming_{};
  /// The payload of the ranks that this one has heard from so far.
  const std::byte* combined_ = nullptr;
  Progress* progress_;
  MPI_Comm traffic_;
  Comm comm_;
  Members members_;
  std::vector<ButterflyRound> rounds_;
  Queue queue_;
  /// By peer, and whether this rank sends.
  std::map<std::pair<int, bool>, Queue> message_queues_;

  bool has_neighbours_;
  bool has_tried_host_memory_ = false;
  std::unique_ptr<HostMemory> host_memory_;

  /// Held while a thread is in a blocking collective. Recursive, since one may make others.
  std::recursive_mutex in_use_;
  Buffer scratch_;
  /// What `gather` and the broadcast of a text move. They outlive a call that fails.
  std::vector<std::string> texts_;
  Attachments attachments_;
};

}  // namespace distinit::detail
