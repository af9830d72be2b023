#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string>

#include "device/communicator.hpp"
#include "device/plan.hpp"

namespace distinit::detail::device {

/// Sizes that do not affect the bits. This is an attachment of the job, so that tests and
/// benchmarks can change it, equally on all ranks.
struct Tuning {
  std::size_t piece_bytes = std::size_t{128} << 20U;
  /// With overlap, gradients are sent in buckets of about this size.
  std::size_t bucket_bytes = std::size_t{32} << 20U;
  /// If not empty, plans assume that the world's ranks are on these hosts.
  std::vector<int> host_of{};
};

/// Executes plans on the GPU for one `NcclGroup`, one plan at a time.
///
/// It uses an NCCL communicator and owns two streams, one for transfers and one for additions, so
/// that the two overlap. It also keeps the scratch memory of the largest plan so far. Use it only
/// from a `guarded` task.
class PlanRunner {
 public:
  /// Makes `stream` wait until the segment of that number is ready.
  using Gate = std::function<Task(std::size_t segment, Stream stream)>;

  /// `communicator` is null for a single rank.
  PlanRunner(const OwnGpu& gpu, const Communicator* communicator);

  [[nodiscard]] const Communicator* communicator() const { return communicator_; }

  /// Calls a planner, and allocates the scratch memory that its plan needs. Throws if that fails.
  [[nodiscard]] Plan prepare(const std::function<Plan(Scratch&)>& make_plan);

  /// The task ends when the GPU has finished the whole plan.
  Task run(Plan plan, Gate gate);
  /// The same for input that is ready after one event.
  Task run(Plan plan, const Event& ready);

 private:
  /// The host queues at most this many rounds ahead. A launch blocks when the driver's queue is
  /// full, and that wait would have no deadline.
  static constexpr std::size_t rounds_in_flight = 4;

  const OwnGpu* gpu_;
  const Communicator* communicator_;
  Stream moving_;
  Stream merging_;
  Event moved_;
  /// The end of each round's merges, in a ring.
  std::array<Event, rounds_in_flight> merged_;
  Memory scratch_;
};

/// Whether a group's device data travels by NCCL or through the host. All its ranks agree on that.
struct Route {
  bool is_known = false;
  /// Null if the data goes through the host.
  std::shared_ptr<PlanRunner> runner;
};

/// Collective unless `route` is known. The group's first rank warns if GPUs go unused.
Task find_route(NcclGroup group, Route& route);

/// The same for the group behind `channel`, from within one of its tasks.
Task find_route(Job& job, Channel& channel);
[[nodiscard]] const Route& route_of(Channel& channel);

/// Makes the blocking collective `call`, and finds the group's route. Returns true if that is NCCL.
[[nodiscard]] bool connect_gpus(const Group& group, const Call& call, const OwnGpu* gpu);

[[nodiscard]] SumTopology topology_of(Job& job, const Channel& channel, int leaves);

/// Warns that the GPUs' data goes through the host. Only the first call in a job has an effect.
void warn_of_host_route(Job& job, std::string_view reason);

/// Returns `call`, changed to fail on all ranks if `failure` has a message. It refers to `failure`.
[[nodiscard]] Call failing_with(Call call, const Failure& failure);

}  // namespace distinit::detail::device
