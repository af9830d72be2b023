#include "collective/monitor.hpp"

#include <cmath>
#include <thread>

#include "support/log.hpp"
#include "transport/tags.hpp"

namespace distinit::detail {
namespace {

using namespace std::chrono_literals;

/// Long enough for every waiting rank to answer, even on a crowded host.
constexpr Seconds listening_time = 2s;
constexpr Seconds time_for_stacks = 8s;
constexpr Seconds time_between_warnings = 60s;

Clock::time_point after(Clock::time_point start, Seconds delay) {
  return start + std::chrono::duration_cast<Clock::duration>(delay);
}

}  // namespace

Seconds report_delay(int rank) { return 0.25s * std::log2(1.0 + rank); }

Monitor::Monitor(const Connection& connection,
                 std::function<std::optional<RankState>(std::uint64_t)> state_in)
    : messages_(connection.traffic(), tags::control),
      rank_(connection.world().rank),
      roster_(&connection.roster()),
      state_in_(std::move(state_in)) {}

Monitor::Wait Monitor::start_waiting(Clock::time_point now, Limits limits,
                                     std::function<RankState()> state) {
  const auto time_of = [&](std::optional<Seconds> limit) {
    return limit ? std::optional(after(now, *limit + report_delay(rank_))) : std::nullopt;
  };
  return {++waits_, now, time_of(limits.warning), time_of(limits.deadline), std::move(state)};
}

void Monitor::give_up_by(Wait& wait, Clock::time_point time) const {
  time = after(time, report_delay(rank_));
  wait.give_up_at = std::min(wait.give_up_at.value_or(time), time);
}

std::optional<Verdict> Monitor::poll(Wait& wait, Clock::time_point now) {
  if (auto verdict = read_messages(&wait, now)) return verdict;
  if (probe_ && probe_->wait == wait.id) {
    probe_->last_polled = now;
    if (can_conclude(now)) return conclude(wait);
  } else if (probe_) {
    // The wait that started it has ended.
    if (now >= std::max(after(probe_->started, listening_time), probe_->last_polled) + 500ms)
      probe_.reset();
  } else if (wait.give_up_at && now >= std::max(*wait.give_up_at, stand_by_until_)) {
    start_probe(wait, Kind::last_probe, now);
  } else if (wait.warn_at && now >= std::max(*wait.warn_at, no_warning_until_)) {
    wait.warn_at.reset();
    if (warned_of_ != wait.state().operation()) start_probe(wait, Kind::warning_probe, now);
  }
  return std::nullopt;
}

bool Monitor::has_exited(int peer) {
  if (peer != rank_ && watched_.insert(peer).second) send(peer, Kind::watch);
  return exited_.contains(peer);
}

void Monitor::announce_exit() {
  is_exiting_ = true;
  for (const int watcher : std::exchange(watchers_, {})) send(watcher, Kind::exit);
}

void Monitor::announce(const Verdict& verdict) {
  log_verbatim(LogLevel::error, verdict.message);
  send_to_all(verdict.is_interruption ? Kind::interruption : Kind::verdict, verdict.encode());
  for (const auto end = Clock::now() + 500ms; !messages_.flush() && Clock::now() < end;)
    std::this_thread::sleep_for(1ms);
}

void Monitor::announce_unless_told(const Verdict& verdict) {
  for (const auto end = after(Clock::now(), report_delay(rank_)); Clock::now() < end;) {
    if (serve()) return;
    std::this_thread::sleep_for(1ms);
  }
  announce(verdict);
}

void Monitor::send(int peer, Kind kind, std::uint64_t number, std::string_view text) {
  messages_.send({peer, static_cast<char>(kind), number, std::string(text)});
}

void Monitor::send_to_all(Kind kind, std::string_view text) {
  for (int peer = 0; peer < roster_->size(); ++peer) {
    if (peer != rank_) send(peer, kind, probes_, text);
  }
}

std::optional<Verdict> Monitor::read_messages(const Wait* wait, Clock::time_point now) {
  messages_.flush();
  while (const auto message = messages_.receive()) {
    const auto kind = static_cast<Kind>(message->kind);
    const std::uint64_t number = message->number;
    const std::string_view text = message->text;

    switch (kind) {
      case Kind::verdict:
      case Kind::interruption: {
        Verdict verdict = Verdict::decode(text);
        verdict.is_interruption = kind == Kind::interruption;
        return verdict;
      }
      case Kind::warning_probe:
      case Kind::last_probe:
        answer(message->peer, kind, number, RankState::decode(text), wait, now);
        break;
      case Kind::answer:
        if (!probe_ || number != probes_) break;
        probe_->answers[message->peer] = RankState::decode(text);
        --probe_->unanswered;
        break;
      case Kind::watch:
        watchers_.insert(message->peer);
        if (is_exiting_) announce_exit();
        break;
      case Kind::exit:
        exited_.insert(message->peer);
    }
  }
  return std::nullopt;
}

void Monitor::answer(int prober, Kind kind, std::uint64_t number, const RankState& theirs,
                     const Wait* wait, Clock::time_point now) {
  std::optional<RankState> own = state_in_(theirs.queue);
  if (!own && wait != nullptr) own = wait->state();
  if (!own) return;
  send(prober, Kind::answer, number, own->encode());

  // A rank that was slow finds old probes among its messages.
  const bool is_same_queue = theirs.queue == own->queue;
  if (is_same_queue && theirs.sequence + 1 < own->sequence) return;
  if (kind == Kind::warning_probe) {
    warned_of_ = theirs.operation();
    // Thousands of groups may stall at once, and every probe goes to all ranks.
    if (!is_same_queue) no_warning_until_ = after(now, time_between_warnings);
  }
  // Of two ranks that probe at once, the lower goes on.
  if (probe_ && probe_->kind == kind) {
    if (prober > rank_) return;
    probe_.reset();
  }
  // The prober may die before its verdict.
  if (kind == Kind::last_probe)
    stand_by_until_ = after(now, 2 * listening_time + report_delay(rank_));
}

void Monitor::start_probe(const Wait& wait, Kind kind, Clock::time_point now) {
  const RankState own = wait.state();
  ++probes_;
  probe_ = {wait.id,
            kind,
            now,
            now,
            std::vector<std::optional<RankState>>(roster_->size()),
            roster_->size() - 1};
  probe_->answers[rank_] = own;
  send_to_all(kind, own.encode());
  if (kind == Kind::warning_probe && stacks_ != nullptr && is_logged(LogLevel::warn))
    stacks_->request();
}

bool Monitor::can_conclude(Clock::time_point now) const {
  if (probe_->unanswered > 0 && now < after(probe_->started, listening_time)) return false;
  return probe_->kind != Kind::warning_probe || stacks_ == nullptr || stacks_->is_ready() ||
         now >= after(probe_->started, time_for_stacks);
}

std::optional<Verdict> Monitor::conclude(const Wait& wait) {
  const Probe probe = *std::exchange(probe_, std::nullopt);
  const RankState own = wait.state();
  const Seconds waited = probe.started - wait.since;
  if (probe.kind == Kind::warning_probe) {
    warned_of_ = own.operation();
    std::vector<int> late;
    for (int rank = 0; rank < roster_->size(); ++rank) {
      if (!probe.answers[rank]) late.push_back(rank);
    }
    const std::string message =
        describe_stall(own, waited, probe.answers, *roster_) +
        (stacks_ != nullptr ? stacks_->describe(late)
                            : "\n  There are no stacks, since MPI runs without threads");
    own.is_leaving ? warn_on_stderr(message) : log_alert(message);
    return std::nullopt;
  }
  Verdict verdict = diagnose_stall(own, waited, probe.answers, *roster_);
  announce(verdict);
  return verdict;
}

}  // namespace distinit::detail
