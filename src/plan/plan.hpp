#pragma once

#include <cstdint>
#include <distinit/context.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "facts/facts.hpp"
#include "support/findings.hpp"

namespace distinit::detail {

struct GpuPlan {
  /// Their ordinals are those that CUDA will give them under `visible_devices`.
  std::vector<Gpu> devices{};
  /// CUDA_VISIBLE_DEVICES as the rank is to have it.
  std::optional<std::string> visible_devices{};
  /// The rank must see no GPU, though it inherited some.
  bool hides_all = false;
  std::string reason{};
  /// Why the size of the first device's memory is not known, if it is not.
  std::string unknown_size{};
};

struct ThreadPlan {
  int intra_op = 1;
  int inter_op = 1;
  /// The rank's share of the cores and of the CPU quota.
  int budget = 1;
  std::string reason{};
};

/// What one rank is to do.
struct RankPlan {
  std::uint64_t seed = 0;
  GpuPlan gpu{};
  std::vector<int> cpus{};
  std::string cpus_reason{};
  ThreadPlan threads{};
  Findings findings{};
};

/// A whole job, by rank.
struct Placement {
  std::vector<RankFacts> facts;
  std::vector<RankPlan> plans;
};

/// A plan for each of the ranks that share one machine, given in rank order. That is one MPI host,
/// or several that see the same GPUs.
[[nodiscard]] std::vector<RankPlan> plan_machine(std::span<const RankFacts> ranks);

/// The same for a whole job, given by rank.
[[nodiscard]] Placement plan_job(std::vector<RankFacts> ranks);

/// How many processes of the launcher on the host of `rank` are not among the machine's `ranks`,
/// since the job was given a communicator without them.
[[nodiscard]] int ranks_outside_job(const RankFacts& rank, std::span<const RankFacts> ranks);

/// The rank's options, changed so as to keep the GPUs that `distinit exec` chose for it.
[[nodiscard]] Options planning_options(const RankFacts& rank);

/// A stored format: these values never change.
[[nodiscard]] std::uint64_t rank_seed(std::uint64_t master_seed, int rank,
                                      SeedDerivation derivation);

/// The lowest host of each host's machine. `gpus_by_host` holds hashes of the UUIDs that it sees.
[[nodiscard]] std::vector<int> machines_of(
    std::span<const std::vector<std::uint64_t>> gpus_by_host);

}  // namespace distinit::detail
