// Assigns a machine's GPUs to its ranks. Each rank has a pool of GPUs that it may use. A matching
// gives as many ranks as possible GPUs of their own, and the option gpu_overflow decides what
// happens to the others. This file only computes the plan, which src/runtime applies.

#include "plan/gpus.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "plan/gpu_pool.hpp"
#include "plan/matching.hpp"
#include "plan/mixed_gpus.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

using Kind = GpuRequest::Kind;

/// Returns the part of `pool` at the launcher's local rank, or nothing if the pool is too small for
/// all local ranks.
std::span<const VisibleGpu> gpus_by_launcher(const LauncherFacts& launcher, const GpuPool& pool,
                                             const Options& options) {
  const auto count = static_cast<std::size_t>(*options.gpus_per_rank);
  if (!launcher.local_rank || *launcher.local_rank < 0 ||
      launcher.local_rank >= launcher.local_size || pool.size() < count * *launcher.local_size) {
    return {};
  }
  return std::span(pool).subspan(count * *launcher.local_rank, count);
}

/// The state of one rank during GPU assignment.
struct GpuAssignment {
  const RankFacts& facts;
  const Options& options;
  RankPlan& plan;
  GpuRequest request;
  GpuPool pool{};
  GpuPool given{};
  /// The rank sees GPUs and asks for some, though its pool may have come out empty.
  bool wants_gpu = false;
  /// The launcher's processes on this host that are outside the job.
  int external_ranks = 0;

  [[nodiscard]] bool overflows() const { return wants_gpu && given.empty(); }
  [[nodiscard]] bool has_no_launcher() const {
    return facts.job_size == 1 && facts.launcher.name.empty();
  }
  /// Whether the rank chooses GPUs by its local rank under the launcher. That avoids the GPUs of
  /// processes outside the job, which cannot be asked but can follow the same rule.
  [[nodiscard]] bool uses_launcher_rank() const {
    return external_ranks > 0 && request.kind == Kind::automatic &&
           !gpus_by_launcher(facts.launcher, pool, options).empty();
  }
};

std::string joined_uuids(std::span<const VisibleGpu> gpus) {
  std::string text;
  for (const VisibleGpu& gpu : gpus) text += (text.empty() ? "" : ",") + gpu.device.uuid;
  return text;
}

/// Takes each GPU's free memory from the first rank that sees the GPU.
MemoryReading first_reading(std::span<const RankFacts> ranks) {
  MemoryReading reading{.tie_breaker = ranks.front().tie_breaker};
  for (const RankFacts& rank : ranks) {
    for (const GpuDevice& gpu : rank.gpu.devices) {
      reading.free_bytes.emplace(gpu.uuid, gpu.free_bytes);
      for (const GpuDevice& slice : gpu.slices)
        reading.free_bytes.emplace(slice.uuid, slice.free_bytes);
    }
  }
  return reading;
}

std::string reason_for_distinct_gpus(const GpuAssignment& rank) {
  if (rank.uses_launcher_rank())
    return "its local rank under the launcher, which started other ranks too";
  if (rank.has_no_launcher())
    return "no launcher, so it keeps " + counted(rank.given.size(), "GPU");
  return fmt::format("the first of its {} that no other rank needs",
                     counted(rank.pool.size(), "GPU"));
}

