// How a collective opens, and how it fails. channel_transfers.cpp moves its data.

#include "collective/channel.hpp"

#include <algorithm>
#include <cstring>
#include <thread>

#include "support/buffer.hpp"
#include "support/fail.hpp"
#include "support/fork.hpp"
#include "support/log.hpp"
#include "support/scoped_value.hpp"

namespace distinit::detail {
namespace {

using namespace std::chrono_literals;

constexpr int stall_tag = 0;
constexpr int opening_lane = -1;
constexpr std::size_t envelope_header_bytes = 16;

int rank_in(MPI_Comm comm) {
  int rank = 0;
  MPI_Comm_rank(comm, &rank);
  return rank;
}

std::vector<int> neighbours_of(int rank, const Roster& roster) {
  std::vector<int> neighbours;
  for (int other = 0; other < std::ssize(roster.host_of); ++other) {
    if (roster.host_of[other] == roster.host_of[rank]) neighbours.push_back(other);
  }
  return neighbours;
}

std::string version_text(std::uint32_t number) {
  if (number == 0) return "0.1.0";
  return fmt::format("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
}

void either_byte(const std::byte* lower, const std::byte* upper, std::byte* result,
                 std::size_t /*bytes*/) {
  *result = *lower | *upper;
}

}  // namespace

Channel::Collective::Collective(Channel& channel, std::string_view kind)
    : channel_(&channel), lock_(channel.claim(kind)) {
  channel.is_busy_ = true;
}

Channel::Collective::~Collective() {
  if (!lock_) return;
  if (std::uncaught_exceptions() > exceptions_ && !channel_->fails_together_) channel_->interrupt();
  channel_->is_busy_ = channel_->fails_together_ = false;
}

Channel::Channel(MPI_Comm comm, MPI_Comm local, Roster roster, bool is_oversubscribed,
                 std::uint32_t version)
    : comm_(comm),
      rank_(rank_in(comm)),
      is_oversubscribed_(is_oversubscribed),
      needs_main_thread_(needs_main_thread()),
      roster_(std::move(roster)),
      rounds_(butterfly_rounds(size(), rank_)),
      host_memory_(HostMemory::open(local, neighbours_of(rank_, roster_), rank_,
                                    static_cast<int>(rounds_.size()))),
      watch_(comm, stall_tag, rank_, roster_, [this] { return own_state(); }),
      transfers_(comm) {
  own_.version = version;
  MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
}

void Channel::set_timeout(Seconds timeout) {
  limits_ = {.warning = 60s};
  if (timeout > 0s) limits_ = {.warning = std::min<Seconds>(60s, timeout / 2), .deadline = timeout};
}

std::unique_lock<std::recursive_mutex> Channel::claim(std::string_view kind) {
  refuse_in_child(kind);
  std::unique_lock lock(in_use_, std::try_to_lock);
  if (!lock)
    refuse_call("{} was called while another thread is in a collective; make one at a time", kind);
  if (fault_) throw SharedError(fault_->kind, fault_->message, /*speaks=*/false);
  if (is_busy_) {
    refuse_call("{} was called from a handler during {}; have the handler set a flag instead", kind,
                call_.describe());
  }
  if (is_closed_) refuse_call("{} was called after the job was finalized", kind);
  if (needs_main_thread_) refuse_off_main_thread(kind);
  return lock;
}

Channel::Collective Channel::enter(const Call& call, std::span<std::byte> payload,
                                   Combine combine) {
  Collective collective(*this, call.kind);
  if (const auto verdict = meet(call, payload, combine)) {
    fails_together_ = true;
    throw SharedError(verdict->kind, verdict->message, /*speaks=*/rank_ == 0);
  }
  return collective;
}

std::optional<Verdict> Channel::meet(const Call& call, std::span<std::byte> payload,
                                     Combine combine) {
  call_ = call;
  call_.kind = call_texts_.kind.assign(call.kind);
  call_.arguments = call_texts_.arguments.assign(call.arguments);
  call_.failure = call_texts_.failure.assign(call.failure);
  if (!call.label.name().empty()) call_.label = call_texts_.name.assign(call.label.name());
  for (;;) {
    ++sequence_;
    if (all_agree(payload, combine)) return std::nullopt;
    Verdict verdict = diagnose();
    if (verdict.kind == ErrorKind::rank_left) break_with(verdict);
    if (!verdict.message.empty()) return verdict;
    // Rank 0 is the one that makes calls of its own, so the others first wait for its next.
    bool drops_only_rank_zero = call.is_optional;
    broadcast(std::as_writable_bytes(std::span(&drops_only_rank_zero, 1)), 0);
    if (call.is_optional && (rank_ == 0 || !drops_only_rank_zero)) return std::nullopt;
  }
}

bool Channel::leave(const ExitInfo& exit, void (*last_steps)(bool together)) noexcept {
  const std::unique_lock lock(in_use_, std::try_to_lock);
  if (!lock) {
    log(LogLevel::error, fmt::format("{} while another thread was in a collective",
                                     exit.error.empty() ? exit.reason : exit.error));
    return false;
  }
  // Neither a signal handler that exits nor an uncaught exception unwinds the call that it ends.
  if (is_busy_ && !fails_together_) interrupt();
  const StallWatch::Limits usual_limits = limits_;
  interrupt_check_ = nullptr;
  is_busy_ = true;
  const bool together = !fault_ && meet_to_leave(exit);
  is_busy_ = is_leaving_ = fails_together_ = false;
  limits_ = usual_limits;

  last_steps(together);
  is_closed_ = true;
  const bool all_leave = fault_ ? leave_after_interruption(exit) : together;
  if (all_leave) watch_.drain();
  return all_leave;
}

/// The others are told only when this rank ends, so that it can save its work first.
void Channel::interrupt() {
  if (fault_) return;
  set_fault({.kind = ErrorKind::rank_left,
             .message = with_own_name(
                 fmt::format("was interrupted in {} (collective {})", call_.describe(), sequence_)),
             .is_interruption = true});
  must_announce_ = true;
}

/// The ranks are out of step but alive. If all end, as when a signal reaches each, they can still
/// finalize MPI, and the launcher then reports their own statuses.
bool Channel::leave_after_interruption(const ExitInfo& exit) noexcept {
  if (!fault_->is_interruption) return false;
  if (must_announce_) {
    Verdict verdict = *fault_;
    verdict.message += ", and " + exit.reason;
    watch_.announce_unless_told(verdict);
  }
  if (!transfers_.empty()) return false;

  const Clock::time_point start = Clock::now();
  const auto patience = exit.is_clean ? limits_.deadline : 2s;
  MPI_Request barrier = MPI_REQUEST_NULL;
  int status = MPI_Ibarrier(comm_, &barrier);
  int all_leave = 0;
  while (status == MPI_SUCCESS && all_leave == 0 &&
         (!patience || Clock::now() - start < patience)) {
    std::this_thread::sleep_for(1ms);
    status = MPI_Test(&barrier, &all_leave, MPI_STATUS_IGNORE);
  }
  return status == MPI_SUCCESS && all_leave != 0;
}

bool Channel::meet_to_leave(const ExitInfo& exit) noexcept {
  try {
    is_leaving_ = true;
    limits_ = exit.is_clean ? StallWatch::Limits{} : StallWatch::Limits{.deadline = 2s};
    std::byte any_failed{!exit.is_clean};
    const auto verdict =
        meet({.kind = exit.reason, .failure = exit.error, .failure_kind = ErrorKind::system},
             {&any_failed, 1}, either_byte);
    has_ended_in_failure_ = verdict || any_failed != std::byte{0};
    return true;
  } catch (...) {
    return false;
  }
}

void Channel::fail_together(ErrorKind kind, std::string message) {
  broadcast(message, 0);
  fails_together_ = true;
  throw SharedError(kind, message, /*speaks=*/rank_ == 0);
}

void Channel::fail_with_sides(ErrorKind kind, std::string_view problem, std::string_view own) {
  fail_together(kind, fmt::format("{}\n  {}", problem, roster_.fold(gather(own))));
}

void Channel::abandon(ErrorKind kind, const std::string& message) {
  const Verdict verdict{kind, with_own_name(without_own_name(message))};
  if (!fault_) watch_.announce(verdict);
  break_with(verdict);
}

bool Channel::all_agree(std::span<std::byte> payload, Combine combine) {
  // Ranks may end in different manners, and still end together.
  own_.signature = is_leaving_ ? 0 : call_.signature();
  own_.has_trouble = call_.failure.empty() ? 0 : 1;
  std::byte* const own = own_.payload.data();
  std::ranges::copy(payload, own);
  all_have_entered_ = false;

  for (int index = 0; index < std::ssize(rounds_); ++index) {
    const ButterflyRound& round = rounds_[index];
    if (round.source < 0) continue;
    if (round.swaps) post(round.source, index, payload.size());
    const std::byte* const letter = await_letter(round.source, index);
    const std::byte* const theirs = letter + envelope_header_bytes;

    if (std::memcmp(letter, &own_, envelope_header_bytes) != 0) {
      check_version(round.source, letter);
      own_.has_trouble = 1;
    }
    if (own_.has_trouble == 0 && !payload.empty()) {
      if (!round.swaps) {
        std::copy_n(theirs, payload.size(), own);
      } else if (round.source > rank_) {
        combine(own, theirs, own, payload.size());
      } else {
        combine(theirs, own, own, payload.size());
      }
    }
    for (const int peer : round.passes_to) post(peer, index, payload.size());
    finish_transfers();
  }
  all_have_entered_ = true;
  if (own_.has_trouble != 0) return false;
  std::copy_n(own, payload.size(), payload.data());
  return true;
}

/// Another release may speak another protocol, so this cannot wait for the usual diagnosis.
void Channel::check_version(int peer, const std::byte* letter) {
  std::uint32_t theirs = 0;
  std::memcpy(&theirs, letter + offsetof(Envelope, version), sizeof theirs);
  if (theirs == own_.version) return;
  abandon(ErrorKind::input,
          fmt::format("has distinit {}, but {} has {}; install one version on every host",
                      version_text(own_.version), roster_.describe(std::array{peer}),
                      version_text(theirs)));
}

void Channel::post(int peer, int round, std::size_t payload_bytes) {
  const auto letter =
      std::as_bytes(std::span(&own_, 1)).first(envelope_header_bytes + payload_bytes);
  if (host_memory_ && host_memory_->reaches(peer)) {
    host_memory_->post(peer, round, sequence_, letter);
  } else {
    send(peer, opening_lane, letter);
  }
}

const std::byte* Channel::await_letter(int peer, int round) {
  if (host_memory_ && host_memory_->reaches(peer)) {
    wait_until([this, round] { return host_memory_->letter(round, sequence_) != nullptr; });
    return host_memory_->letter(round, sequence_);
  }
  const auto room = std::as_writable_bytes(std::span(&incoming_, 1));
  receive(peer, opening_lane, room);
  finish_transfers();
  return room.data();
}

Verdict Channel::diagnose() {
  // All ranks have arrived, so a failing one need not hurry any more.
  const ScopedValue patience(
      limits_, is_leaving_ && limits_.deadline ? StallWatch::Limits{.deadline = 60s} : limits_);
  if (is_leaving_ && !limits_.deadline) {
    // A signal that ends this rank may reach the others a moment later.
    const Clock::time_point end = Clock::now() + 500ms;
    wait_until([end] { return Clock::now() >= end; });
  }
  std::vector<RankState> states;
  for (const std::string& bytes : gather(own_state().encode()))
    states.push_back(RankState::decode(bytes));

  std::string bytes;
  if (rank_ == 0) {
    const Verdict verdict = diagnose_meeting(states, roster_);
    // Logged before any rank can end, since the launcher then stops the rest.
    if (!verdict.message.empty() && (is_leaving_ || verdict.kind == ErrorKind::rank_left))
      log_verbatim(LogLevel::error, verdict.message);
    bytes = verdict.encode();
  }
  broadcast(bytes, 0);
  return Verdict::decode(bytes);
}

RankState Channel::own_state() const {
  return {.sequence = sequence_,
          .activity = call_.describe(),
          .is_leaving = is_leaving_,
          .is_optional = call_.is_optional,
          .failure_kind = call_.failure_kind,
          .failure = std::string(call_.failure),
          .mpi_error = mpi_error_};
}

void Channel::set_fault(const Verdict& verdict) {
  if (fault_) return;
  fault_ = verdict;
  has_failed_ = true;
  transfers_.cancel();
  if (!transfers_.empty()) keep_buffers_for_ever();
}

void Channel::break_with(const Verdict& verdict) {
  set_fault(verdict);
  throw SharedError(verdict.kind, verdict.message, /*speaks=*/false);
}

}  // namespace distinit::detail
