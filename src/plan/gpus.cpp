#include "plan/gpus.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "plan/gpu_pool.hpp"
#include "plan/matching.hpp"
#include "plan/unlike_gpus.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

using Kind = GpuRequest::Kind;

/// The part of `pool` for the launcher's local rank, if it has enough for all of the host's.
std::span<const VisibleGpu> gpus_by_launcher(const LauncherFacts& launcher, const GpuPool& pool,
                                             const Options& options) {
  const auto count = static_cast<std::size_t>(*options.gpus_per_rank);
  if (!launcher.local_rank || *launcher.local_rank < 0 ||
      launcher.local_rank >= launcher.local_size || pool.size() < count * *launcher.local_size) {
    return {};
  }
  return std::span(pool).subspan(count * *launcher.local_rank, count);
}

/// One rank while the GPUs are dealt out.
struct Seat {
  const RankFacts& facts;
  const Options& options;
  RankPlan& plan;
  GpuRequest request;
  GpuPool pool{};
  GpuPool given{};
  /// It sees GPUs and asks for some, though its pool may have come out empty.
  bool wants_gpu = false;
  /// The launcher's processes on this host that are outside the job.
  int outsiders = 0;

  [[nodiscard]] bool overflows() const { return wants_gpu && given.empty(); }
  [[nodiscard]] bool has_no_launcher() const {
    return facts.job_size == 1 && facts.launcher.name.empty();
  }
  /// Ranks of other communicators cannot be asked, but they too know their place on the host.
  [[nodiscard]] bool goes_by_launcher() const {
    return outsiders > 0 && request.kind == Kind::automatic &&
           !gpus_by_launcher(facts.launcher, pool, options).empty();
  }
};

std::string joined_uuids(std::span<const VisibleGpu> gpus) {
  std::string text;
  for (const VisibleGpu& gpu : gpus) text += (text.empty() ? "" : ",") + gpu.device.uuid;
  return text;
}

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

/// Gives as many ranks as possible GPUs of their own, and returns how many GPUs there are.
std::size_t deal_distinct_gpus(std::span<Seat> seats) {
  std::map<std::string, int> number_of;
  std::vector<Claim> claims;
  for (const Seat& seat : seats) {
    Claim& claim = claims.emplace_back(Claim{{}, *seat.options.gpus_per_rank});
    for (const VisibleGpu& gpu : seat.pool) {
      claim.choices.push_back(number_of.emplace(gpu.device.uuid, number_of.size()).first->second);
    }
    if (seat.goes_by_launcher()) {
      const auto own = gpus_by_launcher(seat.facts.launcher, seat.pool, seat.options);
      std::ranges::rotate(claim.choices, claim.choices.begin() + (own.data() - seat.pool.data()));
    }
    if (seat.has_no_launcher() && seat.request.kind != Kind::emptiest) {
      claim.count = std::max(claim.count, static_cast<int>(seat.pool.size()));
    }
  }

  const auto numbers = match_claims(claims, static_cast<int>(number_of.size()));
  for (std::size_t i = 0; i < seats.size(); ++i) {
    for (const VisibleGpu& gpu : seats[i].pool) {
      if (std::ranges::count(numbers[i], number_of[gpu.device.uuid]) > 0)
        seats[i].given.push_back(gpu);
    }
    const std::size_t pool_size = seats[i].pool.size();
    seats[i].plan.gpu.reason =
        seats[i].has_no_launcher()
            ? fmt::format("no launcher, so it keeps {}", counted(seats[i].given.size(), "GPU"))
            : fmt::format("the first of its {} that no other rank needs",
                          counted(pool_size, "GPU"));
    if (seats[i].goes_by_launcher()) {
      seats[i].plan.gpu.reason = "its local rank under the launcher, which started other ranks too";
    }
  }
  return number_of.size();
}

/// Deals afresh, in blocks, to ranks that have one pool and too few GPUs in it.
void share_in_blocks(std::span<Seat* const> group) {
  GpuPool gpus;
  for (const Seat* seat : group) gpus.insert(gpus.end(), seat->given.begin(), seat->given.end());
  if (gpus.empty()) gpus = group.front()->pool;

  for (std::size_t i = 0; i < group.size(); ++i) {
    Seat& seat = *group[i];
    const auto count = static_cast<std::size_t>(*seat.options.gpus_per_rank);
    if (count > gpus.size()) continue;
    const std::size_t block = i * (gpus.size() / count) / group.size();
    const auto own = std::span(gpus).subspan(block * count, count);
    seat.given.assign(own.begin(), own.end());
    seat.plan.gpu.reason =
        fmt::format("{} share {}", counted(group.size(), "rank"), counted(gpus.size(), "GPU"));
  }
}

