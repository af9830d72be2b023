// The barrier, the broadcasts, `on_rank_zero` and `on_every_rank`.

#include <cxxabi.h>
#include <fmt/format.h>

#include <distinit/collectives.hpp>

#include "collective/arguments.hpp"
#include "collective/device_dispatch.hpp"
#include "support/fail.hpp"
#include "support/fork.hpp"

namespace distinit {
namespace {

/// The `Call` of a broadcast, with the strings to which it refers.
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

/// Runs `work`, and then the collective `call`, which throws on all ranks if `work` threw on any.
void run_and_share_failure(const Group& group, detail::Call call,
                           const std::function<void()>& work) {
  detail::refuse_in_child(call.kind);
  std::string failure;
  try {
    work();
  } catch (const detail::SharedError&) {
    // `work` has made a collective call, which failed. The other ranks have thrown the same error,
    // and will not come to `call`.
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

void barrier(const Group& group, Label label) {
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

void broadcast(const Group& group, std::string& text, int root, Label label) {
  const BroadcastCall checked(group, {.kind = "broadcast of a string", .label = label}, root);
  detail::Channel& channel = detail::channel_of(group);
  const auto collective = channel.enter(checked.call);
  channel.broadcast(text, root);
}

void on_rank_zero(const Group& group, const std::function<void()>& work, Label label) {
  run_and_share_failure(group, {.kind = "on_rank_zero", .label = label}, [&] {
    if (group.rank() == 0) work();
  });
}

void on_every_rank(const Group& group, const std::function<void()>& work, Label label) {
  run_and_share_failure(group, {.kind = "on_every_rank", .label = label}, work);
}

}  // namespace distinit