/// Gives as many ranks as possible GPUs of their own, and returns how many GPUs there are.
std::size_t assign_distinct_gpus(std::span<GpuAssignment> assignments) {
  std::map<std::string, int> item_of_uuid;
  std::vector<Claim> claims;
  for (const GpuAssignment& rank : assignments) {
    Claim& claim = claims.emplace_back(Claim{.choices = {}, .count = *rank.options.gpus_per_rank});
    for (const VisibleGpu& gpu : rank.pool) {
      claim.choices.push_back(
          item_of_uuid.emplace(gpu.device.uuid, item_of_uuid.size()).first->second);
    }
    if (rank.uses_launcher_rank()) {
      const auto own_gpus = gpus_by_launcher(rank.facts.launcher, rank.pool, rank.options);
      std::ranges::rotate(claim.choices,
                          claim.choices.begin() + (own_gpus.data() - rank.pool.data()));
    }
    if (rank.has_no_launcher() && rank.request.kind != Kind::emptiest) {
      claim.count = std::max(claim.count, static_cast<int>(rank.pool.size()));
    }
  }

  const auto matched_items = match_claims(claims, static_cast<int>(item_of_uuid.size()));
  for (std::size_t i = 0; i < assignments.size(); ++i) {
    GpuAssignment& rank = assignments[i];
    for (const VisibleGpu& gpu : rank.pool) {
      if (std::ranges::count(matched_items[i], item_of_uuid[gpu.device.uuid]) > 0)
        rank.given.push_back(gpu);
    }
    rank.plan.gpu.reason = reason_for_distinct_gpus(rank);
  }
  return item_of_uuid.size();
}

/// For ranks that have the same pool and too few GPUs in it. Consecutive ranks share a GPU.
void share_in_blocks(std::span<GpuAssignment* const> group) {
  GpuPool gpus;
  for (const GpuAssignment* rank : group)
    gpus.insert(gpus.end(), rank->given.begin(), rank->given.end());
  if (gpus.empty()) gpus = group.front()->pool;

  for (std::size_t i = 0; i < group.size(); ++i) {
    GpuAssignment& rank = *group[i];
    const auto count = static_cast<std::size_t>(*rank.options.gpus_per_rank);
    if (count > gpus.size()) continue;
    const std::size_t block = i * (gpus.size() / count) / group.size();
    const auto own_gpus = std::span(gpus).subspan(block * count, count);
    rank.given.assign(own_gpus.begin(), own_gpus.end());
    rank.plan.gpu.reason =
        fmt::format("{} share {}", counted(group.size(), "rank"), counted(gpus.size(), "GPU"));
  }
}

void share_gpus(std::span<GpuAssignment> assignments) {
  std::map<std::string, std::vector<GpuAssignment*>> by_pool;
  for (GpuAssignment& rank : assignments) {
    if (rank.options.gpu_overflow == GpuOverflow::share)
      by_pool[joined_uuids(rank.pool)].push_back(&rank);
  }
  for (const auto& [pool, group] : by_pool) {
    if (std::ranges::any_of(group, &GpuAssignment::overflows)) share_in_blocks(group);
  }

  std::set<std::string> taken;
  for (const GpuAssignment& rank : assignments) {
    for (const VisibleGpu& gpu : rank.given) {
      // Under MPS, the server is the one process on the card.
      if (taken.insert(gpu.device.uuid).second ||
          gpu.device.compute_mode != ComputeMode::exclusive || rank.facts.gpu.has_mps)
        continue;
      rank.plan.findings.errors.push_back(
          fmt::format("{} cannot be shared, since its compute mode is 'exclusive process' and no "
                      "MPS daemon was found; start fewer ranks, change the mode with nvidia-smi -c "
                      "DEFAULT, or start MPS and give its CUDA_MPS_PIPE_DIRECTORY to every rank",
                      gpu.device.uuid));
    }
  }
}

std::string describe_shortage(std::span<const GpuAssignment> assignments, const GpuAssignment& rank,
                              std::size_t gpus) {
  const int each = *rank.options.gpus_per_rank;
  return fmt::format(
      "this host has {}{} but {}{}",
      counted(std::ranges::count(assignments, true, &GpuAssignment::wants_gpu), "rank"),
      each > 1 ? fmt::format(" with gpus_per_rank={}", each) : "", counted(gpus, "GPU"),
      rank.request.kind == Kind::automatic ? "" : " under gpus=" + to_text(rank.request));
}

