// distinit-bench times distinit against a peer, which is another way to do the same work, such as
// MPI_Allreduce. It prints both times and their ratio.

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <distinit/distinit.hpp>
#include <map>
#include <nlohmann/json.hpp>
#include <thread>

#include "bench/race.hpp"
#include "facts/processor.hpp"
#include "transport/mpi.hpp"

namespace distinit::bench {
namespace {

struct Request {
  std::vector<std::string> benchmarks{"allreduce", "tree", "shards"};
  std::vector<std::string> commands;
  std::string marker;
  int rounds = 15;
  double gigabits = 1;
  bool json = false;
};

/// Such as "1.25 ms ±3%": the median, and half the interquartile range as a share of it. Empty for
/// a row without times, as those of the benchmark `traffic` are.
std::string time_text(const Summary& time) {
  const double seconds = time.median;
  if (seconds == 0) return "";
  const auto [value, unit] =
      seconds < 1e-3 ? std::pair(seconds * 1e6, "us") : std::pair(seconds * 1e3, "ms");
  return fmt::format("{:8.2f} {} {:>5}", value, unit, fmt::format("±{:.0f}%", 50 * time.spread));
}

void print_table(const std::vector<Row>& rows, int ranks, int hosts) {
  fmt::print("ranks {}, hosts {}, {}, {} CPUs, {}\n", ranks, hosts, detail::processor_model(),
             std::thread::hardware_concurrency(), detail::mpi_name());
  fmt::print("{:>17}  {:>17}  {:>6}  {}\n", "OURS", "PEER", "RATIO", "WORK");
  for (const Row& row : rows) {
    const bool has_peer = !row.peer.empty();
    fmt::print(
        "{:17}  {:17}  {:>6}  {}{}{}\n", time_text(row.ours), has_peer ? time_text(row.theirs) : "",
        has_peer ? fmt::format("{:.3f}", row.ratio) : "", row.work,
        has_peer ? ", compared with " + row.peer : "",
        row.extra_mib > 0 ? fmt::format("; peak memory grew by {:.1f} MiB", row.extra_mib) : "");
  }
}

void print_json(const std::vector<Row>& rows, int ranks, int hosts) {
  using Json = nlohmann::ordered_json;
  Json document{{"format", 1},
                {"ranks", ranks},
                {"hosts", hosts},
                {"cpu", detail::processor_model()},
                {"mpi", detail::mpi_name()}};
  for (const Row& row : rows) {
    Json entry{{"work", row.work}, {"seconds", row.ours.median}, {"spread", row.ours.spread}};
    if (!row.peer.empty()) {
      entry.update({{"peer", row.peer},
                    {"peer_seconds", row.theirs.median},
                    {"peer_spread", row.theirs.spread},
                    {"ratio", row.ratio}});
    }
    if (row.extra_mib > 0) entry["extra_mib"] = row.extra_mib;
    document["rows"].push_back(std::move(entry));
  }
  fmt::print("{}\n", document.dump(2, ' ', false, Json::error_handler_t::replace));
}

int run_benchmarks(int argc, char** argv) {
  Request request;
  const std::map<std::string, std::function<std::vector<Row>(int)>> benchmarks{
      {"allreduce", allreduce_rows},
      {"link", [&](int rounds) { return link_rows(rounds, request.gigabits); }},
      {"tree", tree_rows},
      {"shards", shard_rows},
      {"groups", group_rows},
      {"memory", memory_rows},
      {"serial", serial_rows},
      {"scale", scale_rows},
      {"traffic", traffic_rows}};
  CLI::App app("Runs distinit and a peer in turn, checks both, and prints medians and ratios.",
               "distinit-bench");
  app.set_version_flag("--version", fmt::format("distinit-bench {}", version()));
  app.add_option("BENCHMARK", request.benchmarks,
                 "Which benchmarks to run. Under a launcher:\n"
                 "allreduce: allreduce_sum of three sizes\n"
                 "link: a sum between hosts, compared with the links' rate\n"
                 "tree: TreeSum of 8 and 24 leaves\n"
                 "shards: allgather and reduce_scatter_sum\n"
                 "groups: the cost of splitting off a group of ranks\n"
                 "memory: the peak memory of a large sum\n"
                 "Without a launcher:\n"
                 "serial: fingerprints, exact sums and random draws\n"
                 "scale: planning for up to a million ranks\n"
                 "traffic: the bytes on the busiest link, computed and not timed")
      ->check(CLI::IsMember(benchmarks))
      ->capture_default_str();
  app.add_option("--commands", request.commands,
                 "Instead, race two shell commands: ours, then the peer")
      ->expected(2);
  app.add_option("--milliseconds-after", request.marker,
                 "Take the commands' times from after this text in their output");
  app.add_option("--rounds", request.rounds, "Runs of each side")
      ->check(CLI::Range(1, 100000))
      ->capture_default_str();
  app.add_option("--gigabits", request.gigabits,
                 "The rate of the hosts' links in Gbit/s, for the benchmark link")
      ->check(CLI::PositiveNumber)
      ->capture_default_str();
  app.add_flag("--json", request.json, "Print one JSON document");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }

  const auto print = request.json ? print_json : print_table;
  // Do this before dist_init(), since the commands may start MPI jobs, which an MPI process cannot
  // do.
  if (!request.commands.empty()) {
    print({command_row(request.rounds, request.commands[0], request.commands[1], request.marker)},
          /*ranks=*/1, /*hosts=*/1);
    return 0;
  }
  const Context& dist = dist_init({.seed = 1, .gpus = "none", .intra_op_threads = 1});
  std::vector<Row> rows;
  for (const std::string& name : request.benchmarks)
    std::ranges::move(benchmarks.at(name)(request.rounds), std::back_inserter(rows));
  if (dist.rank() == 0) print(rows, dist.size(), dist.node_count());
  return 0;
}

}  // namespace
}  // namespace distinit::bench

int main(int argc, char** argv) {
  try {
    return distinit::bench::run_benchmarks(argc, argv);
  } catch (const std::exception& error) {
    return distinit::report_failure(error);
  }
}