void share_gpus(std::span<Seat> seats) {
  std::map<std::string, std::vector<Seat*>> by_pool;
  for (Seat& seat : seats) {
    if (seat.options.gpu_overflow == GpuOverflow::share)
      by_pool[joined_uuids(seat.pool)].push_back(&seat);
  }
  for (const auto& [pool, group] : by_pool) {
    if (std::ranges::any_of(group, &Seat::overflows)) share_in_blocks(group);
  }

  std::set<std::string> taken;
  for (const Seat& seat : seats) {
    for (const VisibleGpu& gpu : seat.given) {
      // Under MPS, the server is the one process on the card.
      if (taken.insert(gpu.device.uuid).second ||
          gpu.device.compute_mode != ComputeMode::exclusive || seat.facts.gpu.has_mps)
        continue;
      seat.plan.findings.errors.push_back(fmt::format(
          "{} cannot be shared, since its compute mode is 'exclusive process' and no "
          "MPS daemon was found; start fewer ranks, open it with nvidia-smi -c DEFAULT, "
          "or start MPS and give its CUDA_MPS_PIPE_DIRECTORY to every rank",
          gpu.device.uuid));
    }
  }
}

std::string describe_shortage(std::span<const Seat> seats, const Seat& seat, std::size_t gpus) {
  const int each = *seat.options.gpus_per_rank;
  return fmt::format(
      "this host has {}{} but {}{}",
      counted(std::ranges::count(seats, true, &Seat::wants_gpu), "rank"),
      each > 1 ? fmt::format(" with gpus_per_rank={}", each) : "", counted(gpus, "GPU"),
      seat.request.kind == Kind::automatic ? "" : " under gpus=" + to_text(seat.request));
}

void settle_overflow(std::span<Seat> seats, std::size_t gpus) {
  const bool hides_host = std::ranges::any_of(seats, [](const Seat& seat) {
    return seat.overflows() && seat.options.gpu_overflow == GpuOverflow::hide_host;
  });
  for (Seat& seat : seats) {
    if (hides_host) seat.given.clear();
    if (!seat.overflows()) continue;

    const std::string shortage = seat.plan.gpu.reason = describe_shortage(seats, seat, gpus);
    const bool could_share = std::ssize(seat.pool) >= *seat.options.gpus_per_rank;
    const std::string_view remedy = could_share
                                        ? "Start fewer ranks on it, or set gpu_overflow=share"
                                        : "Ask for fewer GPUs, or set gpus=none";
    if (hides_host || seat.options.gpu_overflow == GpuOverflow::hide_rank) {
      seat.plan.findings.warnings.push_back(
          fmt::format("{}, so {} on the CPU. {}", shortage,
                      hides_host ? "none of its ranks gets a GPU and all run"
                                 : "this rank gets no GPU and runs",
                      remedy));
    } else {
      seat.plan.findings.errors.push_back(fmt::format("{}. {}", shortage, remedy));
    }
  }
}

void warn_of_other_communicators(const Seat& seat, std::size_t gpus_dealt) {
  if (seat.outsiders == 0 || seat.goes_by_launcher()) return;
  // A list with no GPU to spare was probably made for this job alone.
  const GpuFacts& facts = seat.facts.gpu;
  if ((facts.inherited || facts.blocked > 0) && seat.pool.size() <= gpus_dealt) return;
  seat.plan.findings.warnings.push_back(fmt::format(
      "the launcher started {} on this host, outside this job's communicator, and any that "
      "use a GPU may get the same ones as this job. Name this job's GPUs with gpus",
      counted(seat.outsiders, "other rank")));
}