void apply_overflow_policy(std::span<GpuAssignment> assignments, std::size_t gpus) {
  const bool hides_host = std::ranges::any_of(assignments, [](const GpuAssignment& rank) {
    return rank.overflows() && rank.options.gpu_overflow == GpuOverflow::hide_host;
  });
  for (GpuAssignment& rank : assignments) {
    if (hides_host) rank.given.clear();
    if (!rank.overflows()) continue;

    const std::string shortage = rank.plan.gpu.reason = describe_shortage(assignments, rank, gpus);
    const bool could_share = std::ssize(rank.pool) >= *rank.options.gpus_per_rank;
    const std::string_view remedy = could_share
                                        ? "Start fewer ranks on it, or set gpu_overflow=share"
                                        : "Ask for fewer GPUs, or set gpus=none";
    if (hides_host || rank.options.gpu_overflow == GpuOverflow::hide_rank) {
      rank.plan.findings.warnings.push_back(
          fmt::format("{}, so {} on the CPU. {}", shortage,
                      hides_host ? "none of its ranks gets a GPU and all run"
                                 : "this rank gets no GPU and runs",
                      remedy));
    } else {
      rank.plan.findings.errors.push_back(fmt::format("{}. {}", shortage, remedy));
    }
  }
}

void warn_of_other_communicators(const GpuAssignment& rank, std::size_t gpus_assigned) {
  if (rank.external_ranks == 0 || rank.uses_launcher_rank()) return;
  // If the rank was restricted to no more GPUs than the job uses, those are probably the job's own.
  const GpuFacts& facts = rank.facts.gpu;
  if ((facts.inherited || facts.blocked > 0) && rank.pool.size() <= gpus_assigned) return;
  rank.plan.findings.warnings.push_back(fmt::format(
      "the launcher started {} on this host, outside this job's communicator, and any that "
      "use a GPU may get the same ones as this job. Name this job's GPUs with gpus",
      counted(rank.external_ranks, "other rank")));
}

void warn_of_assigned_gpus(std::span<GpuAssignment> assignments) {
  GpuPool assigned;
  for (const GpuAssignment& rank : assignments)
    assigned.insert(assigned.end(), rank.given.begin(), rank.given.end());
  for (GpuAssignment& rank : assignments) {
    if (rank.given.empty()) continue;
    std::vector<std::string>& warnings = rank.plan.findings.warnings;
    // A process without a launcher keeps its whole pool, but works on the first.
    const auto own_gpus =
        std::span(rank.given).first(rank.has_no_launcher() ? 1 : rank.given.size());
    for (const VisibleGpu& gpu : own_gpus) {
      if (gpu.device.faults.empty()) continue;
      warnings.push_back(
          fmt::format("NVML reports errors for {} ({}); check it with nvidia-smi, or leave it out "
                      "with gpus",
                      gpu.device.uuid, fmt::join(gpu.device.faults, "; ")));
    }
    // A user who lists the GPUs has chosen them on purpose.
    if (rank.request.kind == Kind::listed) continue;
    warn_of_other_communicators(rank, assigned.size());
    if (auto warning = mixed_gpus_warning(own_gpus, rank.pool, assigned, rank.facts.gpu))
      warnings.push_back(*std::move(warning));
  }
}

std::string why_size_is_unknown(const VisibleGpu& gpu) {
  if (!gpu.is_known) return "the card cannot be identified";
  return gpu.device.memory_problem.empty() ? "NVML reports 0 bytes" : gpu.device.memory_problem;
}

