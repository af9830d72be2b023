// C++ programs under torchrun, and under launchers that only set its variables.

#include <fmt/format.h>

#include <algorithm>

#include "hosts/fault_table.hpp"
#include "support/rank_lines.hpp"

namespace distinit::test {
namespace {

std::string on_mpich(std::string_view program) {
  return mpich_build_path(std::string("mpi_tests/bin/").append(program));
}

/// Each rank runs `script` in a shell, in which "$@" is the program.
Words in_shell(const std::string& script) { return {"sh", "-c", script, "sh"}; }

Outcome run_pods(const std::string& layout, const Words& command, const Words& variables = {}) {
  return run(torch_launcher(layout, "pods") + command, variables, std::chrono::seconds(90));
}

bool has_every_host_failed(const Outcome& job) {
  const std::string statuses = "," + column(job, "statuses") + ",";
  return statuses != ",," && occurrences(statuses, ",0,") == 0;
}

Outcome run_under_torchrun(const FaultCase& test) {
  const Words launcher = torch_launcher(test.layout, "static");
  // torchrun waits this long for a stopped rank, and then kills it.
  return run(launcher + Words{"--shutdown-timeout=2", on_mpich("faults")} + arguments_for(test), {},
             std::chrono::seconds(120));
}

void check_under_torchrun(const FaultCase& test, const Outcome& job) {
  INFO(test.fault << " on rank " << test.victim << " of " << test.layout << ": " << job);
  CHECK(!job.timed_out);
  CHECK(has_every_host_failed(job));
  CHECK(occurrences(job.out, "wrong value") + occurrences(job.out, "trained") == 0);
  // On one host, torchrun sees a rank's death first, and names it.
  if (test.layout == "6" && (test.fault == "exit-1" || test.fault == "sigkill")) {
    CHECK_THAT(job.err.substr(job.err.rfind("Root Cause")),
               contains(fmt::format("rank      : {} ", test.victim)));
    return;
  }
  // torchrun also ends the ranks beside one that has failed, perhaps before they have joined.
  if (test.fault == "exit-1" && test.victim == 0) {
    CHECK_THAT(job.err, contains("rank 0 never reached") || contains("rank 0 has ended"));
    return;
  }
  // If rank 5 had joined, the error lists the ranks that had not. Slow ones may precede rank 4.
  if (test.fault == "exit-1") {
    CHECK_THAT(job.err, contains("ranks 4-5 never reached") || contains("4, so the job ends"));
    return;
  }
  if (test.fault == "sigkill" && test.victim == 0) {
    CHECK_THAT(job.err, contains("rank 0 has ended"));
    return;
  }
  for (const std::string& words : expected_words(test)) CHECK_THAT(job.err, contains(words));
}

TEST_CASE("under torchrun, a fault fails the job on every host and names the rank") {
  static_cast<void>(on_mpich("faults"));
  run_side_by_side({{"sleep", "3+1+2", 4}}, run_under_torchrun, check_under_torchrun);
}

TEST_CASE("the whole table of faults under torchrun", "[long]") {
  static_cast<void>(on_mpich("faults"));
  run_side_by_side(whole_fault_table(), run_under_torchrun, check_under_torchrun);
}

TEST_CASE("pods find each other by four variables, and get their ranks on uneven hosts") {
  const Outcome job = run_pods("2+1+2", {on_mpich("startup"), "plain", "--seed", "7"});
  INFO(job);
  CHECK(job.status == 0);
  CHECK(column(job, "local") == "0/2 1/2 0/1 0/2 1/2");
  CHECK(column(job, "node") == "0/3 0/3 1/3 2/3 2/3");
  CHECK(column(job, "seed") == "7 8 9 10 11");
  CHECK(job.err.empty());
}

TEST_CASE("pods that share a host name but not their memory are separate hosts") {
  const Outcome job = run_pods("2+1", {on_mpich("startup"), "forks"}, {"ON_HOSTS_NAMES=pod,pod"});
  INFO(job);
  CHECK(job.status == 0);
  CHECK(column(job, "sum") == "3 3 3");
}

TEST_CASE("with no launcher to end them, all pods end when one is lost") {
  const auto [fault, victim, words] = GENERATE(table<std::string, std::string, std::string>(
      {{"sigkill", "0", "rank 0 has ended in the middle of the job"},
       {"throw-while-others-work", "2", "rank 2 (node1) has ended in the middle of the job"}}));
  const Outcome job = run_pods("2+1", {on_mpich("faults"), fault, victim});
  INFO(job);
  CHECK(has_every_host_failed(job));
  CHECK_THAT(job.err, contains(words));
}

TEST_CASE("a failing status at the very end fails the other hosts too") {
  CHECK(column(run_pods("2+1", {on_mpich("faults"), "fail-at-exit", "2"}), "statuses") == "1,1,3");
}

TEST_CASE("a rank with wrong variables gets an error that names them") {
  const auto [change, words] = GENERATE(table<std::string, std::string>(
      {{"WORLD_SIZE=4", "WORLD_SIZE is 4 on rank 2, but 3 on rank 0"},
       {"RANK=1", "another process is already rank 1"},
       {"RANK=3", "RANK cannot be '3'; use a number from 0 to 2"},
       {"MASTER_PORT=http", "MASTER_PORT cannot be 'http'"},
       {"DISTINIT_JOB_SECRET=guess", "with another TORCHELASTIC_RUN_ID or DISTINIT_JOB_SECRET"}}));
  const Outcome job =
      run_pods("2+1", in_shell(fmt::format("[ $RANK != 2 ] || export {}; exec \"$@\"", change)) +
                          Words{on_mpich("startup"), "plain", "--init-timeout", "3"});
  INFO(job);
  CHECK(has_every_host_failed(job));
  CHECK_THAT(job.err, contains(words));
}

TEST_CASE("strangers on rank 0's port do not disturb the start") {
  // Before it starts, the last rank sends an endless line and a request, and leaves one connection
  // silent.
  const std::string script = R"sh(
    if [ $RANK = 1 ]; then
      port=/dev/tcp/$MASTER_ADDR/$MASTER_PORT
      until exec 5<>$port; do sleep 0.1; done 2>/dev/null
      (tr '\0' x </dev/zero >$port) 2>/dev/null
      exec 6<>$port; echo 'cmd=get key=PMI_process_mapping' >&6; echo "answer=$(wc -l <&6)"
    fi
    exec "$@")sh";
  const Outcome job = run_pods("1+1", {"bash", "-c", script, "bash", on_mpich("startup")});
  INFO(job);
  CHECK(job.status == 0);
  CHECK(column(job, "answer") == "1");  // Only the greeting.
  CHECK(column(job, "node") == "0/2 1/2");
}

TEST_CASE("a job on one host listens only on loopback, and one on two hosts does not") {
  // While the last rank is late, and while it is slow, it lists all that listens.
  const auto listeners_of = [](const std::string& layout, const std::string& address) {
    const Outcome job = run_pods(
        layout, in_shell(fmt::format("export MASTER_ADDR={}; [ $RANK = 0 ] && exec \"$@\"; "
                                     "show() {{ \"$ON_HOSTS_EXEC\" node0 ss -Hltn; }}; "
                                     "sleep 1; show; (sleep 3; show) & exec \"$@\"",
                                     address)) +
                    Words{on_mpich("faults"), "evaluate", "0"});
    INFO(job);
    REQUIRE(job.status == 0);
    return occurrences(job.out, "LISTEN") - occurrences(job.out, " 127.0.0.1:") -
           occurrences(job.out, " [::1]:");
  };
  skip_without_hosts();
  static_cast<void>(on_mpich("faults"));
  CHECK(listeners_of("2", "localhost") == 0);
  CHECK(listeners_of("1+1", "node0") > 0);
}

/// The store keeps the first attempt's keys.
void check_restart(const std::string& kind) {
  // Only the first attempt has a fault.
  const Words first_fails = in_shell(R"(
    [ -e $TMPDIR/tried-$LOCAL_RANK ] && exec "$1" none 0
    touch $TMPDIR/tried-$LOCAL_RANK; exec "$1" sigkill 1)");
  const Outcome job = run(torch_launcher("2+1", kind) + Words{"--max-restarts=2"} + first_fails +
                          Words{on_mpich("faults")});
  INFO(job);
  CHECK(column(job, "statuses") == "0,0");
  CHECK(occurrences(job.out, "trained") == 1);
  CHECK_THAT(job.err, contains("exitcode: -9"));
}

TEST_CASE("a restart starts cleanly") { check_restart("c10d"); }

TEST_CASE("a restart starts cleanly with a static rendezvous", "[long]") {
  check_restart("static");
}

TEST_CASE("each rank sees the GPU that LOCAL_RANK names") {
  const Outcome job =
      run_pods("2",
               in_shell("export LOCAL_RANK=$RANK LOCAL_WORLD_SIZE=2; exec \"$@\"") +
                   Words{on_mpich("startup"), "plain"},
               {"LD_LIBRARY_PATH=" + mock_folder("nvml") + ":" + mock_folder("cuda")});
  INFO(job);
  CHECK(job.status == 0);
  CHECK(column(job, "ordinal") == "0 1");
}

}  // namespace
}  // namespace distinit::test
