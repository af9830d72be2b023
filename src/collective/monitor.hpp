#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "collective/diagnosis.hpp"
#include "support/clock.hpp"
#include "transport/connection.hpp"
#include "transport/control_messages.hpp"

namespace distinit::detail {

/// How much later than rank 0 this rank should report a fault, so that as a rule only one does.
[[nodiscard]] Seconds report_delay(int rank);

/// Gathers all ranks' stacks on a thread of its own.
class StackSource {
 public:
  virtual ~StackSource() = default;

  virtual void request() = 0;
  [[nodiscard]] virtual bool is_ready() = 0;
  /// To follow a message. Empty unless it is ready.
  [[nodiscard]] virtual std::string describe(std::span<const int> late) = 0;
};

/// Finds out whom a long wait is for, across all groups. One waiting rank probes its peers; those
/// that wait too answer, and the silent ones are the cause. A job without long waits sends nothing.
class Monitor {
 public:
  struct Limits {
    std::optional<Seconds> warning{};
    std::optional<Seconds> deadline{};
  };

  /// One caller's wait. Several threads may wait at once.
  struct Wait {
    std::uint64_t id;
    Clock::time_point since;
    std::optional<Clock::time_point> warn_at;
    std::optional<Clock::time_point> give_up_at;
    std::function<RankState()> state;
  };

  /// `state_in` gives this rank's state in a queue, if it has an operation under way there.
  Monitor(const Connection& connection,
          std::function<std::optional<RankState>(std::uint64_t queue)> state_in);

  /// Null if there is none.
  void set_stack_source(StackSource* stacks) { stacks_ = stacks; }

  [[nodiscard]] Wait start_waiting(Clock::time_point now, Limits limits,
                                   std::function<RankState()> state);
  /// Brings the deadline forward.
  void give_up_by(Wait& wait, Clock::time_point time) const;

  /// Call it often while waiting. A verdict means that the job is over, and has been logged once.
  [[nodiscard]] std::optional<Verdict> poll(Wait& wait, Clock::time_point now);

  /// For a rank that computes while operations are in flight. It answers only about those.
  [[nodiscard]] std::optional<Verdict> serve() { return read_messages(nullptr, Clock::now()); }

  /// Whether `peer` is known to be exiting. The first call asks it to say so when it does.
  [[nodiscard]] bool has_exited(int peer);
  /// Tells those who have asked, and those who ask later.
  void announce_exit();

  /// Logs a verdict and sends it to all other ranks.
  void announce(const Verdict& verdict);

  /// The same after a short delay, unless another rank's verdict comes first.
  void announce_unless_told(const Verdict& verdict);

  /// Drops the messages that are left over from false alarms.
  void drain() { messages_.drain(); }

 private:
  /// Every release gives `verdict` this number.
  enum class Kind : char { warning_probe, last_probe, answer, verdict, interruption, watch, exit };

  struct Probe {
    std::uint64_t wait;
    Kind kind;
    Clock::time_point started;
    Clock::time_point last_polled;
    std::vector<std::optional<RankState>> answers;
    int unanswered;
  };

  void send(int peer, Kind kind, std::uint64_t number = 0, std::string_view text = {});
  void send_to_all(Kind kind, std::string_view text);
  [[nodiscard]] std::optional<Verdict> read_messages(const Wait* wait, Clock::time_point now);
  void answer(int prober, Kind kind, std::uint64_t number, const RankState& theirs,
              const Wait* wait, Clock::time_point now);
  void start_probe(const Wait& wait, Kind kind, Clock::time_point now);
  [[nodiscard]] bool can_conclude(Clock::time_point now) const;
  [[nodiscard]] std::optional<Verdict> conclude(const Wait& wait);

  ControlMessages messages_;
  int rank_;
  const Roster* roster_;
  std::function<std::optional<RankState>(std::uint64_t)> state_in_;
  StackSource* stacks_ = nullptr;

  std::uint64_t waits_ = 0;
  std::uint64_t probes_ = 0;
  std::optional<Probe> probe_;
  /// Until then, another rank's verdict is expected.
  Clock::time_point stand_by_until_;
  /// Another group has just warned.
  Clock::time_point no_warning_until_;
  /// The queue and number of the last operation that some rank has warned of.
  std::pair<std::uint64_t, std::uint64_t> warned_of_;

  std::set<int> watched_;
  std::set<int> exited_;
  std::set<int> watchers_;
  bool is_exiting_ = false;
};

}  // namespace distinit::detail
