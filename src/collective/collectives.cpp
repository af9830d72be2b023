#include <cxxabi.h>
#include <fmt/format.h>

#include <distinit/collectives.hpp>

#include "collective/arguments.hpp"
#include "collective/detour.hpp"
#include "support/fail.hpp"
#include "support/fork.hpp"

namespace distinit {
namespace {

/// The call of a broadcast, and its texts.
struct BroadcastCall {
  BroadcastCall(const Group& group, detail::Call plain, int root)
      : arguments(fmt::format("from rank {}", root)),
        failure(detail::rank_problem("broadcast", "the root", root, group.size())),
        call(plain) {
    call.arguments = arguments;
    call.failure = failure;
  }

  std::string arguments;
  std::string failure;
  detail::Call call;
};

detail::Task broadcast_values(detail::Channel& channel, const detail::Call& call,
                              std::span<std::byte> bytes, int root) {
  co_await channel.open(call);
  co_await channel.broadcast_task(bytes, root);
}

void work_then_enter(const Group& group, detail::Call call, const std::function<void()>& work) {
  detail::refuse_in_child(call.kind);
  std::string failure;
  try {
    work();
  } catch (const detail::SharedError&) {
    // `work` made a collective call after all. The others have thrown this too, and are gone.
    throw;
  } catch (const std::exception& error) {
    failure = *error.what() != '\0' ? detail::without_own_name(error.what())
                                    : "an exception without a message";
    const auto* const ours = dynamic_cast<const Error*>(&error);
    call.failure_kind = ours != nullptr ? ours->kind() : ErrorKind::system;
  } catch (const abi::__forced_unwind&) {
    throw;
  } catch (...) {
    failure = "an exception that is not a std::exception";
    call.failure_kind = ErrorKind::system;
  }
  call.failure = failure;
  detail::channel_of(group).agree(call);
}

}  // namespace

Work detail::barrier(const Group& group, Label label, Mode mode) {
  return Channel::start(group, {.kind = "barrier", .label = label}, mode,
                        [](Channel& channel, const Call& call) { return channel.open(call); });
}

void barrier(const Context& group, Label label) {
  detail::barrier(group, label, detail::Mode::blocking).wait();
}

Work detail::broadcast(const Group& group, Values values, int root, Label label, Mode mode) {
  const BroadcastCall checked(
      group, {.kind = "broadcast", .label = label, .dtype = values.dtype, .elements = values.count},
      root);
  return start_on_values(group, checked.call, mode, values, {},
                         [root](Channel& channel, const Call& call, Values own, Result /*none*/) {
                           return broadcast_values(channel, call, own.bytes(), root);
                         });
}

void broadcast(const Context& group, std::string& text, int root, Label label) {
  const BroadcastCall checked(group, {.kind = "broadcast of a string", .label = label}, root);
  detail::Channel& channel = detail::channel_of(group);
  const auto collective = channel.enter(checked.call);
  channel.broadcast(text, root);
}

void on_rank_zero(const Context& group, const std::function<void()>& work, Label label) {
  work_then_enter(group, {.kind = "on_rank_zero", .label = label}, [&] {
    if (group.rank() == 0) work();
  });
}

void on_every_rank(const Context& group, const std::function<void()>& work, Label label) {
  work_then_enter(group, {.kind = "on_every_rank", .label = label}, work);
}

}  // namespace distinit
