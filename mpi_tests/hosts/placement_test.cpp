#include "support/rank_lines.hpp"

namespace distinit::test {
namespace {

TEST_CASE("two machines with one name are two hosts") {
  if (occurrences(run({launcher_program(), "--version"}).out, ") 5.") > 0)
    skip("Open MPI 5 itself cannot start on such hosts");
  const Outcome job = run_startup(mpirun("2+1+2"), {}, {"ON_HOSTS_NAMES=twin,other,twin"});
  CHECK(column(job, "host") == "twin twin other twin twin");
  CHECK(column(job, "local") == "0/2 1/2 0/1 0/2 1/2");
  CHECK(column(job, "node") == "0/3 0/3 1/3 2/3 2/3");
  CHECK(column(job, "visible") == "#0 #1 #0 #0 #1");
}

TEST_CASE("ranks mapped round-robin over uneven hosts get their local, node and cross ranks") {
  if (!is_open_mpi()) skip("MPICH ignores the slots when it maps round-robin");
  const Outcome job = run_startup(mpirun("3+1+2:round-robin"), {});
  CHECK(column(job, "local") == "0/3 0/1 0/2 1/3 1/2 2/3");
  CHECK(column(job, "node") == "0/3 1/3 2/3 0/3 2/3 0/3");
  CHECK(column(job, "cross") == "0/3 1/3 2/3 0/2 1/2 0/1");
}

TEST_CASE("options that reach only rank 0 apply on the other hosts") {
  const Words first{
      "-n", "1",  "env", "DISTINIT_SEED=9", "DISTINIT_GPUS=3,2", test_program("startup"),
      ":",  "-n", "2"};
  const Outcome job = run_startup(mpirun("2+1") + first, {});
  CHECK(column(job, "seed") == "9 10 11");
  CHECK(column(job, "visible") == "#3 #2 #3");
}

}  // namespace
}  // namespace distinit::test