/// Turns the assignment into the rank's plan: its devices, CUDA_VISIBLE_DEVICES and memory limit.
void write_gpu_plan(const GpuAssignment& rank) {
  GpuPlan& plan = rank.plan.gpu;
  const bool hides = rank.given.empty() &&
                     (rank.request.kind == Kind::none || !visible_gpus(rank.facts.gpu).empty());
  const bool selects = rank.options.gpu_visibility == GpuVisibility::select;
  const bool narrows = !rank.given.empty() && !selects &&
                       (!rank.has_no_launcher() || rank.request.kind != Kind::automatic);
  plan.hides_all = hides;
  plan.visible_devices = hides || narrows ? joined_uuids(rank.given) : rank.facts.gpu.inherited;
  if (rank.given.empty() && !rank.wants_gpu) {
    plan.reason = rank.request.kind == Kind::none ? "gpus=none" : "no usable GPU is visible";
  }

  const MemoryLimit limit = *parse_memory_limit(*rank.options.gpu_memory_limit);
  if (!rank.given.empty() && rank.given.front().device.total_bytes == 0)
    plan.unknown_size = why_size_is_unknown(rank.given.front());
  for (const VisibleGpu& given : rank.given) {
    const auto& [gpu, is_known, ordinal] = given;
    const std::uint64_t limit_bytes = limit.bytes_of(gpu.total_bytes);
    plan.devices.push_back({.uuid = gpu.uuid,
                            .pci_bus_id = gpu.pci_bus_id,
                            .name = gpu.name,
                            .memory_bytes = gpu.total_bytes,
                            .memory_limit_bytes = limit_bytes,
                            .ordinal = narrows ? static_cast<int>(plan.devices.size()) : ordinal});
    if (gpu.total_bytes > 0 ? limit_bytes > gpu.total_bytes : limit.percent > 0) {
      rank.plan.findings.errors.push_back(fmt::format(
          "gpu_memory_limit is {}, but the GPU has {}; give a number of MiB that it has",
          to_text(limit),
          gpu.total_bytes > 0 ? fmt::format("{} MiB", gpu.total_bytes >> 20U)
                              : fmt::format("an unknown size ({})", why_size_is_unknown(given))));
    }
  }
}

}  // namespace

void plan_gpus(std::span<const RankFacts> ranks, std::span<const Options> options,
               std::span<RankPlan> plans) {
  if (ranks.empty()) return;
  const MemoryReading reading = first_reading(ranks);
  std::vector<GpuAssignment> assignments;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    GpuAssignment& rank = assignments.emplace_back(
        GpuAssignment{ranks[i], options[i], plans[i], gpu_request_of(options[i])});
    rank.pool = gpu_pool(rank.facts.gpu, rank.request, reading, rank.plan.findings);
    const bool all_too_full = rank.request.kind == Kind::free_enough &&
                              rank.plan.findings.errors.empty() &&
                              !visible_gpus(rank.facts.gpu).empty();
    rank.wants_gpu = !rank.pool.empty() || all_too_full;
    rank.external_ranks = ranks_outside_job(rank.facts, ranks);
  }

  const std::size_t gpus = assign_distinct_gpus(assignments);
  share_gpus(assignments);
  apply_overflow_policy(assignments, gpus);
  warn_of_assigned_gpus(assignments);
  for (const GpuAssignment& rank : assignments) write_gpu_plan(rank);
}

std::optional<std::string> early_visible_devices(const LauncherFacts& launcher,
                                                 const GpuFacts& facts, const Options& options) {
  const GpuRequest request = gpu_request_of(options);
  if (request.kind == Kind::none) return "";
  if (request.kind == Kind::emptiest || request.kind == Kind::free_enough ||
      options.gpu_visibility == GpuVisibility::select) {
    return std::nullopt;
  }

  Findings ignored;
  const GpuPool pool = gpu_pool(facts, request, {}, ignored);
  if (pool.empty()) return std::nullopt;
  if (launcher.name.empty()) {
    return request.kind == Kind::listed ? std::optional(joined_uuids(pool)) : std::nullopt;
  }
  const auto own_gpus = gpus_by_launcher(launcher, pool, options);
  return own_gpus.empty() ? std::nullopt : std::optional(joined_uuids(own_gpus));
}

}  // namespace distinit::detail
