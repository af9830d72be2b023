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

/// How much later than rank 0 this rank should report a fault, so that usually only one rank does.
[[nodiscard]] Seconds report_delay(int rank);

/// Gathers all ranks' stack traces for the warning of a stall. It works on a thread of its own, so
/// the caller polls `is_ready` after `request`.
class StackSource {
 public:
  virtual ~StackSource() = default;

  virtual void request() = 0;
  [[nodiscard]] virtual bool is_ready() = 0;
  /// The stacks as text to append to a warning, or an empty string if they are not ready. `late`
  /// are the ranks that did not answer the probe.
  [[nodiscard]] virtual std::string describe(std::span<const int> late) = 0;
};

/// Finds out which ranks a long wait depends on, across all groups. When a wait reaches its warning
/// time or its deadline, the waiting rank sends a probe to all other ranks. Ranks that are waiting
/// too answer with their call, and the ranks that stay silent are the cause. At the deadline, the
/// probing rank sends the resulting `Fault` to all ranks.
///
/// A job without long waits sends no messages. `Progress` calls every function under its lock.
class StallDetector {
 public:
  /// After how long a wait warns, and after how long it fails the job. An unset limit never passes.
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
  StallDetector(const Connection& connection,
                std::function<std::optional<RankState>(std::uint64_t queue)> state_in);

  /// With null, warnings have no stacks.
  void set_stack_source(StackSource* stacks) { stacks_ = stacks; }

  [[nodiscard]] Wait start_waiting(Clock::time_point now, Limits limits,
                                   std::function<RankState()> state);
  /// Moves the wait's deadline to `time`, unless it is earlier already.
  void give_up_by(Wait& wait, Clock::time_point time) const;

  /// Call this often while waiting. If it returns a fault, the job is over, and one rank has logged
  /// the fault.
  [[nodiscard]] std::optional<Fault> poll(Wait& wait, Clock::time_point now);

  /// Like `poll`, for a rank that is not waiting. It answers only probes about its pending
  /// operations.
  [[nodiscard]] std::optional<Fault> serve() { return read_messages(nullptr, Clock::now()); }

  /// Whether `peer` is known to be exiting. The first call subscribes to that rank's exit notice.
  [[nodiscard]] bool has_exited(int peer);
  /// Sends this rank's exit notice to its subscribers, including those that subscribe later.
  void announce_exit();

  /// Logs a fault and sends it to all other ranks.
  void announce(const Fault& fault);

  /// The same after a short delay, unless another rank's fault comes first.
  void announce_unless_told(const Fault& fault);

  /// Discards the messages that are left over from waits that have ended.
  void drain() { messages_.drain(); }

 private:
  /// The kinds of control messages. A `last_probe` is the probe at a deadline.
  enum class Kind : char { warning_probe, last_probe, answer, fault, subscribe, exit };

  /// A probe that this rank has sent, and the answers so far. `wait` is the id of the wait.
  struct Probe {
    std::uint64_t wait;
    Kind kind;
    Clock::time_point started;
    Clock::time_point last_polled;
    std::vector<std::optional<RankState>> answers;
    int unanswered;
  };

  void send(int peer, Kind kind, std::uint64_t probe_number = 0, std::string_view text = {});
  void send_to_all(Kind kind, std::string_view text);
  [[nodiscard]] std::optional<Fault> read_messages(const Wait* wait, Clock::time_point now);
  void answer(int prober, Kind kind, std::uint64_t probe_number, const RankState& theirs,
              const Wait* wait, Clock::time_point now);
  void start_probe(const Wait& wait, Kind kind, Clock::time_point now);
  [[nodiscard]] bool can_conclude(Clock::time_point now) const;
  [[nodiscard]] std::optional<Fault> conclude(const Wait& wait);

  ControlMessages messages_;
  int rank_;
  const HostMap* host_map_;
  std::function<std::optional<RankState>(std::uint64_t)> state_in_;
  StackSource* stacks_ = nullptr;

  /// How many waits and probes this rank has started, which numbers them.
  std::uint64_t waits_ = 0;
  std::uint64_t probes_ = 0;
  std::optional<Probe> probe_;
  /// Another rank has sent a last probe, and its fault is expected by this time.
  Clock::time_point no_last_probe_until_;
  /// A rank in another group has just warned, so this rank stays quiet until this time.
  Clock::time_point no_warning_until_;
  /// The queue and number of the last operation that some rank has warned of.
  std::pair<std::uint64_t, std::uint64_t> warned_of_;

  /// For exit notices: whom this rank has asked, who has sent one, and who has asked this rank.
  std::set<int> subscriptions_;
  std::set<int> exited_;
  std::set<int> subscribers_;
  bool is_exiting_ = false;
};

}  // namespace distinit::detail
