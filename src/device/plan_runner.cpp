#include "device/plan_runner.hpp"

#include <algorithm>
#include <mutex>

#include "device/unawaited.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace distinit::detail::device {
namespace {

/// NCCL takes buffers for each channel to each peer, and runs one block of threads for each
/// channel. So this bounds both its memory and the multiprocessors that it takes from the backward
/// pass.
constexpr int most_nccl_channels = 16;
constexpr std::string_view transfer_action = "an NCCL transfer";

/// How much less free memory the GPU has than `free_before`.
std::size_t bytes_taken_since(const OwnGpu& gpu, std::size_t free_before) {
  return free_before - std::min(free_before, gpu.driver().free_bytes());
}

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
  const OwnGpu& gpu = OwnGpu::of(Context(*group.job));
  const std::size_t free_before = gpu.driver().free_bytes();
  Communicator* communicator = nullptr;
  if (members.size() > 1) {
    const std::string own_key = std::to_string(runner ? runner->communicator()->key : 0);
    std::string all;
    Task subtask = group.allgather(own_key + ' ', {}, all);
    co_await std::move(subtask);
    if (std::ranges::count(split(all, ' '), own_key) != std::ssize(members)) runner = nullptr;
    if (!runner) {
      subtask = start_communicator(group, members, most_nccl_channels, communicator);
      co_await std::move(subtask);
    }
  }
  if (runner) co_return;
  runner = runners.all.emplace_back(
      std::make_shared<PlanRunner>(gpu, communicator, bytes_taken_since(gpu, free_before)));
}

Task open_and_find_route(Job& job, Channel& channel, const Call& call) {
  co_await channel.open(call);
  co_await find_route(job, channel);
}

Task wait_for_event(const Event& event, Stream stream) {
  event.precede(stream);
  co_return;
}

Task open_and_run(Channel& channel, const Call& call, Plan plan, std::shared_ptr<Event> ready) {
  co_await channel.open(call);
  Task running =
      route_of(channel).runner->run(std::move(plan), *ready, channel.running_operation());
  co_await std::move(running);
}

}  // namespace

PlanRunner::PlanRunner(const OwnGpu& gpu, const Communicator* communicator, std::size_t nccl_bytes)
    : gpu_(&gpu),
      communicator_(communicator),
      moving_(make_watched_stream(gpu)),
      merging_(make_watched_stream(gpu)),
      moved_(gpu),
      nccl_bytes_(nccl_bytes) {
  while (merged_.size() < rounds_in_flight) merged_.emplace_back(gpu);
}

Plan PlanRunner::prepare(const std::function<Plan(Scratch&)>& make_plan) {
  Scratch scratch;
  Plan plan = make_plan(scratch);
  if (scratch.bytes() == 0) return plan;
  if (scratch.bytes() > scratch_.bytes()) {
    gpu_->release_after(merged(1));
    scratch_ = {};
    scratch_ = Memory(*gpu_, scratch.bytes());
  }
  scratch.place_at(scratch_.address());
  return make_plan(scratch);
}

Task PlanRunner::run(Plan plan, Gate gate, Operation* operation) {
  const std::size_t nccl_bytes_before = connections_.empty() ? 0 : nccl_bytes_;
  std::size_t ready_segments = 0;
  for (std::size_t round = 0; round < plan.size(); ++round) {
    while (ready_segments < plan[round].segments) {
      Task waiting = gate(ready_segments++, moving_);
      co_await std::move(waiting);
    }
    co_await until([this] { return is_over(merged(rounds_in_flight)); });
    // These moves send the results of the merges two rounds ago, and overwrite their inputs. The
    // first round may use any memory of the previous plan.
    merged(round == 0 ? 1 : 2).precede(moving_);
    co_await queue_moves(plan[round].moves);
    moved_.record(moving_);

    moved_.precede(merging_);
    launch(gpu_->driver(), plan[round].merges, merging_);
    ++queued_rounds_;
    merged(1).record(merging_);
  }
  if (!connections_.empty() && nccl_bytes_ != nccl_bytes_before) {
    log(LogLevel::info,
        fmt::format("NCCL's communicator of {} takes about {} MiB of this rank's GPU, outside any "
                    "framework's allocator",
                    counted(communicator_->members.size(), "rank"), nccl_bytes_ >> 20U));
  }

  if (plan.empty()) co_return;
  const auto may_end = [operation] {
    return operation != nullptr && operation->may_end_when_queued;
  };
  bool has_finished = false;
  co_await until([&] { return may_end() || (has_finished = is_over(merged(1))); });
  if (has_finished) co_return;
  Job& job = gpu_->dist().job();
  operation->left_on_gpu = job.attachments.get<UnawaitedOperations>(job).add(
      communicator_, merging_, operation->call.get().describe());
}

Task PlanRunner::run(Plan plan, const Event& ready, Operation* operation) {
  // Even with nothing to do, the buffer must be ready for any stream afterwards.
  if (plan.empty()) plan.emplace_back();
  const auto gate = [&ready](std::size_t /*segment*/, Stream stream) {
    return wait_for_event(ready, stream);
  };
  return run(std::move(plan), gate, operation);
}

Event& PlanRunner::merged(std::size_t age) {
  return merged_[(queued_rounds_ + rounds_in_flight - age) % rounds_in_flight];
}

bool PlanRunner::is_over(const Event& round) const {
  return (communicator_ == nullptr || communicator_->is_ready(transfer_action)) && round.is_done();
}

Task PlanRunner::queue_moves(const std::vector<Move>& moves) {
  const std::size_t known_connections = connections_.size();
  bool needs_nccl = false;
  for (const Move& move : moves) {
    if (move.kind == Move::Kind::copy) {
      gpu_->driver().copy(move.to, move.from, move.bytes, moving_);
    } else {
      needs_nccl = true;
      connections_.emplace(move.kind, move.peer);
    }
  }
  if (!needs_nccl) co_return;
  const bool may_allocate = connections_.size() > known_connections;
  const std::size_t free_before = may_allocate ? gpu_->driver().free_bytes() : 0;
  communicator_->issue([&] { nccl().move(communicator_->handle, moves, moving_); });
  co_await communicator_->queued(transfer_action);
  if (may_allocate) nccl_bytes_ += bytes_taken_since(*gpu_, free_before);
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

void run_on_stream(const Group& group, const Call& call, Plan plan, Stream stream) {
  const OwnGpu& gpu = OwnGpu::of(Context(group.job()));
  const DeviceGuard current(gpu.dist());
  const auto ready = std::make_shared<Event>(gpu);
  ready->record(stream);
  Channel::start(group, call, Mode::async, [&](Channel& channel, const Call& kept) {
    return guarded(group.job(), &gpu, open_and_run(channel, kept, std::move(plan), ready));
  }).wait(static_cast<CUstream_st*>(stream));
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
