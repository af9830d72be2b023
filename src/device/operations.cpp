// Collectives and point-to-point messages on device memory.

#include <distinit/detail/device.hpp>
#include <map>
#include <numeric>

#include "collective/allgather.hpp"
#include "collective/alltoall.hpp"
#include "collective/device_dispatch.hpp"
#include "collective/host_result.hpp"
#include "device/destination.hpp"
#include "device/plan_runner.hpp"
#include "reduce/scatter.hpp"

namespace distinit::detail {
namespace device {
namespace {

using Kind = DeviceKind;

/// An attachment of the job, which lets its GPU run one message at a time. The lock is held while
/// `holder` has not expired.
struct MessageLock {
  std::weak_ptr<bool> holder;
};

/// One collective or message on device memory. The constructor checks the buffers, and records an
/// event on the caller's stream, after which the data is ready. The data then travels by NCCL if
/// all ranks can use it. Otherwise it is copied to the host, and the host's operation runs on it.
class DeviceOperation final : public DeviceDispatch {
 public:
  DeviceOperation(const Group& group, const DeviceCall& call)
      : job_(&group.job()),
        channel_(&channel_of(group)),
        call_(call),
        counts_(call.counts.begin(), call.counts.end()) {
    // A child process must not touch CUDA.
    channel_->progress().check_caller("an operation on device memory");
    failure_ = failure_of([&] {
      gpu_ = &OwnGpu::of(Context(*job_));
      const DeviceGuard current(gpu_->dist());
      gpu_->require_accessible(call.values.data, bytes(), "the buffer");
      gpu_->require_accessible(call.result.bytes.data(), call.result.bytes.size(), "the result");
      ready_.emplace(*gpu_).record(call.stream);
    });
    if (is_message() && !failure_.message.empty()) fail(failure_.kind, "{}", failure_.message);
  }

  Task run_collective(Channel& /*channel*/, const Call& call, HostTask on_host) override {
    return guarded(*job_, gpu_, collective(shared_from_this(), call, std::move(on_host)));
  }

  Task run_message(Queue& queue, bool peer_uses_device) override {
    return guarded(*job_, gpu_, message(queue, peer_uses_device));
  }

 private:
  [[nodiscard]] bool is_message() const {
    return call_.kind == Kind::send || call_.kind == Kind::receive;
  }
  [[nodiscard]] Address values() const { return address_of(call_.values.data); }
  [[nodiscard]] std::size_t bytes() const { return call_.values.bytes().size(); }

  /// Another rank may have passed host memory, and then makes only the usual call. So this rank
  /// first makes an optional call that says "on GPUs". If that is dropped because some rank made a
  /// different call, this rank falls back on the usual one.
  Task collective(std::shared_ptr<DeviceDispatch> /*self*/, const Call& usual, HostTask on_host) {
    const Call call = failing_with(usual, failure_);
    const Route& route = route_of(*channel_);
    bool is_mixed = false;
    if (call.failure.empty() && (!route.is_known || route.runner)) {
      Call offer = call;
      const std::string arguments =
          fmt::format("{}{}on GPUs", call.arguments, call.arguments.empty() ? "" : ", ");
      offer.arguments = arguments;
      offer.is_optional = true;
      co_await channel_->open(offer);
      is_mixed = channel_->has_dropped_call();
      if (!is_mixed) co_await find_route(*job_, *channel_);
    }

    if (!call.failure.empty()) {
      co_await channel_->open(call);
    } else if (route.runner && !is_mixed) {
      co_await by_nccl(call, *route.runner);
    } else {
      co_await by_host(call, on_host);
      if (is_mixed && channel_->rank() == 0 && !gpu_->dist().gpus().empty())
        warn_of_host_route(*job_, "some ranks passed host memory to " + call.describe());
    }
  }

