#pragma once

#include <cstdint>
#include <distinit/context.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "facts/facts.hpp"
#include "support/findings.hpp"

// A plan says which seed, GPUs, CPUs and thread counts a rank gets. The planners are pure functions
// of the ranks' facts, so `distinit plan` and the tests run them without a job.

namespace distinit::detail {

struct GpuPlan {
  /// The rank's GPUs, with the ordinals that CUDA will give them under `visible_devices`.
  std::vector<Gpu> devices{};
  /// The value for the rank's CUDA_VISIBLE_DEVICES, or nothing to leave it unset.
  std::optional<std::string> visible_devices{};
  /// The rank must see no GPU, though it inherited some.
  bool hides_all = false;
  std::string reason{};
  /// If the first device's memory size is unknown, this says why.
  std::string unknown_size{};
};

struct ThreadPlan {
  int intra_op = 1;
  int inter_op = 1;
  /// The rank's share of the cores and of the CPU quota.
  int budget = 1;
  std::string reason{};
};

/// What one rank gets. Each "reason" explains a choice to the user.
struct RankPlan {
  std::uint64_t seed = 0;
  GpuPlan gpu{};
  std::vector<int> cpus{};
  std::string cpus_reason{};
  ThreadPlan threads{};
  Findings findings{};
};

/// The facts and plans of a whole job, by rank.
struct Placement {
  std::vector<RankFacts> facts;
  std::vector<RankPlan> plans;
};

/// Returns a plan for each rank of one machine, given in rank order. A machine is one MPI host, or
/// several hosts that see the same GPUs, as containers do.
[[nodiscard]] std::vector<RankPlan> plan_machine(std::span<const RankFacts> ranks);

/// Plans every machine of a job, whose ranks are given in order.
[[nodiscard]] Placement plan_job(std::vector<RankFacts> ranks);

/// Counts the launcher's processes on the host of `rank` that are not among the machine's `ranks`.
/// There are some if the job was given a communicator without them.
[[nodiscard]] int ranks_outside_job(const RankFacts& rank, std::span<const RankFacts> ranks);

/// Returns the rank's options, adjusted to keep the GPUs that `distinit exec` chose for it.
[[nodiscard]] Options planning_options(const RankFacts& rank);

/// Derives a rank's seed from the master seed. These values may never change.
[[nodiscard]] std::uint64_t rank_seed(std::uint64_t master_seed, int rank,
                                      SeedDerivation derivation);

/// Groups the hosts that see a common GPU into machines. `gpus_by_host` holds hashes of the UUIDs
/// that each host sees. Returns, for each host, the lowest host of its machine.
[[nodiscard]] std::vector<int> machines_of(
    std::span<const std::vector<std::uint64_t>> gpus_by_host);

}  // namespace distinit::detail