void warn_of_dealt_gpus(std::span<Seat> seats) {
  GpuPool dealt;
  for (const Seat& seat : seats) dealt.insert(dealt.end(), seat.given.begin(), seat.given.end());
  for (Seat& seat : seats) {
    if (seat.given.empty()) continue;
    std::vector<std::string>& warnings = seat.plan.findings.warnings;
    // A process without a launcher keeps its whole pool, but works on the first.
    const auto own = std::span(seat.given).first(seat.has_no_launcher() ? 1 : seat.given.size());
    for (const VisibleGpu& gpu : own) {
      if (gpu.device.faults.empty()) continue;
      warnings.push_back(
          fmt::format("NVML reports errors for {} ({}); check it with nvidia-smi, or leave it out "
                      "with gpus",
                      gpu.device.uuid, fmt::join(gpu.device.faults, "; ")));
    }
    // Whoever names the GPUs has chosen them.
    if (seat.request.kind == Kind::listed) continue;
    warn_of_other_communicators(seat, dealt.size());
    if (auto warning = unlike_gpus_warning(own, seat.pool, dealt, seat.facts.gpu))
      warnings.push_back(*std::move(warning));
  }
}

std::string why_size_is_unknown(const VisibleGpu& gpu) {
  if (!gpu.is_known) return "the card cannot be identified";
  return gpu.device.memory_problem.empty() ? "NVML reports 0 bytes" : gpu.device.memory_problem;
}

void write_gpu_plan(const Seat& seat) {
  GpuPlan& plan = seat.plan.gpu;
  const bool hides = seat.given.empty() &&
                     (seat.request.kind == Kind::none || !visible_gpus(seat.facts.gpu).empty());
  const bool selects = seat.options.gpu_visibility == GpuVisibility::select;
  const bool narrows = !seat.given.empty() && !selects &&
                       (!seat.has_no_launcher() || seat.request.kind != Kind::automatic);
  plan.hides_all = hides;
  plan.visible_devices = hides || narrows ? joined_uuids(seat.given) : seat.facts.gpu.inherited;
  if (seat.given.empty() && !seat.wants_gpu) {
    plan.reason = seat.request.kind == Kind::none ? "gpus=none" : "no usable GPU is visible";
  }

  const MemoryLimit limit = *parse_memory_limit(*seat.options.gpu_memory_limit);
  if (!seat.given.empty() && seat.given.front().device.total_bytes == 0)
    plan.unknown_size = why_size_is_unknown(seat.given.front());
  for (const VisibleGpu& given : seat.given) {
    const auto& [gpu, is_known, ordinal] = given;
    const std::uint64_t limit_bytes = limit.bytes_of(gpu.total_bytes);
    plan.devices.push_back({.uuid = gpu.uuid,
                            .pci_bus_id = gpu.pci_bus_id,
                            .name = gpu.name,
                            .memory_bytes = gpu.total_bytes,
                            .memory_limit_bytes = limit_bytes,
                            .ordinal = narrows ? static_cast<int>(plan.devices.size()) : ordinal});
    if (gpu.total_bytes > 0 ? limit_bytes > gpu.total_bytes : limit.percent > 0) {
      seat.plan.findings.errors.push_back(fmt::format(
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
  std::vector<Seat> seats;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    Seat& seat = seats.emplace_back(
        Seat{ranks[i], options[i], plans[i], *parse_gpu_request(*options[i].gpus)});
    seat.pool = gpu_pool(seat.facts.gpu, seat.request, reading, seat.plan.findings);
    const bool all_too_full = seat.request.kind == Kind::free_enough &&
                              seat.plan.findings.errors.empty() &&
                              !visible_gpus(seat.facts.gpu).empty();
    seat.wants_gpu = !seat.pool.empty() || all_too_full;
    seat.outsiders = ranks_outside_job(seat.facts, ranks);
  }

  const std::size_t gpus = deal_distinct_gpus(seats);
  share_gpus(seats);
  settle_overflow(seats, gpus);
  warn_of_dealt_gpus(seats);
  for (const Seat& seat : seats) write_gpu_plan(seat);
}

std::optional<std::string> early_visible_devices(const LauncherFacts& launcher,
                                                 const GpuFacts& facts, const Options& options) {
  const GpuRequest request = *parse_gpu_request(*options.gpus);
  if (request.kind == Kind::none) return "";
  if (request.kind == Kind::emptiest || request.kind == Kind::free_enough ||
      options.gpu_visibility == GpuVisibility::select) {
    return std::nullopt;
  }

  Findings told_later;
  const GpuPool pool = gpu_pool(facts, request, {}, told_later);
  if (pool.empty()) return std::nullopt;
  if (launcher.name.empty()) {
    return request.kind == Kind::listed ? std::optional(joined_uuids(pool)) : std::nullopt;
  }
  const auto own = gpus_by_launcher(launcher, pool, options);
  return own.empty() ? std::nullopt : std::optional(joined_uuids(own));
}

}  // namespace distinit::detail
