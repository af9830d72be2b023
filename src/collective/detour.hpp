#pragma once

#include <distinit/detail/core.hpp>
#include <functional>
#include <memory>

#include "collective/channel.hpp"

namespace distinit::detail {

/// Takes over an operation whose values are not in host memory, once its arguments have been
/// checked. So each operation's checks, call and messages are written once for all memory.
class Detour : public std::enable_shared_from_this<Detour> {
 public:
  /// The usual operation, for values that have been copied to the host.
  using HostTask = std::function<Task(Channel&, const Call&, Values, Result)>;

  virtual ~Detour() = default;

  virtual Task run_collective(Channel& channel, const Call& call, HostTask on_host) = 0;
  /// The data of a message whose two calls have matched.
  virtual Task run_message(Queue& queue, bool peer_has_detour) = 0;
};

/// As `Channel::start`, for an operation on `values`. `make_task` is a `HostTask`, and must capture
/// by value.
Work start_on_values(const Group& group, const Call& call, Mode mode, Values values, Result result,
                     const auto& make_task) {
  return Channel::start(group, call, mode, [&](Channel& channel, const Call& kept) {
    if (values.detour != nullptr) return values.detour->run_collective(channel, kept, make_task);
    return make_task(channel, kept, values, result);
  });
}

/// The data of a message in host memory.
Task move_message(Queue& queue, bool is_sending, std::span<std::byte> bytes);

}  // namespace distinit::detail