  Task by_nccl(const Call& call, PlanRunner& runner) {
    // An allgather or alltoall first learns over MPI how many bytes each rank sends to this one.
    std::span<const std::size_t> incoming;
    HostResult gathered;
    std::vector<std::size_t> outgoing;
    if (call_.kind == Kind::allgather) {
      Buffer own;
      const std::span size(own.room_for<std::size_t>(1), 1);
      size[0] = bytes();
      co_await allgather_task(*channel_, call, values_of(size), gathered.result());
      incoming = {reinterpret_cast<const std::size_t*>(gathered.bytes.data()),
                  std::size_t(channel_->size())};
    } else if (call_.kind == Kind::alltoall) {
      outgoing = part_sizes(call_.values, counts_, channel_->size());
      co_await exchange_sizes(*channel_, outgoing, incoming);
    }

    Plan plan;
    const Failure failure = failure_of([&] { plan = plan_for(call, runner, outgoing, incoming); });
    const Call checked = failing_with(call, failure);
    co_await channel_->open(checked);
    Task running = runner.run(std::move(plan), *ready_, channel_->running_operation());
    co_await std::move(running);
  }

  Plan plan_for(const Call& call, PlanRunner& runner, std::span<const std::size_t> outgoing,
                std::span<const std::size_t> incoming) const {
    const int rank = channel_->rank();
    const int ranks = channel_->size();
    const DType dtype = call_.values.dtype;
    const auto result = [&](std::size_t size) {
      return place_result(*gpu_, call_.result, size, dtype, call.kind);
    };
    const std::size_t all_incoming = std::reduce(incoming.begin(), incoming.end());
    if (call_.kind == Kind::allgather)
      return plan_allgather(rank, values(), incoming, result(all_incoming));
    if (call_.kind == Kind::alltoall)
      return plan_alltoall(rank, values(), outgoing, result(all_incoming), incoming);
    if (call_.kind == Kind::broadcast) {
      if (ranks == 1 || bytes() == 0) return {};
      return {Round{{{Move::Kind::broadcast, values(), values(), bytes(), call_.peer}}, {}}};
    }

    const SumTopology topology = topology_of(*job_, *channel_, /*leaves=*/ranks);
    Segment segment{.dtype = dtype,
                    .op = call_.op,
                    .elements = call_.values.count,
                    .partials = {{values(), {rank, rank + 1}}},
                    .total = values()};
    if (call_.kind == Kind::allreduce)
      return runner.prepare(
          [&](Scratch& scratch) { return plan_allreduce(topology, {&segment, 1}, scratch); });

    std::vector<std::size_t> bounds(ranks + 1, segment.elements);
    for (int owner = 0; owner < ranks; ++owner)
      bounds[owner] = shard_of(segment.elements, call_.values.row, ranks, owner).first;
    segment.total = result((bounds[rank + 1] - bounds[rank]) * size_of(dtype));
    return runner.prepare(
        [&](Scratch& scratch) { return plan_reduce_scatter(topology, segment, bounds, scratch); });
  }

  Task by_host(const Call& call, const HostTask& on_host) {
    const bool is_root = call_.kind == Kind::broadcast && call_.peer == channel_->rank();
    Buffer staging;
    Values copy;
    co_await fetch(staging, copy, /*is_read=*/call_.kind != Kind::broadcast || is_root);
    HostResult result;
    co_await on_host(*channel_, call, copy, result.result());
    if (call_.kind == Kind::allreduce || call_.kind == Kind::broadcast) {
      if (!is_root) put_back(copy);
      co_return;
    }
    Address place = 0;
    const Failure failure = failure_of([&] {
      place = place_result(*gpu_, call_.result, result.bytes.size(), copy.dtype, call.kind);
    });
    // The other ranks have already finished, so this error can only end the whole job.
    if (!failure.message.empty()) job_->progress->abandon(failure.kind, failure.message);
    gpu_->copy_now(place, address_of(result.bytes.data()), result.bytes.size());
  }

  Task message(Queue& queue, bool peer_uses_device) {
    const bool is_sending = call_.kind == Kind::send;
    // Each direction has a queue of its own, and so needs a communicator of its own.
    Route& route = channel_->attachments().get<std::map<std::uint64_t, Route>>()[queue.id];
    const bool may_use_nccl = peer_uses_device && queue.peer != channel_->rank();
    if (may_use_nccl) {
      Task finding = find_route(nccl_group_of(*job_, queue, is_sending), route);
      co_await std::move(finding);
    }
    if (may_use_nccl && route.runner) {
      Task moving = message_by_nccl(nccl_group_of(*job_, queue, is_sending), *route.runner);
      co_await std::move(moving);
      co_return;
    }
    Buffer staging;
    Values copy;
    co_await fetch(staging, copy, is_sending);
    co_await move_message(queue, is_sending, copy.bytes());
    if (!is_sending) put_back(copy);
  }

