#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <set>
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

/// Executes plans on the GPU for one `NcclGroup`, one plan after another.
///
/// It uses an NCCL communicator and owns two streams, one for transfers and one for additions, so
/// that the two overlap. It also keeps the scratch memory of the largest plan so far. Use it only
/// from a `guarded` task.
class PlanRunner {
 public:
  /// Makes `stream` wait until the segment of that number is ready.
  using Gate = std::function<Task(std::size_t segment, Stream stream)>;

  /// `communicator` is null for a single rank. `nccl_bytes` is the device memory that its start
  /// took.
  PlanRunner(const OwnGpu& gpu, const Communicator* communicator, std::size_t nccl_bytes);

  [[nodiscard]] const Communicator* communicator() const { return communicator_; }
  /// The device memory that NCCL has taken for the communicator. It is measured as the fall in free
  /// memory, so the program's own allocations at that moment count too.
  [[nodiscard]] std::size_t nccl_bytes() const { return nccl_bytes_; }
  /// The stream on which every plan ends.
  [[nodiscard]] Stream last_stream() const { return merging_; }
  /// A plan stays valid for as long as this does not change.
  [[nodiscard]] Address scratch_address() const { return scratch_.address(); }

  /// Calls a planner, and allocates the scratch memory that its plan needs. Throws if that fails.
  [[nodiscard]] Plan prepare(const std::function<Plan(Scratch&)>& make_plan);

  /// The task ends when the GPU has finished the whole plan. If a stream will wait for `operation`,
  /// the task ends as soon as the plan is queued. `operation` is null if the host must wait.
  Task run(Plan plan, Gate gate, Operation* operation);
  /// The same for input that is ready after one event.
  Task run(Plan plan, const Event& ready, Operation* operation);

 private:
  /// The host queues at most this many rounds ahead. A launch blocks when the driver's queue is
  /// full, and that wait would have no deadline.
  static constexpr std::size_t rounds_in_flight = 16;

  /// The end of the merges of the round that was queued `age` rounds ago, where 1 is the latest.
  [[nodiscard]] Event& merged(std::size_t age);
  [[nodiscard]] bool is_over(const Event& round) const;
  Task queue_moves(const std::vector<Move>& moves);

  const OwnGpu* gpu_;
  const Communicator* communicator_;
  Stream moving_;
  Stream merging_;
  Event moved_;
  /// The ends of the latest rounds' merges, in a ring that continues from plan to plan.
  std::deque<Event> merged_;
  std::size_t queued_rounds_ = 0;
  Memory scratch_;

  /// NCCL allocates buffers when a kind of transfer first reaches a peer. These have done so.
  std::set<std::pair<Move::Kind, int>> connections_;
  std::size_t nccl_bytes_;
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

/// Collective, for a group whose route is NCCL. Runs a plan that needs no scratch memory between
/// the earlier and the later work of `stream`. The host waits only for the check of `call`.
void run_on_stream(const Group& group, const Call& call, Plan plan, Stream stream);

[[nodiscard]] SumTopology topology_of(Job& job, const Channel& channel, int leaves);

/// Warns that the GPUs' data goes through the host. Only the first call in a job has an effect.
void warn_of_host_route(Job& job, std::string_view reason);

/// Returns `call`, changed to fail on all ranks if `failure` has a message. It refers to `failure`.
[[nodiscard]] Call failing_with(Call call, const Failure& failure);

}  // namespace distinit::detail::device
