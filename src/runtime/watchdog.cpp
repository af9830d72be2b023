#include "runtime/watchdog.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include "facts/network.hpp"
#include "runtime/pmix_store.hpp"
#include "support/log.hpp"
#include "support/text.hpp"
#include "transport/mpi.hpp"

namespace distinit::detail {
namespace {

using namespace std::chrono_literals;

/// A rank that has waited this long publishes its arrival. Waiting for its own deadline would not
/// do: ranks start at different times, and may have different deadlines.
constexpr Seconds publish_after = 2s;
constexpr const char* reported_key = "distinit.reported";

std::string presence_key(int rank) { return fmt::format("distinit.here.{}", rank); }

struct Arrivals {
  /// Whether the launcher's PMIx server answered.
  bool is_known = false;
  std::vector<int> missing{};
  std::vector<std::string> clashing_addresses{};
};

Arrivals look_up_arrivals(const LauncherFacts& launcher) {
  std::vector<std::string> keys(launcher.size.value_or(0));
  for (int rank = 0; rank < std::ssize(keys); ++rank) keys[rank] = presence_key(rank);
  const PmixValues values = pmix_lookup(keys);

  const std::vector<std::string> own = network_addresses();
  Arrivals arrivals{.is_known = values.contains(presence_key(launcher.rank.value_or(0)))};
  std::set<std::string> clashes;
  for (int rank = 0; arrivals.is_known && rank < std::ssize(keys); ++rank) {
    const auto value = values.find(keys[rank]);
    if (value == values.end()) {
      arrivals.missing.push_back(rank);
      continue;
    }
    const auto parts = split(value->second, ',');
    for (std::string& clash :
         clashing_addresses(own, std::vector<std::string>(parts.begin(), parts.end()))) {
      clashes.insert(std::move(clash));
    }
  }
  arrivals.clashing_addresses.assign(clashes.begin(), clashes.end());
  return arrivals;
}

std::string likely_causes(const Arrivals& arrivals) {
  if (!arrivals.missing.empty()) {
    return fmt::format(
        "{} {} never reached dist_init(): ended early, stuck before it, or cut off. For a slow "
        "start, raise init_timeout",
        arrivals.missing.size() == 1 ? "rank" : "ranks", format_ranges(arrivals.missing));
  }
  if (!arrivals.clashing_addresses.empty()) {
    return fmt::format(
        "all ranks arrived, but several hosts have the address of {}, so MPI cannot connect them: "
        "{}",
        fmt::join(arrivals.clashing_addresses, " and "), how_to_avoid(arrivals.clashing_addresses));
  }
  std::string causes = arrivals.is_known
                           ? "all ranks arrived, so probably a firewall or a wrong interface "
                             "blocks traffic between hosts, or a rank is stopped"
                           : "the launcher cannot tell which ranks are missing. Probably one ended "
                             "or is stuck before dist_init(), or hosts cannot reach each other";
  if (const auto bridges = container_bridges(network_addresses()); !bridges.empty()) {
    causes += fmt::format(". This host has {}, as others may: {}", fmt::join(bridges, " and "),
                          how_to_avoid(bridges));
  }
  return causes;
}

std::string_view describe(Phase phase) {
  if (phase == Phase::gpu_driver) return "while listing the GPUs";
  if (phase == Phase::mpi_init) return "in MPI_Init";
  return phase == Phase::exchange ? "in the first exchange between ranks"
                                  : "while setting up GPUs and threads";
}

}  // namespace

Watchdog::Watchdog(Seconds timeout, const RankFacts& facts, Phase phase)
    : timeout_(timeout), launcher_(facts.launcher), host_(facts.host), phase_(phase) {
  if (timeout > 0s) thread_ = std::thread([this] { watch(); });
}

Watchdog::~Watchdog() {
  {
    const std::scoped_lock lock(mutex_);
    is_over_ = true;
  }
  woken_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Watchdog::watch() {
  const int rank = launcher_.rank.value_or(0);
  Seconds now = std::min(publish_after, timeout_ / 2);
  for (bool has_published = false; !has_published && now < timeout_; now += 250ms) {
    if (!sleep_until(now)) return;
    has_published =
        pmix_publish(presence_key(rank), fmt::to_string(fmt::join(network_addresses(), ",")));
  }

  const Seconds deadline = std::max<Seconds>(timeout_, publish_after + 1s) + 2 * report_delay(rank);
  if (!sleep_until(deadline)) return;
  if (pmix_lookup({reported_key}).empty()) {
    static_cast<void>(pmix_publish(reported_key, "yes"));
    const std::string causes =
        phase_ == Phase::gpu_driver
            ? "the driver does not answer. Try nvidia-smi on this host, or set gpus=none"
            : likely_causes(look_up_arrivals(launcher_));
    log_verbatim(LogLevel::error,
                 fmt::format("start-up timed out after {:g} s {}: {}. (Seen from rank {} on {}.)",
                             timeout_.count(), describe(phase_), causes, rank, host_));
  } else {
    // The first exit ends the job, so give the reporting rank time to finish.
    std::this_thread::sleep_for(3s);
  }
  remove_mpi_segments();
  // MPI_Abort crashes or loses the status while MPI_Init is under way.
  _exit(1);
}

bool Watchdog::sleep_until(Seconds since_start) {
  std::unique_lock lock(mutex_);
  const auto time = start_ + std::chrono::duration_cast<Clock::duration>(since_start);
  for (Clock::time_point now = clock_.now(); !is_over_ && now < time; now = clock_.now()) {
    woken_.wait_for(lock, std::min<Clock::duration>(time - now, RunningClock::longest_step / 2));
  }
  return !is_over_;
}

}  // namespace distinit::detail
