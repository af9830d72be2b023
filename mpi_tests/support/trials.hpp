#pragma once

#include <cstddef>
#include <cstdint>
#include <distinit/distinit.hpp>
#include <functional>
#include <span>
#include <string>
#include <vector>

// Any operation on any group, with made-up values and a serial reference for its result.

namespace distinit::test {

enum class TrialKind {
  allreduce,
  allreduce_sum,
  allgather,
  reduce_scatter,
  alltoall,
  broadcast,
  ring,
  exact_sum,
  tree_sum,
  tree_scatter,
  barrier,
};

inline constexpr int trial_kinds = static_cast<int>(TrialKind::barrier) + 1;
inline constexpr int dtypes = static_cast<int>(DType::float64) + 1;

/// All ranks of a group must pass the same.
struct Trial {
  TrialKind kind = TrialKind::allreduce;
  /// An operation that does not take this type picks another.
  DType dtype = DType::float32;
  Op op = Op::sum;
  /// Of one rank's values, rounded down to whole elements.
  std::size_t bytes = 0;
  /// Settles the values, and the rest: roots, unequal lengths, leaves and lists.
  std::uint64_t seed = 0;
  bool is_async = false;
  /// The ranks bring other values than the reference has.
  bool is_control = false;

  [[nodiscard]] std::string describe() const;
};

/// An operation that has been started.
struct Started {
  /// Owns the buffers. Call it once `works` have finished.
  std::function<bool()> is_right;
  std::vector<Work> works{};
};

[[nodiscard]] Started start_trial(const Group& group, const Trial& trial);

/// Starts it and waits.
[[nodiscard]] bool passes(const Group& group, const Trial& trial);

}  // namespace distinit::test
