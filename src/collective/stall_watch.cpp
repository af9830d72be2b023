#include "collective/stall_watch.hpp"

#include <cmath>
#include <cstring>
#include <thread>

#include "support/log.hpp"

namespace distinit::detail {
namespace {

using namespace std::chrono_literals;

/// Long enough for every waiting rank to answer, even on a crowded host.
constexpr Seconds listening_time = 2s;
/// Short enough that MPI sends it at once, so that receiving cannot block on a dead sender.
constexpr std::size_t longest_note = 3500;
constexpr std::size_t note_header_bytes = 1 + sizeof(std::uint64_t);

Clock::time_point after(Clock::time_point start, Seconds delay) {
  return start + std::chrono::duration_cast<Clock::duration>(delay);
}

}  // namespace

Seconds report_delay(int rank) { return 0.25s * std::log2(1.0 + rank); }

StallWatch::StallWatch(MPI_Comm comm, int tag, int rank, const Roster& roster,
                       std::function<RankState()> own_state)
    : comm_(comm), tag_(tag), rank_(rank), roster_(&roster), own_state_(std::move(own_state)) {}

void StallWatch::start_waiting(Clock::time_point now, Limits limits) {
  const auto time_of = [&](std::optional<Seconds> limit) {
    return limit ? std::optional(after(now, *limit + report_delay(rank_))) : std::nullopt;
  };
  waiting_since_ = now;
  warn_at_ = time_of(limits.warning);
  give_up_at_ = time_of(limits.deadline);
  roll_call_.reset();
}

std::optional<Verdict> StallWatch::poll(Clock::time_point now) {
  forget_sent();
  while (const auto letter = receive()) {
    if (auto verdict = handle(*letter, now)) return verdict;
  }
  if (roll_call_) {
    if (roll_call_->unanswered == 0 || now >= after(roll_call_->started, listening_time))
      return conclude();
  } else if (give_up_at_ && now >= *give_up_at_) {
    call_roll(Note::last_call, now);
  } else if (warn_at_ && now >= *warn_at_) {
    warn_at_.reset();
    if (warned_of_ != own_state_().sequence) call_roll(Note::warning_call, now);
  }
  return std::nullopt;
}

void StallWatch::announce(const Verdict& verdict) {
  log_verbatim(LogLevel::error, verdict.message);
  send_to_all(verdict.is_interruption ? Note::interruption : Note::verdict, verdict.encode());
  for (const auto end = Clock::now() + 500ms; !outgoing_.empty() && Clock::now() < end;) {
    std::this_thread::sleep_for(1ms);
    forget_sent();
  }
}

void StallWatch::announce_unless_told(const Verdict& verdict) {
  start_waiting(Clock::now(), {});
  for (const auto end = after(waiting_since_, report_delay(rank_)); Clock::now() < end;) {
    if (poll(Clock::now())) return;
    std::this_thread::sleep_for(1ms);
  }
  announce(verdict);
}

void StallWatch::drain() {
  forget_sent();
  while (receive()) {
  }
}

void StallWatch::send(int peer, Note note, std::uint64_t number, std::string_view text) {
  Letter& letter =
      outgoing_.emplace_back(Letter{peer, std::string(note_header_bytes, static_cast<char>(note))});
  std::memcpy(&letter.bytes[1], &number, sizeof number);
  letter.bytes += text.substr(0, longest_note);
  MPI_Isend(letter.bytes.data(), static_cast<int>(letter.bytes.size()), MPI_BYTE, peer, tag_, comm_,
            &letter.request);
}

void StallWatch::send_to_all(Note note, std::string_view text) {
  for (int peer = 0; peer < std::ssize(roster_->host_of); ++peer) {
    if (peer != rank_) send(peer, note, roll_calls_, text);
  }
}

std::optional<StallWatch::Letter> StallWatch::receive() {
  int has_come = 0;
  MPI_Status status;
  if (MPI_Iprobe(MPI_ANY_SOURCE, tag_, comm_, &has_come, &status) != MPI_SUCCESS || has_come == 0)
    return std::nullopt;
  int size = 0;
  MPI_Get_count(&status, MPI_BYTE, &size);
  Letter letter{status.MPI_SOURCE, std::string(size, '\0')};
  if (MPI_Recv(letter.bytes.data(), size, MPI_BYTE, letter.peer, tag_, comm_, MPI_STATUS_IGNORE) !=
      MPI_SUCCESS)
    return std::nullopt;
  return letter;
}

std::optional<Verdict> StallWatch::handle(const Letter& letter, Clock::time_point now) {
  const auto note = static_cast<Note>(letter.bytes[0]);
  std::uint64_t number = 0;
  std::memcpy(&number, &letter.bytes[1], sizeof number);
  const std::string_view text = std::string_view(letter.bytes).substr(note_header_bytes);

  if (note == Note::verdict || note == Note::interruption) {
    Verdict verdict = Verdict::decode(text);
    verdict.is_interruption = note == Note::interruption;
    return verdict;
  }
  if (note != Note::answer) {
    send(letter.peer, Note::answer, number, own_state_().encode());
    give_way_to(letter.peer, note, RankState::decode(text).sequence, now);
  } else if (roll_call_ && number == roll_calls_) {
    roll_call_->answers[letter.peer] = RankState::decode(text);
    --roll_call_->unanswered;
  }
  return std::nullopt;
}

/// Of two ranks that call the same roll, the lower goes on.
void StallWatch::give_way_to(int caller, Note note, std::uint64_t sequence, Clock::time_point now) {
  // A rank that was slow finds old calls in its mail.
  if (sequence + 1 < own_state_().sequence) return;
  if (note == Note::warning_call) warned_of_ = sequence;
  if (roll_call_ && roll_call_->kind == note) {
    if (caller > rank_) return;
    roll_call_.reset();
  }
  // Stand by, in case the caller dies before its verdict.
  if (note == Note::last_call && give_up_at_) {
    give_up_at_ = std::max(*give_up_at_, after(now, 2 * listening_time + report_delay(rank_)));
  }
}

void StallWatch::call_roll(Note kind, Clock::time_point now) {
  const auto ranks = static_cast<int>(roster_->host_of.size());
  const RankState own = own_state_();
  ++roll_calls_;
  roll_call_ = {kind, now, std::vector<std::optional<RankState>>(ranks), ranks - 1};
  roll_call_->answers[rank_] = own;
  send_to_all(kind, own.encode());
}

std::optional<Verdict> StallWatch::conclude() {
  const RollCall call = *std::exchange(roll_call_, std::nullopt);
  const RankState own = own_state_();
  const Seconds waited = call.started - waiting_since_;
  if (call.kind == Note::warning_call) {
    warned_of_ = own.sequence;
    log_verbatim(LogLevel::warn, describe_stall(own, waited, call.answers, *roster_));
    return std::nullopt;
  }
  Verdict verdict = diagnose_stall(own, waited, call.answers, *roster_);
  announce(verdict);
  return verdict;
}

void StallWatch::forget_sent() {
  outgoing_.remove_if([](Letter& letter) {
    int is_done = 0;
    return MPI_Test(&letter.request, &is_done, MPI_STATUS_IGNORE) != MPI_SUCCESS || is_done != 0;
  });
}

}  // namespace distinit::detail
