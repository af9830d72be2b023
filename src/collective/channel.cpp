// The exchange that opens every collective, and what happens when the ranks' calls differ.
// channel_transfers.cpp has the transfers that follow it.

#include "collective/channel.hpp"

#include <algorithm>
#include <cstring>

#include "collective/micro_batch.hpp"
#include "support/fail.hpp"
#include "support/fork.hpp"
#include "support/log.hpp"
#include "support/mix.hpp"

namespace distinit::detail {
namespace {

using namespace std::chrono_literals;

std::size_t size_at(const Payload& payload, const std::byte* start) {
  return payload.size_of != nullptr ? payload.size_of(start) : payload.bytes.size();
}

}  // namespace

void combine_or(const std::byte* lower, const std::byte* upper, std::byte* result,
                std::size_t bytes) {
  std::transform(lower, lower + bytes, upper, result, std::bit_or());
}

// `Group::job` has the check and its message, since inline code in the public headers calls it.
void require_member(const Group& group) { static_cast<void>(group.job()); }

Channel& channel_of(const Group& group) {
  if (!group.channel()) {
    require_member(group);
    refuse_in_child("a collective");
  }
  return *group.channel();
}

Channel::Collective::Collective(Channel& channel, std::string_view kind)
    : channel_(&channel), claim_(channel.claim(kind)), in_call_(channel.queue_) {}

Channel::Collective::~Collective() {
  if (!claim_ || std::uncaught_exceptions() <= exceptions_) return;
  const Progress::Lock lock = channel_->progress_->lock();
  if (!std::exchange(channel_->queue_.fails_together, false))
    channel_->progress_->interrupt(channel_->queue_);
}

Channel::Channel(const Connection& connection, Progress& progress, Members members, Comm comm)
    : progress_(&progress),
      traffic_(connection.traffic()),
      comm_(std::move(comm)),
      members_(std::move(members)),
      rounds_(butterfly_rounds(size(), rank())),
      queue_(members_, traffic_, members_.id),
      has_neighbours_(host_map().on_host_of(rank()).size() > 1) {}

Channel::Claim Channel::claim(std::string_view kind) {
  refuse_in_child(kind);
  Claim claim = try_claim();
  if (!claim) {
    refuse_call(
        "{} was called while another thread is in a collective of that group; make one at a time",
        kind);
  }
  progress_->check_caller(kind);
  check_collective_in_micro_batch(*this, kind);
  progress_->activity().note_caller();
  return claim;
}

Channel::Collective Channel::enter(const Call& call, std::span<std::byte> payload,
                                   Combine combine) {
  Collective collective(*this, call.kind);
  run(open(call, payload, combine));
  return collective;
}

Task Channel::open(const Call& call, Payload payload) {
  queue_.call.assign(call);
  for (bool drops_call = false; !drops_call;) {
    begin_exchange(payload);
    for (int index = 0; index < std::ssize(rounds_); ++index) {
      const ButterflyRound& round = rounds_[index];
      if (round.source < 0) continue;
      queue_.awaited = round.source;
      if (round.swaps) post(round.source, index, payload);
      if (!shares_memory_with(round.source))
        queue_.receive(round.source, tags::opening,
                       std::as_writable_bytes(std::span(&incoming_, 1)));
      const std::byte* message = nullptr;
      co_await until([&] { return (message = opening_message(round.source, index)) != nullptr; });

      // The source may exit from now on, so it must not be blamed if the sends below are slow.
      queue_.awaited = -1;
      merge(message, index, payload);
      for (const int peer : round.passes_to) post(peer, index, payload);
      co_await transfers_done();
    }

    if (outgoing_.has_problem == 0) {
      if (!std::exchange(has_tried_host_memory_, true) && has_neighbours_) {
        co_await share_host_memory();
      }
      co_return;
    }
    co_await settle_mismatch(drops_call);
  }
}

void Channel::begin_exchange(const Payload& payload) {
  const Call& call = queue_.call.get();
  ++queue_.sequence;
  progress_->activity().note_call(queue_);
  // Exits always match each other, even if the ranks exit for different reasons.
  outgoing_.signature = queue_.is_leaving ? 0 : call.signature() + members_.id;
  outgoing_.has_problem = call.failure.empty() ? 0 : 1;
  combined_ = payload.bytes.data();
  if (payload.tail.empty()) return;
  combined_ = outgoing_.payload.data();
  std::ranges::copy(payload.tail, std::ranges::copy(payload.bytes, outgoing_.payload.data()).out);
}

void Channel::post(int peer, int round, const Payload& payload) {
  const auto envelope = std::as_bytes(std::span(&outgoing_, 1));
  const std::span body(combined_, size_at(payload, combined_));
  if (shares_memory_with(peer)) {
    host_memory_->post(peer, round, queue_.sequence, envelope.first(envelope_header_bytes), body);
    return;
  }
  if (combined_ != outgoing_.payload.data()) std::ranges::copy(body, outgoing_.payload.data());
  queue_.send(peer, tags::opening, envelope.first(envelope_header_bytes + body.size()));
}

/// Returns null until the message has arrived.
const std::byte* Channel::opening_message(int peer, int round) {
  if (shares_memory_with(peer)) return host_memory_->message(round, queue_.sequence);
  return queue_.transfers.test() ? reinterpret_cast<const std::byte*>(&incoming_) : nullptr;
}

/// Compares the header of a received message with this rank's, and combines the two payloads.
void Channel::merge(const std::byte* message, int index, const Payload& payload) {
  const ButterflyRound& round = rounds_[index];
  if (std::memcmp(message, &outgoing_, envelope_header_bytes) != 0) outgoing_.has_problem = 1;
  if (outgoing_.has_problem != 0 || payload.bytes.empty()) return;

  // After the last round nothing can go wrong, so the caller's buffer may be written.
  const bool is_final = payload.result != nullptr && index + 1 == std::ssize(rounds_);
  std::byte* const merged = is_final ? payload.result : outgoing_.payload.data();
  const std::byte* const theirs = message + envelope_header_bytes;
  if (!round.swaps) {
    std::copy_n(theirs, size_at(payload, theirs), merged);
  } else if (round.source > rank()) {
    payload.combine(combined_, theirs, merged, payload.bytes.size());
  } else {
    payload.combine(theirs, combined_, merged, payload.bytes.size());
  }
  combined_ = merged;
}

/// Runs on all ranks after an exchange has found a problem. It throws, unless some rank's call is
/// optional. In that case it sets `drops_call` to whether this rank drops its call or makes it
/// again.
Task Channel::settle_mismatch(bool& drops_call) {
  Fault fault;
  co_await diagnose(fault);
  if (fault.kind == ErrorKind::rank_left) progress_->throw_fault(fault);
  if (!fault.message.empty()) throw_together(fault.kind, fault.message);

  // Usually it is rank 0 that makes extra calls. So if rank 0's call is optional, only rank 0 drops
  // its call, and the other ranks try to match its next one.
  const bool is_optional = queue_.call.get().is_optional;
  bool* const only_rank_zero_drops = scratch_.room_for<bool>(1);
  *only_rank_zero_drops = is_optional;
  co_await broadcast_task(std::as_writable_bytes(std::span(only_rank_zero_drops, 1)), /*root=*/0);
  drops_call = is_optional && (rank() == 0 || !*only_rank_zero_drops);
}

/// Rank 0 gathers what each rank is doing, writes the error message, and sends it to all ranks.
Task Channel::diagnose(Fault& fault) {
  if (queue_.is_leaving && !progress_->extend_exit_deadline()) {
    // A signal that ends this rank may reach the others a moment later.
    const Clock::time_point end = Clock::now() + 500ms;
    co_await until([&end] { return Clock::now() >= end; });
  }
  Task gathering = gather_texts(progress_->state_of(queue_).encode());
  co_await std::move(gathering);

  std::string bytes;
  if (rank() == 0) {
    std::vector<RankState> states(texts_.size());
    std::ranges::transform(texts_, states.begin(), RankState::decode);
    fault = diagnose_meeting(states, host_map());
    if (!fault.message.empty()) {
      fault.message = members_.about(fault.message);
      // Log it before any rank can exit, since the launcher then kills the other ranks.
      if (queue_.is_leaving || fault.kind == ErrorKind::rank_left)
        log_verbatim(LogLevel::error, fault.message);
    }
    bytes = fault.encode();
  }
  co_await broadcast_text(bytes, /*root=*/0);
  fault = Fault::decode(bytes);
}

void Channel::throw_together(ErrorKind kind, const std::string& message) {
  queue_.fails_together = true;
  throw SharedError(kind, message, /*is_reporter=*/rank() == 0);
}

void Channel::fail_together(ErrorKind kind, std::string message) {
  broadcast(message, /*root=*/0);
  throw_together(kind, members_.about(message));
}

std::string Channel::list_by_rank(std::string_view own) {
  [[maybe_unused]] const Collective collective = enter({.kind = "the report of an error"});
  std::string list = host_map().fold(gather(own));
  broadcast(list, /*root=*/0);
  return list;
}

void Channel::fail_with_list(ErrorKind kind, std::string_view problem, std::string_view own) {
  const std::string message = fmt::format("{}\n  {}", problem, list_by_rank(own));
  throw SharedError(kind, members_.about(message), /*is_reporter=*/rank() == 0);
}

bool Channel::meet_to_leave(const ExitInfo& exit) {
  std::byte any_failed{!exit.is_clean};
  const Call call{.kind = exit.reason, .failure = exit.error, .failure_kind = ErrorKind::system};
  queue_.is_leaving = true;
  try {
    run(open(call, {&any_failed, 1}, combine_or));
  } catch (const SharedError&) {
    if (progress_->has_failed()) throw;
    any_failed = std::byte{1};
  }
  queue_.is_leaving = queue_.fails_together = false;
  return any_failed == std::byte{0};
}

Queue& Channel::message_queue(int peer, bool is_sending) {
  const int from = is_sending ? rank() : peer;
  const int to = is_sending ? peer : rank();
  const std::uint64_t id = mixed(mixed(members_.id + from + 1) + to + 1);
  const Progress::Lock lock = progress_->lock();
  return message_queues_.try_emplace({peer, is_sending}, members_, traffic_, id, peer)
      .first->second;
}

}  // namespace distinit::detail
