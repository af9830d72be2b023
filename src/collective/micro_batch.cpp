#include "collective/micro_batch.hpp"

#include <algorithm>
#include <atomic>
#include <distinit/detail/strict.hpp>
#include <set>
#include <thread>

#include "collective/job.hpp"
#include "support/fail.hpp"
#include "support/immortal.hpp"

namespace distinit::detail {
namespace {

/// Lets a collective outside any micro-batch skip the lock.
std::atomic<int> live_scopes = 0;
thread_local int live_exemptions = 0;

}  // namespace

struct MicroBatchScope::State {
  State(Group ranks, std::string reason) : group(std::move(ranks)), refusal(std::move(reason)) {
    ++live_scopes;
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { --live_scopes; }

  Group group;
  std::string refusal;
  std::thread::id thread = std::this_thread::get_id();
};

namespace {

using ScopeState = MicroBatchScope::State;
using CurrentScope = Guarded<std::weak_ptr<const ScopeState>>;

std::shared_ptr<const ScopeState> current_scope() {
  return live_scopes == 0 ? nullptr : immortal<CurrentScope>().load().lock();
}

/// Whether `ranks` of the job include another member of the scope's group. The collectives of
/// tensor parallelism, for example, do not.
bool includes_other_member(const ScopeState& scope, std::span<const int> ranks) {
  std::set<int> others(ranks.begin(), ranks.end());
  others.erase(scope.group.job().ranks.rank);
  return std::ranges::any_of(job_ranks_of(channel_of(scope.group)),
                             [&](int member) { return others.contains(member); });
}

void require_allowed(const ScopeState& scope, std::string_view kind) {
  if (scope.refusal.empty()) return;
  try {
    refuse_if_strict(scope.group, "a collective in a micro-batch",
                     fmt::format("{} was called inside a micro-batch. {}", kind, scope.refusal));
  } catch (const Error& error) {
    throw RefusedCall(error.what());
  }
}

}  // namespace

std::vector<int> job_ranks_of(const Channel& channel) {
  std::vector<int> ranks(channel.size());
  for (int rank = 0; rank < channel.size(); ++rank) ranks[rank] = channel.host_map().job_rank(rank);
  return ranks;
}

MicroBatchScope::MicroBatchScope(const Group& group, std::string refusal)
    : state_(std::make_shared<State>(group, std::move(refusal))) {
  immortal<CurrentScope>().store(state_);
}

MicroBatchExemption::MicroBatchExemption() { ++live_exemptions; }

MicroBatchExemption::~MicroBatchExemption() { --live_exemptions; }

void leave_micro_batch() { immortal<CurrentScope>().store({}); }

bool is_in_micro_batch() { return current_scope() != nullptr; }

void check_collective_in_micro_batch(const Channel& channel, std::string_view kind) {
  const auto scope = current_scope();
  if (!scope || scope->thread != std::this_thread::get_id() || live_exemptions > 0) return;
  if (&channel == scope->group.channel().get() ||
      includes_other_member(*scope, job_ranks_of(channel)))
    require_allowed(*scope, kind);
}

bool check_collective_in_micro_batch(std::span<const int> ranks, std::string_view kind,
                                     bool is_in_backward) {
  const auto scope = current_scope();
  if (!scope || (scope->thread != std::this_thread::get_id() && !is_in_backward)) return false;
  // A job of one rank must refuse what a larger job would.
  const bool is_whole_job = scope->group.channel() == scope->group.job().world &&
                            std::ssize(ranks) == scope->group.size();
  if (!is_whole_job && !includes_other_member(*scope, ranks)) return false;
  require_allowed(*scope, kind);
  return true;
}

}  // namespace distinit::detail
