#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "trace/reader.hpp"

// One optimizer step of a trace from `check --torch`, held in memory.

namespace distinit::cli {

/// What a tensor is to its step, in the order in which a step computes them.
enum class Role : std::uint8_t { batch, initial_weights, gradients, weights };

/// The name of a record starts with the prefix of its role.
inline constexpr std::array<std::string_view, 4> role_prefixes{"batch ", "initial weights/",
                                                               "gradients/", "weights/"};

[[nodiscard]] inline std::string_view prefix_of(Role role) {
  return role_prefixes.at(static_cast<std::size_t>(role));
}

/// The name that a report gives to the step which only one of two runs has.
inline constexpr const char* end_of_one_run = "(the end of one run)";

struct TracedTensor {
  std::string name;
  std::uint64_t digest = 0;
  std::vector<double> sketch{};
};

using TracedTensors = std::vector<TracedTensor>;

/// What one rank recorded in one step.
struct RankStep {
  std::array<TracedTensors, role_prefixes.size()> by_role{};
  /// False if the rank's run ended before this step. The rank may still have loaded a batch.
  bool has_stepped = false;
  std::vector<double> learning_rates{};
  std::vector<std::uint32_t> sample_digests{};

  [[nodiscard]] const TracedTensors& operator[](Role role) const {
    return by_role.at(static_cast<std::size_t>(role));
  }
};

/// Indexed by rank.
using TracedStep = std::vector<RankStep>;

/// Consumes the records of `step`. The result holds no tensors if `trace` is not at that step.
[[nodiscard]] TracedStep read_step(TraceReader& trace, std::int64_t step);

/// Two ranks to compare, one from each run. `rank` is the number that a report gives to the pair.
struct RankPair {
  int rank;
  const RankStep& expected;
  const RankStep& found;
};

/// With equal numbers of ranks, each rank is paired with itself. Otherwise all ranks must hold the
/// same tensors, so every rank of either run is paired with rank 0 of the other run.
[[nodiscard]] std::vector<RankPair> paired_ranks(const TracedStep& expected,
                                                 const TracedStep& found);

/// The tensors with one name in two runs. A pointer is null if its run lacks the tensor.
struct TensorPair {
  std::string_view name;
  const TracedTensor* expected;
  const TracedTensor* found;

  [[nodiscard]] bool differs() const {
    return expected == nullptr || found == nullptr || expected->digest != found->digest;
  }
};

/// The pairs come in the order of `expected`, followed by the tensors that only `found` has.
[[nodiscard]] std::vector<TensorPair> paired_by_name(const TracedTensors& expected,
                                                     const TracedTensors& found);

}  // namespace distinit::cli
