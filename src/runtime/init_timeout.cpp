// Ends a start-up that exceeds `init_timeout`, and explains why. MPI is not usable yet, so each
// waiting rank publishes its arrival and its addresses in the launcher's PMIx store. At the
// deadline, one rank looks up who is missing and reports it. Under torchrun, rank 0's server knows.

#include "runtime/init_timeout.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "collective/stall_detector.hpp"
#include "facts/network.hpp"
#include "runtime/pmix_store.hpp"
#include "runtime/torch_launch.hpp"
#include "support/helper_thread.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

using namespace std::chrono_literals;

/// A rank publishes its arrival after waiting this long. Its own deadline would be too late, since
/// ranks start at different times and may have different deadlines.
constexpr Seconds publish_after = 2s;
/// A call of PMIx waits for a lock, which a stuck MPI_Init may hold for ever.
constexpr Seconds time_for_pmix = 3s;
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

/// Returns whether this rank is the first to report the time-out.
bool claim_report() {
  if (!pmix_lookup({reported_key}).empty()) return false;
  static_cast<void>(pmix_publish(reported_key, "yes"));
  return true;
}

std::string_view describe(StartupPhase phase) {
  if (phase == StartupPhase::gpu_driver) return "while listing the GPUs";
  if (phase == StartupPhase::mpi_init) return "in MPI_Init";
  return phase == StartupPhase::exchange ? "in the first exchange between ranks"
                                         : "while setting up GPUs and threads";
}

/// Retries until PMIx accepts the arrival or the time is up. Returns false if start-up has
/// finished.
bool publish_arrival(DeadlineThread& deadline, Seconds timeout, int rank) {
  std::future<bool> attempt;
  for (Seconds now = std::min(publish_after, timeout / 2); now < timeout; now += 250ms) {
    if (!deadline.sleep_until(now)) return false;
    if (attempt.valid() && attempt.wait_for(0s) != std::future_status::ready) continue;
    if (attempt.valid() && attempt.get()) break;
    attempt = start_detached([key = presence_key(rank)] {
      return pmix_publish(key, fmt::to_string(fmt::join(network_addresses(), ",")));
    });
  }
  return true;
}

/// Returns the likely causes of the time-out, or nothing if another rank reports it.
std::optional<std::string> find_causes(StartupPhase phase, const LauncherFacts& launcher) {
  if (phase == StartupPhase::gpu_driver)
    return "the driver does not answer. Try nvidia-smi on this host, or set gpus=none";
  if (const std::optional<TorchArrivals> arrivals = torch_arrivals()) {
    const std::string causes = likely_causes({.is_known = true, .missing = arrivals->missing});
    const bool has_other = !arrivals->missing.empty() && !arrivals->other_cause.empty();
    return has_other ? causes + ". " + arrivals->other_cause : causes;
  }
  std::future is_reporter = start_detached(claim_report);
  if (is_reporter.wait_for(time_for_pmix) == std::future_status::ready) {
    if (!is_reporter.get()) return std::nullopt;
    std::future causes =
        start_detached([launcher] { return likely_causes(look_up_arrivals(launcher)); });
    if (causes.wait_for(time_for_pmix) == std::future_status::ready) return causes.get();
  }
  return "the launcher does not answer. Probably a rank was stopped while it connected to the "
         "launcher, or the disk that holds TMPDIR is full";
}

}  // namespace

InitTimeout::InitTimeout(Seconds timeout, const RankFacts& facts, StartupPhase phase)
    : phase_(phase) {
  if (timeout <= 0s) return;
  thread_.emplace(
      [this, timeout, launcher = facts.launcher, host = facts.host](DeadlineThread& deadline) {
        const int rank = launcher.rank.value_or(0);
        // Higher ranks wait a little longer, so that the lowest waiting rank reports first.
        const Seconds end = std::max<Seconds>(timeout, publish_after + 1s) + 2 * report_delay(rank);
        if (!publish_arrival(deadline, timeout, rank) || !deadline.sleep_until(end)) return;
        if (const std::optional<std::string> causes = find_causes(phase_, launcher)) {
          end_stuck_process(fmt::format(
              "start-up timed out after {:g} s (init_timeout) {}: {}. (Seen from rank {} on {}.)",
              timeout.count(), describe(phase_), *causes, rank, host));
        }
        // The first exit ends the job, so give the reporting rank time to finish.
        std::this_thread::sleep_for(3s);
        end_stuck_process("");
      });
}

}  // namespace distinit::detail
