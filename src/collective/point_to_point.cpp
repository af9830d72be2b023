// Send and receive. The two ranks first exchange headers, which show whether their calls match.
// Then the data moves.

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "collective/arguments.hpp"
#include "collective/device_dispatch.hpp"
#include "collective/job.hpp"
#include "support/fail.hpp"

namespace distinit::detail {
namespace {

/// Both ends send one before any data moves, so that both can throw if their calls differ.
struct MessageHeader {
  std::uint64_t signature;
  bool uses_device;
  /// The call in words, truncated to fit.
  std::array<char, 247> text;
};

MessageHeader header_of(Call call, const Queue& queue, bool uses_device) {
  MessageHeader header{};
  header.uses_device = uses_device;
  call.describe().copy(header.text.data(), header.text.size() - 1);
  // A send and its receive differ in these two by nature, so the signature leaves them out.
  call.kind = call.arguments = "";
  header.signature = call.signature() + queue.id;
  return header;
}

[[noreturn]] void fail_as_pair(const Queue& queue, bool is_sending, const MessageHeader& own,
                               const MessageHeader& theirs) {
  const Members& members = *queue.members;
  std::array lines{
      fmt::format("{}: {}", members.host_map.describe(std::array{members.rank}), own.text.data()),
      fmt::format("{}: {}", members.host_map.describe(std::array{queue.peer}), theirs.text.data())};
  if (!is_sending) std::swap(lines[0], lines[1]);
  throw SharedError(
      ErrorKind::mismatch,
      members.about(fmt::format("a send and its receive differ, as message {} between the two\n  "
                                "{}\n  {}\n  Give both the same type, count and name.",
                                queue.sequence, lines[0], lines[1])),
      /*is_reporter=*/is_sending);
}

/// MPI may use this task's local variables as buffers, because an operation that a fault has
/// stopped is never destroyed.
Task message_task(Activity& activity, Queue& queue, const Call& call, bool is_sending,
                  std::span<std::byte> bytes, std::shared_ptr<DeviceDispatch> dispatch) {
  queue.call.assign(call);
  ++queue.sequence;
  activity.note_call(queue);
  queue.awaited = queue.peer;
  const MessageHeader own = header_of(call, queue, dispatch != nullptr);
  MessageHeader theirs{};
  queue.receive(queue.peer, is_sending ? tags::receive_header : tags::send_header,
                std::as_writable_bytes(std::span(&theirs, 1)));
  queue.send(queue.peer, is_sending ? tags::send_header : tags::receive_header,
             std::as_bytes(std::span(&own, 1)));
  co_await queue.transfers_done();
  queue.awaited = -1;
  if (own.signature != theirs.signature) fail_as_pair(queue, is_sending, own, theirs);

  Task data = dispatch ? dispatch->run_message(queue, theirs.uses_device)
                       : move_message(queue, is_sending, bytes);
  co_await std::move(data);
}

Work start_message(const Group& group, bool is_sending, Values values, int peer, Label label,
                   Mode mode) {
  const std::string_view kind = is_sending ? "send" : "receive";
  Channel& channel = channel_of(group);
  channel.progress().check_caller(kind);
  if (const std::string problem = rank_problem(kind, "the peer", peer, group.size());
      !problem.empty())
    fail_input("{}", channel.members().about(problem));
  group.job().uses_groups = true;

  const std::string arguments = fmt::format("{} rank {}{}", is_sending ? "to" : "from", peer,
                                            channel.members().is_world() ? "" : " of the group");
  const Call call{.kind = kind,
                  .label = label,
                  .dtype = values.dtype,
                  .elements = values.count,
                  .arguments = arguments};
  Queue& queue = channel.message_queue(peer, is_sending);
  auto operation = std::make_unique<Operation>(group.channel(), queue, call);
  operation->task = message_task(
      channel.progress().activity(), queue, operation->call.get(), is_sending, values.bytes(),
      values.dispatch != nullptr ? values.dispatch->shared_from_this() : nullptr);
  Work work =
      channel.progress().submit(std::move(operation), /*is_waited_for=*/mode == Mode::blocking);
  if (mode == Mode::blocking) work.wait();
  return work;
}

}  // namespace

Task move_message(Queue& queue, bool is_sending, std::span<std::byte> bytes) {
  if (is_sending) queue.send(queue.peer, tags::point_to_point, bytes);
  if (!is_sending) queue.receive(queue.peer, tags::point_to_point, bytes);
  co_await queue.transfers_done();
}

Work send(const Group& group, Values values, int peer, Label label, Mode mode) {
  return start_message(group, /*is_sending=*/true, values, peer, label, mode);
}

Work receive(const Group& group, Values values, int peer, Label label, Mode mode) {
  return start_message(group, /*is_sending=*/false, values, peer, label, mode);
}

}  // namespace distinit::detail
