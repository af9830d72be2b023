#include "device/link.hpp"

#include <algorithm>
#include <mutex>

#include "support/log.hpp"
#include "support/text.hpp"

namespace distinit::detail::device {
namespace {

/// Ending a communicator needs all its ranks, and dropping a group must not. So a link waits here
/// for the next party of the same ranks.
struct Links {
  std::vector<std::shared_ptr<Link>> all;

  [[nodiscard]] std::shared_ptr<Link> find_idle(const Party& party) const {
    std::vector<int> members(party.host_map.size());
    for (int rank = 0; rank < party.host_map.size(); ++rank)
      members[rank] = party.host_map.job_rank(rank);
    for (const std::shared_ptr<Link>& link : all) {
      const Communicator* const used = link->communicator();
      if (link.use_count() == 1 &&
          (used != nullptr ? used->members == members : members.size() == 1))
        return link;
    }
    return nullptr;
  }
};

Task find_link(const Party& party, std::vector<int> members, std::shared_ptr<Link>& link) {
  auto& links = party.job->attachments.get<Links>();
  link = links.find_idle(party);
  Communicator* communicator = nullptr;
  if (members.size() > 1) {
    const std::string own = std::to_string(link ? link->communicator()->key : 0);
    std::string all;
    Task step = party.meet(own + ' ', {}, all);
    co_await std::move(step);
    if (std::ranges::count(split(all, ' '), own) != std::ssize(members)) link = nullptr;
    if (!link) {
      step = start_communicator(party, members, communicator);
      co_await std::move(step);
    }
  }
  if (link) co_return;
  link =
      links.all.emplace_back(std::make_shared<Link>(OwnGpu::of(Context(*party.job)), communicator));
}

Task wait_for_event(const Event& event, Stream stream) {
  event.precede(stream);
  co_return;
}

}  // namespace

Link::Link(const OwnGpu& gpu, const Communicator* communicator)
    : gpu_(&gpu),
      communicator_(communicator),
      moving_(make_watched_stream(gpu)),
      merging_(make_watched_stream(gpu)),
      moved_(gpu),
      merged_{Event(gpu), Event(gpu), Event(gpu), Event(gpu)} {}

Plan Link::prepare(const std::function<Plan(Scratch&)>& make_plan) {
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

Task Link::run(Plan plan, Gate gate) {
  constexpr std::string_view action = "an NCCL transfer";
  const auto merged = [this](std::size_t tick) -> Event& {
    return merged_[tick % ticks_in_flight];
  };
  const auto is_over = [&](std::size_t tick) {
    return (communicator_ == nullptr || communicator_->is_ready(action)) && merged(tick).is_done();
  };

  std::size_t ready_segments = 0;
  for (std::size_t tick = 0; tick < plan.size(); ++tick) {
    const auto& [moves, merges, segments] = plan[tick];
    while (ready_segments < segments) {
      Task waiting = gate(ready_segments++, moving_);
      co_await std::move(waiting);
    }
    if (tick >= ticks_in_flight) co_await until([&] { return is_over(tick - ticks_in_flight); });
    if (tick >= 2) merged(tick - 2).precede(moving_);

    bool needs_nccl = false;
    for (const Move& move : moves) {
      needs_nccl |= move.kind != Move::Kind::copy;
      if (move.kind == Move::Kind::copy)
        gpu_->driver().copy(move.to, move.from, move.bytes, moving_);
    }
    if (needs_nccl) {
      communicator_->issue([&] { nccl().move(communicator_->handle, plan[tick].moves, moving_); });
      co_await communicator_->queued(action);
    }
    moved_.record(moving_);

    moved_.precede(merging_);
    launch(gpu_->driver(), merges, merging_);
    merged(tick).record(merging_);
  }
  if (!plan.empty()) co_await until([&] { return is_over(plan.size() - 1); });
}

Task Link::run(Plan plan, const Event& ready) {
  // Even with nothing to do, the buffer must be ready for any stream afterwards.
  if (plan.empty()) plan.emplace_back();
  return run(std::move(plan), [&ready](std::size_t /*segment*/, Stream stream) {
    return wait_for_event(ready, stream);
  });
}

Task find_route(Party party, Route& route) {
  if (route.is_known) co_return;
  GpuInventory inventory;
  co_await survey(party, inventory);
  if (inventory.host_fallback_reason.empty()) {
    Task finding = find_link(party, inventory.members, route.link);
    co_await std::move(finding);
  } else if (party.rank == 0 && !inventory.members.empty()) {
    warn_of_host_route(*party.job, inventory.host_fallback_reason);
  }
  route.is_known = true;
}

Task find_route(Job& job, Channel& channel) {
  auto& route = channel.attachments().get<Route>();
  if (route.is_known) co_return;
  Task finding = find_route(party_of(job, channel), route);
  co_await std::move(finding);
}

const Route& route_of(Channel& channel) { return channel.attachments().get<Route>(); }

Team team_of(Job& job, const Channel& channel, int leaves) {
  const auto& tuning = job.attachments.get<Tuning>();
  const bool has_made_up_hosts = !tuning.host_of.empty() && channel.members().is_world();
  return {leaves, channel.rank(), has_made_up_hosts ? tuning.host_of : channel.host_map().host_of,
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
