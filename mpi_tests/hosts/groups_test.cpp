#include <fmt/format.h>
#include <fmt/ranges.h>

#include <future>

#include "support/checking.hpp"
#include "support/rank_lines.hpp"
#include "support/scratch.hpp"

namespace distinit::test {
namespace {

/// The limit is far below the default `collective_timeout`.
Outcome run_groups(const Words& launcher, const Words& arguments) {
  return run(launcher + Words{test_program("group_faults")} + arguments, {},
             std::chrono::seconds(90));
}

struct GroupFault {
  Words arguments;
  /// The errors say each of these exactly once.
  Words says;
  Words never_says{};
  /// A rank that gives up on an error of its group ends the job with another.
  std::size_t most_errors = 1;
};

Words timed(const Words& arguments) { return arguments + Words{"--collective-timeout", "3"}; }

const std::string in_pair = "in group 'pair/1' of ranks 1,3 (";
const std::string is_dead = "Such a rank is stuck, stopped, dead";

GroupFault departure(const std::string& fault, const std::string& wait, const std::string& words) {
  return {{fault, wait}, {"error: rank 3 (", words}, {"timed out"}};
}

GroupFault stall(const std::string& fault, const std::string& wait) {
  return {timed({fault, wait}), {"timed out", "'last'", in_pair, "for rank 3 (", is_dead}};
}

std::vector<GroupFault> quick_faults() {
  return {
      {{"mismatch", "sum"}, {in_pair, "'last' of 1 float32", "'last' of 2 float32"}, {}, 2},
      {{"unseen-mismatch", "receive"}, {in_pair, "send 'last' of 2", "receive 'last' of 1"}},
      {{"ignored-mismatch"}, {"in group 'pair/0'", "barrier 'odd'", "barrier 'usual'"}},
      departure("exit-0", "sum", "exited with status 0"),
      departure("exit-0", "receive", "exited with status 0"),
      departure("exit-1", "test", "exited with status 1"),
      departure("throw", "send", "uncaught exception: out of data"),
      stall("sigstop", "sum"),
      stall("stuck", "test"),
      {timed({"chain"}),
       {"in group 'row/0'", "for rank 1 (", in_pair, "The wait leads to rank 3 ("},
       {"rank 2"}},
      {timed({"deadlock"}), {"wait for each other", "'first/0'", "'second/0'"}, {is_dead}},
      {timed({"sends-to-itself"}), {"to rank 3", "waits for itself"}, {"cannot reach"}},
      {{"unwinds-past-receive"}, {"out of data", "was interrupted in receive"}, {"timed out"}, 2}};
}

std::vector<GroupFault> other_faults() {
  return {{{"mismatch", "receive"}, {in_pair, "send 'last' of 2", "receive 'last' of 1"}, {}, 2},
          {{"late-mismatch"}, {in_pair, "barrier 'odd'"}},
          departure("exit-0", "send", "exited with status 0"),
          departure("exit-0", "test", "exited with status 0"),
          departure("exit-1", "sum", "exited with status 1"),
          departure("throw", "sum", "uncaught exception: out of data"),
          stall("sigstop", "receive"),
          stall("stuck", "sum"),
          stall("stuck", "send"),
          {timed({"both-send"}), {"wait for each other", "waiting in send"}, {is_dead}},
          {{"throws-past-receive"}, {"error: rank 3 (", "out of data"}, {"timed out"}}};
}

void check_fault(const GroupFault& fault, const Outcome& job) {
  INFO(fmt::format("{}: ", fmt::join(fault.arguments, " ")) << job);
  CHECK(!job.timed_out);
  CHECK(job.status != 0);
  CHECK(occurrences(job.err, "distinit: error") <= fault.most_errors);
  // Warnings come before, and repeat some words.
  const std::string errors =
      job.err.substr(std::min(job.err.find("distinit: error"), job.err.size()));
  for (const std::string& words : fault.says) {
    CAPTURE(words);
    CHECK(occurrences(errors, words) == 1);
  }
  for (const std::string& words : fault.never_says) CHECK_THAT(errors, !contains(words));
}

/// They take turns on one host and on two. The jobs mostly sleep, so some run side by side.
void check_faults(const std::vector<GroupFault>& faults, std::size_t first_layout) {
  constexpr std::size_t side_by_side = 4;
  const std::vector<Words> launchers{mpirun("2+2"), mpirun("4")};
  std::vector<std::future<Outcome>> jobs(faults.size());
  for (std::size_t i = 0; i < faults.size() + side_by_side; ++i) {
    if (i >= side_by_side) check_fault(faults[i - side_by_side], jobs[i - side_by_side].get());
    if (i >= faults.size()) continue;
    jobs[i] = std::async(std::launch::async, run_groups, launchers[(i + first_layout) % 2],
                         faults[i].arguments);
  }
}

Outcome run_healthy(std::string_view layout, const Words& arguments) {
  Outcome job = run_groups(mpirun(layout), arguments);
  INFO(job);
  CHECK(job.status == 0);
  CHECK(occurrences(job.err, "distinit") == 0);
  return job;
}

TEST_CASE("a fault in one group is named, and ends the job") { check_faults(quick_faults(), 0); }

TEST_CASE("the whole table of faults in groups", "[long]") {
  check_faults(quick_faults(), 1);
  check_faults(other_faults(), 0);
  check_faults(other_faults(), 1);
}

TEST_CASE("a rank that ends with operations in flight finishes them first") {
  CHECK(column(run_healthy("4", {"exits-with-work"}), "right") == "true true true");
  CHECK(column(run_healthy("2+2", {"finalizes-with-work"}), "right") == "true true true true");
}

TEST_CASE("a rank that ends after its part of a sum is not blamed for a slow one") {
  CHECK(column(run_healthy("4", {"ends-before-others"}), "sum") == "3 3 3");
}

TEST_CASE("a call whose transfers another operation's fault has cancelled returns no result") {
  const Outcome job = run_groups(mpirun("1+1+1+1"), {"fault-during-other-call"});
  INFO(job);
  CHECK(column(job, "sum1") == "101");
  CHECK_THAT(job.out, !contains("sum2"));
  CHECK_THAT(job.err, contains("exited with status 0 while others went on"));
}

TEST_CASE("an operation in flight rounds as its caller does, whichever thread advances it") {
  const Outcome job = run_healthy("4", {"rounds-upward"});
  CHECK(column(job, "nearest") == "true true true true");
  CHECK(column(job, "upward") == "false false false false");
}

TEST_CASE("below MPI_THREAD_MULTIPLE a second split at the same time is refused") {
  CHECK(column(run_healthy("4", {"two-splits"}), "refused") == "true");
}

TEST_CASE("below MPI_THREAD_MULTIPLE no thread starts, and the bits are the same") {
  for (const Outcome& job : {run_healthy("2+2", {"funneled"}), run_healthy("4", {"serialized"})}) {
    INFO(job);
    CHECK(column(job, "right") == "true true true true");
    CHECK(column(job, "new_threads") == "0 0 0 0");
  }
}

TEST_CASE("groups give the same bits if one host has no shared memory") {
  const Outcome job = run_groups(mpirun("2+2"), {"no-shared-memory"});
  INFO(job);
  CHECK(job.status == 0);
  CHECK(column(job, "shares_memory") == "true true false false");
  CHECK(column(job, "right") == "true true true true");
  CHECK(column(job, "new_threads") == "1 1 1 1");
}

TEST_CASE("a forked child cannot wait for a Work, and drops it without harm") {
  const Outcome job = run_healthy("4", {"forks"});
  CHECK_THAT(job.out, contains("Work::wait was called in a child process"));
  CHECK(column(job, "child") == "0");
  CHECK(column(job, "right") == "true true true true");
}

TEST_CASE("the trace has the tensors of every group") {
  const ScratchFolder folder;
  run_healthy("4", {"traced", "--trace", folder.path("first")});
  run_healthy("2+2", {"traced", "--trace", folder.path("second")});
  run_healthy("4", {"traced", "--trace", folder.path("other"), "--seed", "2"});
  const auto diff = [&](const std::string& with) {
    return run(
        {product_program("distinit"), "diff", "--json", folder.path("first"), folder.path(with)});
  };
  CHECK(report_in(diff("second"), 0, "identical")["runs"][0]["trace"]["records"] == 6);
  const Outcome other = diff("other");
  CHECK(other.status == 1);
  CHECK_THAT(other.out, contains("pair/1/weights") && !contains("pair/0/weights"));
}

}  // namespace
}  // namespace distinit::test
