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

#include "transport/host_map.hpp"

// Pure functions that write the error message for a mismatch or a stall, from what each rank
// reports about itself.

namespace distinit::detail {

/// What a rank that is inside a call reports about itself. It travels between ranks as text.
struct RankState {
  /// The id of the queue in which the rank waits, and the number of its operation in that queue.
  std::uint64_t queue = 0;
  std::uint64_t sequence = 0;
  /// The rank's call in words.
  std::string activity{};
  /// The operation's number and its group in words.
  std::string place{};
  /// The ranks of the job that the operation needs. An empty list means all ranks.
  std::vector<int> peers{};
  /// The rank is exiting, and `activity` says how.
  bool is_leaving = false;
  /// These three are copied from the rank's `Call`.
  bool is_optional = false;
  ErrorKind failure_kind = ErrorKind::input;
  std::string failure{};
  /// If the rank exits because of an error that other ranks have thrown too: that error, and
  /// whether this rank has logged it.
  std::string shared_error{};
  bool has_logged = false;
  /// MPI's text for a transfer that has failed. It is not sent to other ranks.
  std::string mpi_error{};
  /// The rank sends to itself, or receives from itself. This is not sent either.
  bool is_own_peer = false;

  [[nodiscard]] std::pair<std::uint64_t, std::uint64_t> operation() const {
    return {queue, sequence};
  }

  [[nodiscard]] std::string encode() const;
  [[nodiscard]] static RankState decode(std::string_view bytes);
};

/// An error that several ranks must throw, in a form that can be sent to them.
struct Fault {
  ErrorKind kind = ErrorKind::system;
  std::string message{};
  /// A rank left a collective halfway, by a signal handler or an exception.
  bool is_interruption = false;

  [[nodiscard]] std::string encode() const;
  [[nodiscard]] static Fault decode(std::string_view bytes);
};

/// The error for a collective that all ranks have reached, but with different calls or with a
/// failure. The message is empty if an optional call is to be dropped.
[[nodiscard]] Fault diagnose_meeting(std::span<const RankState> ranks, const HostMap& host_map);

/// The answers to a probe of the `StallDetector`, by rank of the job. A rank that is not inside a
/// call gives no answer.
using Answers = std::span<const std::optional<RankState>>;

/// The warning for a long wait: "barrier at a.cpp:3 (collective 7) has waited 60 s for rank 2
/// (node1)".
[[nodiscard]] std::string describe_stall(const RankState& own, Seconds waited, Answers answers,
                                         const HostMap& host_map);

/// The error for a wait that has reached its deadline.
[[nodiscard]] Fault diagnose_stall(const RankState& own, Seconds waited, Answers answers,
                                   const HostMap& host_map);

}  // namespace distinit::detail
