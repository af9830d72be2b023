#pragma once

#include <cstdint>
#include <distinit/error.hpp>
#include <distinit/options.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "transport/roster.hpp"

// The one message for a fault, from what the ranks say that they are doing.

namespace distinit::detail {

struct RankState {
  /// The queue that it waits in, and the number of its operation there.
  std::uint64_t queue = 0;
  std::uint64_t sequence = 0;
  /// Its call, and that number and the group, in words.
  std::string activity{};
  std::string place{};
  /// The ranks of the job that it needs; empty for all.
  std::vector<int> peers{};
  /// It is ending, and `activity` says how.
  bool is_leaving = false;
  bool is_optional = false;
  ErrorKind failure_kind = ErrorKind::input;
  std::string failure{};
  /// The error of a group or of a message that it gives up on, and whether it has logged that.
  std::string shared_error{};
  bool has_logged = false;
  /// What MPI has said of a transfer that failed. It is not sent to other ranks.
  std::string mpi_error{};
  /// It sends to itself, or receives from itself. This is not sent either.
  bool is_own_peer = false;

  [[nodiscard]] std::pair<std::uint64_t, std::uint64_t> operation() const {
    return {queue, sequence};
  }

  [[nodiscard]] std::string encode() const;
  [[nodiscard]] static RankState decode(std::string_view bytes);
};

struct Verdict {
  ErrorKind kind = ErrorKind::system;
  std::string message{};
  /// A rank left a collective halfway, by a signal handler or an exception.
  bool is_interruption = false;

  [[nodiscard]] std::string encode() const;
  [[nodiscard]] static Verdict decode(std::string_view bytes);
};

/// For ranks that all arrived, but with different calls or with a failure. The message is empty if
/// an optional call is to be dropped.
[[nodiscard]] Verdict diagnose_meeting(std::span<const RankState> ranks, const Roster& roster);

/// The answers to a probe, by rank of the job. A rank that is in no call gives none.
using Answers = std::span<const std::optional<RankState>>;

/// "barrier at a.cpp:3 (collective 7) has waited 60 s for rank 2 (node1)".
[[nodiscard]] std::string describe_stall(const RankState& own, Seconds waited, Answers answers,
                                         const Roster& roster);

/// For a wait that has run out.
[[nodiscard]] Verdict diagnose_stall(const RankState& own, Seconds waited, Answers answers,
                                     const Roster& roster);

}  // namespace distinit::detail
