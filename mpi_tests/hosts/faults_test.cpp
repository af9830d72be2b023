#include <fmt/format.h>

#include <future>
#include <thread>

#include "hosts/fault_table.hpp"
#include "support/rank_lines.hpp"
#include "support/scratch.hpp"

namespace distinit::test {
namespace {

/// Runs programs/faults.cpp on simulated hosts, so that even one host has a /dev/shm of its own.
Outcome run_faults(std::string layout, const Words& arguments, const Words& wrapper = {},
                   const Words& variables = {}) {
  skip_without_hosts();
  std::ranges::replace(layout, '+', ',');
  return run(Words{source_path("scripts/on-hosts"), layout} + wrapper +
                 Words{test_program("faults")} + arguments,
             Words{"MPIRUN=" + source_path("mpi_tests/hosts/watch-job"),
                   "LAUNCHER=" + launcher_program()} +
                 variables,
             std::chrono::seconds(120));
}

Outcome run_case(const FaultCase& test) {
  return run_faults(test.layout, arguments_for(test), {},
                    {test.fault == "cut-off" ? "PATIENCE=1" : "PATIENCE=20"});
}

/// The launcher may see a death before we do, and names the rank in its own words.
bool launcher_names_rank(const FaultCase& test, const Outcome& job) {
  // MPICH's names only a process.
  if (!is_open_mpi()) return occurrences(job.out, "BAD TERMINATION") > 0;
  const auto says = [&](const std::string& words) { return occurrences(job.err, words) > 0; };
  return says(fmt::format("process rank {} with PID", test.victim)) ||
         says(fmt::format(",1],{}]\n  Exit code", test.victim)) ||
         says(fmt::format("@1,{}]\n   Exit code", test.victim));
}

void check_case(const FaultCase& test, const Outcome& job) {
  INFO(test.fault << " on rank " << test.victim << " of " << test.layout << ": " << job);
  CHECK(!job.timed_out);
  CHECK(job.status != 0);
  CHECK(std::stoi(column(job, "lived")) <= fault_timeout_seconds + 10);
  CHECK(occurrences(job.out, "wrong value") + occurrences(job.out, "trained") == 0);
  if (test.fault != "cut-off") CHECK(column(job, "outlived").empty());
  // MPICH's launcher leaves MPICH's memory on a host whose ranks it has killed.
  const std::string left = column(job, "left");
  CHECK(occurrences(left, ",") == occurrences(left, "mpich_shm_"));

  const bool launcher_may_know = test.fault.starts_with("exit") || test.fault == "sigkill";
  if (launcher_may_know && launcher_names_rank(test, job)) return;
  // Open MPI 5 aborts at a closed socket, past our error handler, and names the rank that saw it.
  if (test.fault == "sigkill" && occurrences(job.err, "occurred in Socket closed") > 0) return;
  // Before MPI runs, ranks learn of each other's reports only through Open MPI's launcher.
  const std::size_t errors = occurrences(job.err, "distinit: error");
  REQUIRE((errors == 1 || (errors > 1 && is_before_start(test.fault) && !is_open_mpi())));
  const bool cannot_tell = is_before_start(test.fault) && !is_open_mpi();
  for (const std::string& words :
       cannot_tell ? Words{"in MPI_Init", "cannot tell"} : expected_words(test))
    CHECK_THAT(job.err.substr(job.err.find("distinit: error")), contains(words));
}

void check_cases(std::vector<FaultCase> cases) {
  for (FaultCase& test : cases) {
    // MPICH's launcher lets other hosts' ranks work on until their next call.
    if (test.fault == "throw-while-others-work" && !is_open_mpi()) test.layout = "6";
  }
  run_side_by_side(cases, run_case, check_case);
}

TEST_CASE("each fault ends the job and names the rank") {
  std::vector<FaultCase> cases;
  for (const std::string& fault : all_faults) {
    cases.push_back({fault, cases.size() % 2 == 0 ? "3+1+2" : "6", cases.size() % 3 == 0 ? 0 : 4});
  }
  check_cases(cases);
}

TEST_CASE("the whole table of faults", "[long]") { check_cases(whole_fault_table()); }

TEST_CASE("an address that every host has is named, with the setting that avoids it") {
  if (!is_open_mpi()) skip("the setting is Open MPI's");
  const Words add_bridge{"sh", "-c",
                         "ip link add docker0 type bridge; ip addr add 172.17.0.1/16 dev docker0; "
                         "ip link set docker0 up; exec \"$@\"",
                         "sh"};
  const Outcome job = run_faults("1+1", {"none", "0", "--init-timeout", "5"}, add_bridge);
  INFO(job);
  CHECK(job.status != 0);
  CHECK_THAT(job.err,
             contains("docker0 172.17.0.1") && contains("--mca btl_tcp_if_exclude lo,docker0"));
  CHECK(run_faults("1+1", {"none", "0"},
                   Words{"--mca", "btl_tcp_if_exclude", "lo,docker0"} + add_bridge)
            .status == 0);
}

TEST_CASE("a full disk under the trace ends every rank, and names rank 0") {
  const ScratchFolder folder;
  const Words fill_disk{
      "sh", "-c",
      R"(mount -t tmpfs -o size=4k full "$0" 2>&-; head -c 4096 /dev/zero >"$0/fill"; exec "$@")",
      folder.path()};
  const Outcome job =
      run_faults(GENERATE("6", "3+1+2"), {"none", "0", "--trace", folder.path()}, fill_disk);
  INFO(job);
  CHECK(job.status != 0);
  CHECK(occurrences(job.err, "distinit: error") == 1);
  CHECK_THAT(job.err, contains("rank 0 (node0)") && contains("No space left"));
  CHECK(column(job, "left") == "-");
}

TEST_CASE("slow ranks that arrive in time are no error") {
  skip_without_hosts();
  auto slow = std::async(std::launch::async, [] {
    return run_faults("2+1", {"slow", "1", "--collective-timeout", "10"});
  });
  auto late = std::async(std::launch::async, [] { return run_faults("2+1", {"late-start", "2"}); });
  const Outcome evaluating = run_faults("2+1", {"evaluate", "0", "--collective-timeout", "3"});
  for (const auto& [job, warnings] : {std::pair(evaluating, 1U), std::pair(late.get(), 0U)}) {
    INFO(job);
    CHECK(job.status == 0);
    CHECK(occurrences(job.err, "distinit: ") == warnings);
    CHECK(occurrences(job.err, "distinit: warning") == warnings);
  }
  const Outcome job = slow.get();
  INFO(job);
  CHECK(job.status == 0);
  CHECK(occurrences(job.err, "distinit: ") == 1);
  CHECK_THAT(job.err, contains("warning: allreduce_sum") && contains("for rank 1 (node0)"));
}

TEST_CASE("an exception on every rank is one message") {
  const Outcome job = run_faults("3+1+2", {"throw", "all"});
  INFO(job);
  CHECK(job.status == 1);
  CHECK(occurrences(job.err, "out of data") == 1);
  CHECK_THAT(job.err, contains("ranks 0-5 (node0, node1, node2): uncaught exception"));
}

TEST_CASE("64 ranks on 8 hosts raise no false alarm, and a fault among them is one message",
          "[long]") {
  const std::string layout = "8+8+8+8+8+8+8+8";
  const Outcome healthy = run_faults(layout, {"none", "0"});
  INFO(healthy);
  CHECK(healthy.status == 0);
  CHECK(occurrences(healthy.err, "distinit") == 0);

  const auto [fault, victim, words] = GENERATE(
      table<std::string, std::string, std::string>({{"throw", "all", "ranks 0-63 ("},
                                                    {"skip", "37", "ranks 0-36,38-63 ("},
                                                    {"sigstop", "0", "for rank 0 (node0)"}}));
  const Outcome job = run_faults(layout, {fault, victim, "--collective-timeout", "10"});
  INFO(job);
  CHECK(occurrences(job.err, "distinit: error") == 1);
  CHECK_THAT(job.err, contains(words));
}

TEST_CASE("200 healthy starts on loaded cores raise no false alarm", "[long]") {
  const std::jthread load([](const std::stop_token& stop) {
    const auto spin = [&] {
      while (!stop.stop_requested()) {
      }
    };
    std::vector<std::jthread> others;
    while (others.size() + 1 < std::thread::hardware_concurrency()) others.emplace_back(spin);
    spin();
  });
  for (int start = 0; start < 200; ++start) {
    const Outcome job =
        run(mpirun("3") + Words{test_program("faults"), "none", "0", "--init-timeout", "20",
                                "--collective-timeout", "20"});
    INFO(job);
    REQUIRE(job.status == 0);
    REQUIRE(occurrences(job.err, "distinit") == 0);
  }
}

}  // namespace
}  // namespace distinit::test
