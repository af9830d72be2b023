#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string>

#include "device/communicator.hpp"
#include "device/plan.hpp"

namespace distinit::detail::device {

/// An attachment of the job, which tests and benchmarks may change on all ranks.
struct Tuning {
  std::size_t piece_bytes = std::size_t{128} << 20U;
  /// Of the gradients that start to travel together.
  std::size_t bucket_bytes = std::size_t{32} << 20U;
  /// If not empty, plans take the world's ranks to be on these hosts.
  std::vector<int> host_of{};
};

/// What carries a party's operations between its GPUs, one at a time: a communicator, two streams
/// and the scratch. It is used only from a `guarded` task.
class Link {
 public:
  /// Makes `stream` wait until the segment of that number is ready.
  using Gate = std::function<Task(std::size_t segment, Stream stream)>;

  /// A party of one needs no communicator.
  Link(const OwnGpu& gpu, const Communicator* communicator);

  [[nodiscard]] const Communicator* communicator() const { return communicator_; }

  /// Takes the scratch that the plan needs. Throws if there is no room.
  [[nodiscard]] Plan prepare(const std::function<Plan(Scratch&)>& make_plan);

  /// Ends when the GPU has done all of it.
  Task run(Plan plan, Gate gate);
  /// The same for input that is ready after one event.
  Task run(Plan plan, const Event& ready);

 private:
  /// A launch blocks when the driver's queue is full, and would then have no deadline.
  static constexpr std::size_t ticks_in_flight = 4;

  const OwnGpu* gpu_;
  const Communicator* communicator_;
  Stream moving_;
  Stream merging_;
  Event moved_;
  /// By tick, in a ring.
  std::array<Event, ticks_in_flight> merged_;
  Memory scratch_;
};

/// How a party's device memory travels. It is the same on all its ranks.
struct Route {
  bool is_known = false;
  /// Null if it goes through the host.
  std::shared_ptr<Link> link;
};

/// Collective unless `route` is known. The party's first rank warns if GPUs go unused.
Task find_route(Party party, Route& route);

/// The same for a group, within one of its tasks.
Task find_route(Job& job, Channel& channel);
[[nodiscard]] const Route& route_of(Channel& channel);

/// How the group reduces over `leaves`.
[[nodiscard]] Team team_of(Job& job, const Channel& channel, int leaves);

/// Once in a job.
void warn_of_host_route(Job& job, std::string_view reason);

/// `call`, which fails on all ranks if `failure` has a message. It refers to both.
[[nodiscard]] Call failing_with(Call call, const Failure& failure);

}  // namespace distinit::detail::device