  /// A kernel that waits for its peer can hold up the GPU's later ones, so ranks that send in a
  /// circle could deadlock. Each GPU therefore runs one message at a time. A message locks its two
  /// GPUs in the order of their ranks, so that the locks cannot deadlock either.
  Task message_by_nccl(NcclGroup ends, PlanRunner& runner) {
    if (bytes() == 0) co_return;
    co_await until([this] { return ready_->is_done(); });

    auto& holder = job_->attachments.get<MessageLock>().holder;
    const auto is_free = [&holder] { return holder.expired(); };
    const auto lock = std::make_shared<bool>();
    const bool is_first = ends.host_map.job_rank(ends.rank) < ends.host_map.job_rank(1 - ends.rank);
    if (is_first) {
      co_await until(is_free);
      holder = lock;
    }
    std::string nothing;
    Task subtask = ends.allgather("", {}, nothing);
    co_await std::move(subtask);
    if (!is_first) {
      co_await until(is_free);
      holder = lock;
    }

    // One round. In the pair's communicator, the sender is rank 0 and the receiver is rank 1.
    Plan plan(1);
    plan[0].moves.push_back(
        call_.kind == Kind::send
            ? Move{Move::Kind::send, values(), /*to=*/0, bytes(), /*peer=*/1}
            : Move{Move::Kind::receive, /*from=*/0, values(), bytes(), /*peer=*/0});
    subtask = runner.run(std::move(plan), *ready_, /*operation=*/nullptr);
    co_await std::move(subtask);
  }

  /// Sets `copy` to a host buffer for the values, and fills it if `is_read`. A rank without a GPU
  /// uses the caller's buffer itself.
  Task fetch(Buffer& staging, Values& copy, bool is_read) {
    co_await until([this] { return ready_->is_done(); });
    copy = call_.values;
    if (gpu_->dist().gpus().empty()) co_return;
    copy.data = staging.room_for<std::byte>(bytes());
    if (is_read) gpu_->copy_now(address_of(copy.data), values(), bytes());
  }

  void put_back(const Values& copy) const {
    if (copy.data != call_.values.data) gpu_->copy_now(values(), address_of(copy.data), bytes());
  }

  Job* job_;
  Channel* channel_;
  DeviceCall call_;
  std::vector<std::size_t> counts_;
  Failure failure_;
  /// Null if CUDA has not started.
  const OwnGpu* gpu_ = nullptr;
  /// Marks the end of the earlier work on the caller's stream.
  std::optional<Event> ready_;
};

}  // namespace
}  // namespace device

Work on_device(const Group& group, const DeviceCall& call, Label label, Mode mode) {
  const auto operation = std::make_shared<device::DeviceOperation>(group, call);
  DeviceCall dispatched = call;
  dispatched.values.dispatch = operation.get();
  return start_operation(group, dispatched, {.before = call.result.bytes}, label, mode);
}

Work start_operation(const Group& group, const DeviceCall& call, Result result, Label label,
                     Mode mode) {
  using Kind = DeviceKind;
  const Values& values = call.values;
  switch (call.kind) {
    case Kind::broadcast:
      return broadcast(group, values, call.peer, label, mode);
    case Kind::allreduce:
      return allreduce(group, values, call.op, label, mode);
    case Kind::allgather:
      return allgather(group, values, result, label, mode);
    case Kind::reduce_scatter_sum:
      return reduce_scatter_sum(group, values, result, label, mode);
    case Kind::alltoall:
      return alltoall(group, values, call.counts, result, label, mode);
    case Kind::send:
      return send(group, values, call.peer, label, mode);
    default:
      return receive(group, values, call.peer, label, mode);
  }
}

}  // namespace distinit::detail
