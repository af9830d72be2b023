#include "support/rank_lines.hpp"

namespace distinit::test {
namespace {

Outcome run_disturbed(std::string_view layout, const Words& arguments) {
  Outcome job = run(mpirun(layout) + Words{test_program("disturbed")} + arguments, {},
                    std::chrono::seconds(50));
  INFO(job);
  REQUIRE_FALSE(job.timed_out);
  return job;
}

TEST_CASE("two threads that retry when they are refused get right sums") {
  const Outcome job = run_disturbed("2", {"threads"});
  INFO(job);
  CHECK(column(job, "wrong") == "0 0");
  CHECK_THAT(column(job, "refused"), contains("true"));
  CHECK(job.status == 0);
}

TEST_CASE("another thread is refused while a sum's data is moving") {
  const Outcome job = run_disturbed("1+1", {"thread-during-data"});
  INFO(job);
  CHECK(column(job, "sum") == "2 2");
  CHECK(occurrences(job.out, "while another thread is in a collective") == 1);
}

TEST_CASE("a collective in a forked child is refused, and the job goes on") {
  const Outcome job = run_disturbed("2", {"forks"});
  INFO(job);
  CHECK(column(job, "sum") == "2 2");
  CHECK(occurrences(job.out, "exact_sum was called in a child process") == 1);
}

TEST_CASE("an MPI that was started for one thread refuses the others") {
  const Outcome job = run_disturbed("2", {"funneled"});
  INFO(job);
  CHECK(column(job, "sum") == "2 2");
  CHECK(occurrences(job.out, "start MPI with MPI_THREAD_SERIALIZED") == 2);
}

TEST_CASE("time in which all ranks are stopped does not count towards the deadline") {
  const Outcome job = run_disturbed("2", {"suspended", "--collective-timeout", "8"});
  INFO(job);
  CHECK(column(job, "sum") == "2 2");
  CHECK(job.status == 0);
}

TEST_CASE("when every rank exits from a signal handler, the job ends with their status") {
  const Outcome job = run_disturbed(GENERATE("3", "2+1"), {"exits-in-handler"});
  INFO(job);
  CHECK(job.status == 0);
  CHECK_THAT(job.err, contains("was interrupted in barrier") && contains("exited with status 0") &&
                          !contains("timed out"));
}

TEST_CASE("a handler that exits while MPI runs ends the job, even if MPI never works again") {
  const Outcome job = run_disturbed("1+1", {"exits-inside-mpi"});
  INFO(job);
  CHECK(job.status != 0);
  CHECK_THAT(job.err, contains("rank 1 (") && contains("signal handler that interrupted MPI"));
}

TEST_CASE("an error of MPI is a system error on every rank, in MPI's own words") {
  const Outcome job = run_disturbed("1+1", {"mpi-fails"});
  INFO(job);
  CHECK(column(job, "system") == "true true");
  CHECK(column(job, "quoted") == "true true");
}

TEST_CASE("after a time-out MPI no longer writes to the call's buffer") {
  const Outcome job = run_disturbed("2", {"data-after-timeout", "--collective-timeout", "1"});
  INFO(job);
  CHECK(column(job, "overwritten") == "false");
  CHECK_THAT(job.out, contains("timed out"));
}

TEST_CASE("a rank that waits polls MPI from the start, and does not sleep while MPI has work") {
  const Outcome job = run_disturbed("2", {"busy-mpi"});
  INFO(job);
  CHECK(column(job, "polls_early") == "true");
  CHECK(std::stoi(column(job, "naps")) < 50);
}

TEST_CASE("ranks with different versions are named") {
  CHECK_THAT(run_disturbed("2", {"unequal-versions"}).out,
             contains("rank 0 has distinit 1.2.3") && contains("rank 1 has 0.4.0"));
}

}  // namespace
}  // namespace distinit::test
