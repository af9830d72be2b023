#pragma once

#include <mpi.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "collective/diagnosis.hpp"
#include "support/clock.hpp"

namespace distinit::detail {

/// How much later than rank 0 this rank should speak up, so that as a rule only one does.
[[nodiscard]] Seconds report_delay(int rank);

/// Finds out whom a long wait is for. One waiting rank calls the roll; those that wait too answer,
/// and the silent ones are the cause. A healthy job sends none of these messages.
class StallWatch {
 public:
  struct Limits {
    std::optional<Seconds> warning{};
    std::optional<Seconds> deadline{};
  };

  StallWatch(MPI_Comm comm, int tag, int rank, const Roster& roster,
             std::function<RankState()> own_state);

  void start_waiting(Clock::time_point now, Limits limits);

  /// Call it often while waiting. A verdict means that the job is over, and has been logged once.
  [[nodiscard]] std::optional<Verdict> poll(Clock::time_point now);

  /// Logs a verdict and sends it to all other ranks.
  void announce(const Verdict& verdict);

  /// The same after a short delay, unless another rank's verdict comes first.
  void announce_unless_told(const Verdict& verdict);

  /// Drops the messages that are left over from false alarms.
  void drain();

 private:
  enum class Note : char { warning_call, last_call, answer, verdict, interruption };

  struct RollCall {
    Note kind;
    Clock::time_point started;
    std::vector<std::optional<RankState>> answers;
    int unanswered;
  };

  struct Letter {
    int peer;
    std::string bytes;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  void send(int peer, Note note, std::uint64_t number, std::string_view text);
  void send_to_all(Note note, std::string_view text);
  [[nodiscard]] std::optional<Letter> receive();
  [[nodiscard]] std::optional<Verdict> handle(const Letter& letter, Clock::time_point now);
  void give_way_to(int caller, Note note, std::uint64_t sequence, Clock::time_point now);
  void call_roll(Note kind, Clock::time_point now);
  [[nodiscard]] std::optional<Verdict> conclude();
  void forget_sent();

  MPI_Comm comm_;
  int tag_;
  int rank_;
  const Roster* roster_;
  std::function<RankState()> own_state_;

  Clock::time_point waiting_since_;
  std::optional<Clock::time_point> warn_at_;
  std::optional<Clock::time_point> give_up_at_;
  /// The last collective that some rank has warned of.
  std::uint64_t warned_of_ = 0;
  std::optional<RollCall> roll_call_;
  std::uint64_t roll_calls_ = 0;
  std::list<Letter> outgoing_;
};

}  // namespace distinit::detail
