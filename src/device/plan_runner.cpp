#include "device/plan_runner.hpp"

#include <algorithm>
#include <mutex>

#include "support/log.hpp"
#include "support/text.hpp"

namespace distinit::detail::device {
namespace {

/// An attachment of the job, which owns all runners. Destroying a communicator is collective, but
/// dropping a group must not be. So an unused runner stays here for the next group of its ranks.
struct Runners {
  std::vector<std::shared_ptr<PlanRunner>> all;

  [[nodiscard]] std::shared_ptr<PlanRunner> find_idle(const NcclGroup& group) const {
    std::vector<int> members(group.host_map.size());
    for (int rank = 0; rank < group.host_map.size(); ++rank)
      members[rank] = group.host_map.job_rank(rank);
    for (const std::shared_ptr<PlanRunner>& runner : all) {
      const Communicator* const used = runner->communicator();
      if (runner.use_count() == 1 &&
          (used != nullptr ? used->members == members : members.size() == 1))
        return runner;
    }
    return nullptr;
  }
};

/// Collective. Reuses an idle runner if all ranks have the same one, and otherwise makes a new one.
Task find_runner(const NcclGroup& group, std::vector<int> members,
                 std::shared_ptr<PlanRunner>& runner) {
  auto& runners = group.job->attachments.get<Runners>();
  runner = runners.find_idle(group);
  Communicator* communicator = nullptr;
  if (members.size() > 1) {
    const std::string own_key = std::to_string(runner ? runner->communicator()->key : 0);
    std::string all;
    Task subtask = group.allgather(own_key + ' ', {}, all);
    co_await std::move(subtask);
    if (std::ranges::count(split(all, ' '), own_key) != std::ssize(members)) runner = nullptr;
    if (!runner) {
      subtask = start_communicator(group, members, communicator);
      co_await std::move(subtask);
    }
  }
  if (runner) co_return;
  runner = runners.all.emplace_back(
      std::make_shared<PlanRunner>(OwnGpu::of(Context(*group.job)), communicator));
}

Task open_and_find_route(Job& job, Channel& channel, const Call& call) {
  co_await channel.open(call);
  co_await find_route(job, channel);
}

Task wait_for_event(const Event& event, Stream stream) {
  event.precede(stream);
  co_return;
}

}  // namespace

PlanRunner::PlanRunner(const OwnGpu& gpu, const Communicator* communicator)
    : gpu_(&gpu),
      communicator_(communicator),
      moving_(make_watched_stream(gpu)),
      merging_(make_watched_stream(gpu)),
      moved_(gpu),
      merged_{Event(gpu), Event(gpu), Event(gpu), Event(gpu)} {}

Plan PlanRunner::prepare(const std::function<Plan(Scratch&)>& make_plan) {
  Scratch scratch;
  Plan plan = make_plan(scratch);
  if (scratch.bytes() == 0) return plan;
  if (scratch.bytes() > scratch_.bytes()) {
    scratch_ = {};
    scratch_ = Memory(*gpu_, scratch.bytes());
  }
  scratch.place_at(scratch_.address());
  return make_plan(scratch);
}

Task PlanRunner::run(Plan plan, Gate gate) {
  constexpr std::string_view action = "an NCCL transfer";
  const auto merged = [this](std::size_t round) -> Event& {
    return merged_[round % rounds_in_flight];
  };
  const auto is_over = [&](std::size_t round) {
    return (communicator_ == nullptr || communicator_->is_ready(action)) && merged(round).is_done();
  };

  std::size_t ready_segments = 0;
  for (std::size_t round = 0; round < plan.size(); ++round) {
    const auto& [moves, merges, segments] = plan[round];
    while (ready_segments < segments) {
      Task waiting = gate(ready_segments++, moving_);
      co_await std::move(waiting);
    }
    if (round >= rounds_in_flight)
      co_await until([&] { return is_over(round - rounds_in_flight); });
    // These moves send the results of the merges two rounds ago, and overwrite their inputs.
    if (round >= 2) merged(round - 2).precede(moving_);

    bool needs_nccl = false;
    for (const Move& move : moves) {
      needs_nccl |= move.kind != Move::Kind::copy;
      if (move.kind == Move::Kind::copy)
        gpu_->driver().copy(move.to, move.from, move.bytes, moving_);
    }
    if (needs_nccl) {
      communicator_->issue([&] { nccl().move(communicator_->handle, plan[round].moves, moving_); });
      co_await communicator_->queued(action);
    }
    moved_.record(moving_);

    moved_.precede(merging_);
    launch(gpu_->driver(), merges, merging_);
    merged(round).record(merging_);
  }
  if (!plan.empty()) co_await until([&] { return is_over(plan.size() - 1); });
}

Task PlanRunner::run(Plan plan, const Event& ready) {
  // Even with nothing to do, the buffer must be ready for any stream afterwards.
  if (plan.empty()) plan.emplace_back();
  return run(std::move(plan), [&ready](std::size_t /*segment*/, Stream stream) {
    return wait_for_event(ready, stream);
  });
}

Task find_route(NcclGroup group, Route& route) {
  if (route.is_known) co_return;
  GpuInventory inventory;
  co_await collect_inventory(group, inventory);
  if (inventory.host_fallback_reason.empty()) {
    Task finding = find_runner(group, inventory.members, route.runner);
    co_await std::move(finding);
  } else if (group.rank == 0 && !inventory.members.empty()) {
    warn_of_host_route(*group.job, inventory.host_fallback_reason);
  }
  route.is_known = true;
}

Task find_route(Job& job, Channel& channel) {
  auto& route = channel.attachments().get<Route>();
  if (route.is_known) co_return;
  Task finding = find_route(nccl_group_of(job, channel), route);
  co_await std::move(finding);
}

const Route& route_of(Channel& channel) { return channel.attachments().get<Route>(); }

bool connect_gpus(const Group& group, const Call& call, const OwnGpu* gpu) {
  run_blocking(group, call, gpu, [&](Channel& channel, const Call& kept) {
    return open_and_find_route(group.job(), channel, kept);
  });
  return route_of(channel_of(group)).runner != nullptr;
}

SumTopology topology_of(Job& job, const Channel& channel, int leaves) {
  const auto& tuning = job.attachments.get<Tuning>();
  const bool has_simulated_hosts = !tuning.host_of.empty() && channel.members().is_world();
  return {leaves, channel.rank(), has_simulated_hosts ? tuning.host_of : channel.host_map().host_of,
          tuning.piece_bytes};
}

void warn_of_host_route(Job& job, std::string_view reason) {
  struct Warning {
    std::once_flag once;
  };
  std::call_once(
      job.attachments.get<Warning>().once, log_verbatim, LogLevel::warn,
      fmt::format("sums and transfers of the GPUs' data go through the host, which is slower: {}",
                  reason));
}

Call failing_with(Call call, const Failure& failure) {
  if (call.failure.empty()) {
    call.failure = failure.message;
    call.failure_kind = failure.kind;
  }
  return call;
}

}  // namespace distinit::detail::device
