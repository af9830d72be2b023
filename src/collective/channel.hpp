#pragma once

// Contract only; the implementation lands with the runtime.

#include <mpi.h>

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "collective/call.hpp"
#include "collective/roster.hpp"

namespace distinit::detail {

/// The one way for distinit's ranks to talk. A collective starts with `enter`, which numbers it,
/// starts its deadline and checks that all ranks make the same call. The other calls carry its
/// data, under that deadline.
class Channel {
 public:
  /// The most bytes that can ride along with `enter`.
  static constexpr std::size_t max_payload = 16384;

  /// Merges the payloads of two neighbouring groups of ranks. `result` may be one of the two.
  using Combine = void (*)(const std::byte* lower, const std::byte* upper, std::byte* result,
                           std::size_t bytes);

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] const Roster& roster() const;

  /// Returns once all ranks have made the same call. Else all throw the same error.
  void enter(const Call& call);

  /// The same, and in the same messages replaces `payload` by that of all ranks, combined in the
  /// sum tree's order. Matching calls must have payloads of one size, aligned for any scalar.
  void enter(const Call& call, std::span<std::byte> payload, Combine combine);

  void broadcast(std::span<std::byte> bytes, int root);
  void broadcast(std::string& text, int root);

  /// Every rank's text, by rank, on rank 0; nothing on the others.
  [[nodiscard]] std::vector<std::string> gather(std::string_view text);

  /// Throws rank 0's `message` on every rank.
  [[noreturn]] void fail_together(ErrorKind kind, std::string message);

  /// Polls `done` without spinning for long. Warns, and at the deadline throws, naming the ranks
  /// that it waits for.
  void wait_until(const std::function<bool()>& done);

  /// Throws `message` here, and on the other ranks as soon as they wait. The job cannot go on.
  [[noreturn]] void abandon(ErrorKind kind, const std::string& message);
};

}  // namespace distinit::detail
