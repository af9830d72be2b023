#include "collective/stall_detector.hpp"

#include <cmath>
#include <thread>

#include "support/log.hpp"
#include "transport/tags.hpp"

namespace distinit::detail {
namespace {

using namespace std::chrono_literals;

/// How long a probe waits for answers. Every waiting rank can answer in this time, even on a
/// crowded host.
constexpr Seconds listening_time = 2s;
constexpr Seconds time_for_stacks = 8s;
constexpr Seconds time_between_warnings = 60s;

Clock::time_point after(Clock::time_point start, Seconds delay) {
  return start + std::chrono::duration_cast<Clock::duration>(delay);
}

}  // namespace

Seconds report_delay(int rank) { return 0.25s * std::log2(1.0 + rank); }

StallDetector::StallDetector(const Connection& connection,
                             std::function<std::optional<RankState>(std::uint64_t)> state_in)
    : messages_(connection.traffic(), tags::control),
      rank_(connection.world().rank),
      host_map_(&connection.host_map()),
      state_in_(std::move(state_in)) {}

StallDetector::Wait StallDetector::start_waiting(Clock::time_point now, Limits limits,
                                                 std::function<RankState()> state) {
  const auto time_of = [&](std::optional<Seconds> limit) {
    return limit ? std::optional(after(now, *limit + report_delay(rank_))) : std::nullopt;
  };
  return {++waits_, now, time_of(limits.warning), time_of(limits.deadline), std::move(state)};
}

void StallDetector::give_up_by(Wait& wait, Clock::time_point time) const {
  time = after(time, report_delay(rank_));
  wait.give_up_at = std::min(wait.give_up_at.value_or(time), time);
}

std::optional<Fault> StallDetector::poll(Wait& wait, Clock::time_point now) {
  if (auto fault = read_messages(&wait, now)) return fault;
  if (probe_ && probe_->wait == wait.id) {
    probe_->last_polled = now;
    if (can_conclude(now)) return conclude(wait);
  } else if (probe_) {
    // The probe belongs to another wait. Forget it if that wait is no longer being polled.
    if (now >= std::max(after(probe_->started, listening_time), probe_->last_polled) + 500ms)
      probe_.reset();
  } else if (wait.give_up_at && now >= std::max(*wait.give_up_at, no_last_probe_until_)) {
    start_probe(wait, Kind::last_probe, now);
  } else if (wait.warn_at && now >= std::max(*wait.warn_at, no_warning_until_)) {
    wait.warn_at.reset();
    if (warned_of_ != wait.state().operation()) start_probe(wait, Kind::warning_probe, now);
  }
  return std::nullopt;
}

bool StallDetector::has_exited(int peer) {
  if (peer != rank_ && subscriptions_.insert(peer).second) send(peer, Kind::subscribe);
  return exited_.contains(peer);
}

void StallDetector::announce_exit() {
  is_exiting_ = true;
  for (const int subscriber : std::exchange(subscribers_, {})) send(subscriber, Kind::exit);
}

void StallDetector::announce(const Fault& fault) {
  log_verbatim(LogLevel::error, fault.message);
  send_to_all(Kind::fault, fault.encode());
  for (const auto end = Clock::now() + 500ms; !messages_.flush() && Clock::now() < end;)
    std::this_thread::sleep_for(1ms);
}

void StallDetector::announce_unless_told(const Fault& fault) {
  for (const auto end = after(Clock::now(), report_delay(rank_)); Clock::now() < end;) {
    if (serve()) return;
    std::this_thread::sleep_for(1ms);
  }
  announce(fault);
}

void StallDetector::send(int peer, Kind kind, std::uint64_t probe_number, std::string_view text) {
  messages_.send({peer, static_cast<char>(kind), probe_number, std::string(text)});
}

void StallDetector::send_to_all(Kind kind, std::string_view text) {
  for (int peer = 0; peer < host_map_->size(); ++peer) {
    if (peer != rank_) send(peer, kind, probes_, text);
  }
}

std::optional<Fault> StallDetector::read_messages(const Wait* wait, Clock::time_point now) {
  messages_.flush();
  while (const auto message = messages_.receive()) {
    const auto kind = static_cast<Kind>(message->kind);
    const std::uint64_t probe_number = message->number;
    const std::string_view text = message->text;

    switch (kind) {
      case Kind::fault:
        return Fault::decode(text);
      case Kind::warning_probe:
      case Kind::last_probe:
        answer(message->peer, kind, probe_number, RankState::decode(text), wait, now);
        break;
      case Kind::answer:
        if (!probe_ || probe_number != probes_) break;
        probe_->answers[message->peer] = RankState::decode(text);
        --probe_->unanswered;
        break;
      case Kind::subscribe:
        subscribers_.insert(message->peer);
        if (is_exiting_) announce_exit();
        break;
      case Kind::exit:
        exited_.insert(message->peer);
    }
  }
  return std::nullopt;
}

void StallDetector::answer(int prober, Kind kind, std::uint64_t probe_number,
                           const RankState& theirs, const Wait* wait, Clock::time_point now) {
  std::optional<RankState> own = state_in_(theirs.queue);
  if (!own && wait != nullptr) own = wait->state();
  if (!own) return;
  send(prober, Kind::answer, probe_number, own->encode());

  // Ignore an old probe, which a rank that was slow may still find among its messages.
  const bool is_same_queue = theirs.queue == own->queue;
  if (is_same_queue && theirs.sequence + 1 < own->sequence) return;
  if (kind == Kind::warning_probe) {
    warned_of_ = theirs.operation();
    // Thousands of groups may stall at once, and every probe goes to all ranks.
    if (!is_same_queue) no_warning_until_ = after(now, time_between_warnings);
  }
  // If two ranks probe at once, the higher rank gives up its probe.
  if (probe_ && probe_->kind == kind) {
    if (prober > rank_) return;
    probe_.reset();
  }
  // Leave the report to the prober, but only for a while, since the prober may die first.
  if (kind == Kind::last_probe)
    no_last_probe_until_ = after(now, 2 * listening_time + report_delay(rank_));
}

void StallDetector::start_probe(const Wait& wait, Kind kind, Clock::time_point now) {
  const RankState own = wait.state();
  ++probes_;
  probe_ = Probe{.wait = wait.id,
                 .kind = kind,
                 .started = now,
                 .last_polled = now,
                 .answers = std::vector<std::optional<RankState>>(host_map_->size()),
                 .unanswered = host_map_->size() - 1};
  probe_->answers[rank_] = own;
  send_to_all(kind, own.encode());
  if (kind == Kind::warning_probe && stacks_ != nullptr && is_logged(LogLevel::warn))
    stacks_->request();
}

bool StallDetector::can_conclude(Clock::time_point now) const {
  if (probe_->unanswered > 0 && now < after(probe_->started, listening_time)) return false;
  return probe_->kind != Kind::warning_probe || stacks_ == nullptr || stacks_->is_ready() ||
         now >= after(probe_->started, time_for_stacks);
}

/// Ends the probe. Logs a warning, or announces and returns the fault.
std::optional<Fault> StallDetector::conclude(const Wait& wait) {
  const Probe probe = *std::exchange(probe_, std::nullopt);
  const RankState own = wait.state();
  const Seconds waited = probe.started - wait.since;
  if (probe.kind == Kind::warning_probe) {
    warned_of_ = own.operation();
    std::vector<int> late;
    for (int rank = 0; rank < host_map_->size(); ++rank) {
      if (!probe.answers[rank]) late.push_back(rank);
    }
    const std::string message =
        describe_stall(own, waited, probe.answers, *host_map_) +
        (stacks_ != nullptr ? stacks_->describe(late)
                            : "\n  There are no stacks, since MPI runs without threads");
    own.is_leaving ? warn_on_stderr(message) : log_alert(message);
    return std::nullopt;
  }
  Fault fault = diagnose_stall(own, waited, probe.answers, *host_map_);
  announce(fault);
  return fault;
}

}  // namespace distinit::detail
