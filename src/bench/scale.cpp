// Benchmarks for very large jobs, computed without running one: the time to plan and schedule, and
// the traffic on the busiest link.

#include <fmt/format.h>

#include <numeric>

#include "bench/race.hpp"
#include "collective/butterfly.hpp"
#include "plan/plan.hpp"
#include "reduce/traffic.hpp"
#include "support/mix.hpp"

namespace distinit::bench {
namespace {

using namespace detail;

constexpr int ranks_per_host = 8;

std::vector<RankFacts> first_host_of(int ranks) {
  RankFacts facts{.job_size = ranks};
  facts.cpu.cpus.resize(128);
  std::iota(facts.cpu.cpus.begin(), facts.cpu.cpus.end(), 0);
  facts.cpu.cores = facts.cpu.cpus;
  for (int gpu = 0; gpu < ranks_per_host; ++gpu)
    facts.gpu.devices.push_back({.uuid = fmt::format("GPU-{}", gpu)});
  std::vector<RankFacts> host(ranks_per_host, facts);
  for (int rank = 0; rank < ranks_per_host; ++rank) host[rank].rank = rank;
  return host;
}

void plan_and_schedule(int ranks) {
  std::vector<int> host_of(ranks);
  std::vector<std::vector<std::uint64_t>> gpus_by_host(ranks / ranks_per_host);
  for (int rank = 0; rank < ranks; ++rank) {
    host_of[rank] = rank / ranks_per_host;
    gpus_by_host[host_of[rank]].push_back(mixed(rank));
  }
  require(machines_of(gpus_by_host).back() == host_of.back(), "finding the machines");
  require(plan_machine(first_host_of(ranks)).back().gpu.devices.size() == 1, "planning");
  require(butterfly_rounds(ranks, /*rank=*/0).front().source == 1, "the opening exchange");
  for (const int leaves : {ranks, 3 * ranks + 1}) {
    require(make_schedule(leaves, ranks, /*rank=*/0, host_of).back().additions.size() == 1,
            "the schedule");
  }
}

/// Returns the traffic of the busiest host in its busier direction, as a multiple of the buffer's
/// size.
double busiest_link(int hosts, int leaves) {
  std::vector<int> host_of(std::size_t{ranks_per_host} * hosts);
  const auto ranks = static_cast<int>(host_of.size());
  for (int rank = 0; rank < ranks; ++rank) host_of[rank] = rank / ranks_per_host;
  std::vector<Traffic> links(hosts);
  double busiest = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const Traffic own =
        traffic_of(make_schedule(leaves, ranks, rank, host_of, Swap::where_possible),
                   [&](int peer) { return host_of[peer] != host_of[rank]; });
    Traffic& link = links[host_of[rank]];
    busiest = std::max({busiest, link.sent += own.sent, link.received += own.received});
  }
  return busiest;
}

}  // namespace

std::vector<Row> traffic_rows(int /*rounds*/) {
  std::vector<Row> rows;
  for (const int hosts : {8, 24, 64, 100, 256, 1024}) {
    const int ranks = hosts * ranks_per_host;
    // What a ring allreduce sends over each link, as a multiple of the buffer's size.
    const double ring = 2.0 * (hosts - 1) / hosts;
    for (const int leaves : {ranks, 4 * ranks, 3 * ranks, 7 * ranks, 4 * ranks + 1}) {
      rows.push_back(
          {.work = fmt::format("bytes on the busiest link of {} hosts, {} ranks, {} leaves", hosts,
                               ranks, leaves),
           .peer = "a ring's",
           .ratio = busiest_link(hosts, leaves) / ring});
    }
  }
  return rows;
}

std::vector<Row> scale_rows(int rounds) {
  std::vector<Row> rows;
  for (const int ranks : {100'000, 1'000'000}) {
    const double extra_mib = extra_mib_of([&] { plan_and_schedule(ranks); });
    rows.push_back(race(
        fmt::format("plan and two schedules for {} ranks", ranks), "the same for a tenth as many",
        rounds, [&] { return seconds_of([&] { plan_and_schedule(ranks); }); },
        [&] { return seconds_of([&] { plan_and_schedule(ranks / 10); }); }));
    rows.back().extra_mib = extra_mib;
  }
  return rows;
}

}  // namespace distinit::bench
