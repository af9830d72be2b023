// What dist_init() leaves the CUDA driver with, under a real launcher.

#include <fmt/format.h>

#include "gpu/mock_job.hpp"
#include "mocks/machine.hpp"
#include "support/catch.hpp"

namespace distinit::test {
namespace {

constexpr std::string_view all_four = "00000000 00000001 00000002 00000003";

/// The report of a rank that has made its GPU current among others.
std::string selected(int rank, int gpu, std::string_view visible = all_four) {
  return fmt::format(
      "rank {0}: own {1:08}; at its ordinal {1:08}; current {1:08}; contexts {1:08}; visible {2};",
      rank, gpu, visible);
}

std::string narrowed(int rank, int gpu, std::string_view state) {
  return fmt::format(
      "rank {0}: own {1:08}; at its ordinal {1:08}; current; contexts; visible {1:08}; {2}", rank,
      gpu, state);
}

TEST_CASE("narrow shows each rank its own GPU, and never starts CUDA") {
  const Outcome outcome = run_probe("5", {"driver_probe", "report"});
  INFO(outcome);
  CHECK(outcome.status == 0);
  for (int rank = 0; rank < 4; ++rank) {
    CHECK_THAT(outcome.out, contains(narrowed(rank, rank, "not started")));
  }
  CHECK_THAT(outcome.out, contains("rank 4: own; at its ordinal; current; contexts; visible;"));
}

TEST_CASE("select keeps all GPUs visible, with a context only on the rank's own") {
  // In exclusive mode, a stray context would also lock a GPU's owner out.
  const Outcome outcome =
      run_probe("4", {"driver_probe", "report"},
                {"DISTINIT_GPU_VISIBILITY=select", "MOCK_COMPUTE_MODES=3,3,3,3"});
  INFO(outcome);
  CHECK(outcome.status == 0);
  for (int rank = 0; rank < 4; ++rank) CHECK_THAT(outcome.out, contains(selected(rank, rank)));
}

TEST_CASE("select finds a GPU by its UUID") {
  SECTION("in an inherited list") {
    const Outcome outcome =
        run_probe("2", {"driver_probe", "report"},
                  {"DISTINIT_GPU_VISIBILITY=select", "CUDA_VISIBLE_DEVICES=3,1"});
    INFO(outcome);
    CHECK_THAT(outcome.out, contains(selected(0, 3, "00000003 00000001")));
    CHECK_THAT(outcome.out, contains(selected(1, 1, "00000003 00000001")));
  }
  SECTION("where CUDA counts in another order than NVML") {
    const Outcome outcome = run_probe("2", {"driver_probe", "report"},
                                      {"DISTINIT_GPU_VISIBILITY=select", "MOCK_GPUS=2",
                                       "MOCK_NAMES=Slow,Fast", "MOCK_CUDA_ORDER=1,0"});
    INFO(outcome);
    CHECK_THAT(outcome.out, contains("own 00000000; at its ordinal 00000000; current 00000000;"));
    CHECK_THAT(outcome.out, contains("own 00000001; at its ordinal 00000001; current 00000001;"));
  }
}

TEST_CASE("where CUDA ran before dist_init(), the GPU is selected instead, with a warning") {
  const Outcome outcome = run_probe("3", {"driver_probe", "early"});
  INFO(outcome);
  CHECK(outcome.status == 0);
  for (int rank = 0; rank < 3; ++rank) CHECK_THAT(outcome.out, contains(selected(rank, rank)));
  CHECK_THAT(outcome.err, contains("CUDA"));
}

TEST_CASE("where CUDA ran before dist_init(), a rank cannot be left without GPUs") {
  const Outcome outcome = run_probe("3", {"driver_probe", "early"}, {"MOCK_GPUS=2"});
  INFO(outcome);
  CHECK(outcome.status != 0);
  CHECK(outcome.out.empty());
  CHECK_THAT(outcome.err, contains("rank 2") && contains("CUDA"));
}

TEST_CASE("an MPI that starts CUDA") {
  SECTION("finds the variable narrowed already") {
    const Outcome outcome = run_probe("3", {"driver_probe", "in-mpi"});
    INFO(outcome);
    for (int rank = 0; rank < 3; ++rank) {
      CHECK_THAT(outcome.out, contains(narrowed(rank, rank, "started")));
    }
    CHECK_THAT(outcome.err, !contains("CUDA"));
  }
  SECTION("leads to selecting where the answer needs the exchange") {
    const Outcome outcome = run_probe("2", {"driver_probe", "in-mpi"},
                                      {"DISTINIT_GPUS=free", "MOCK_FREE_MIB=10,9000,20,16000"});
    INFO(outcome);
    CHECK_THAT(outcome.out, contains("own 00000001; at its ordinal 00000001; current 00000001;"));
    CHECK_THAT(outcome.out, contains("own 00000003; at its ordinal 00000003; current 00000003;"));
    CHECK_THAT(outcome.err, contains("CUDA"));
  }
}

TEST_CASE("a GPU in prohibited mode is given to no rank") {
  const Outcome outcome =
      run_probe("2", {"driver_probe", "report"}, {"MOCK_COMPUTE_MODES=0,2,0,0"});
  INFO(outcome);
  CHECK_THAT(outcome.out, contains(narrowed(0, 0, "")) && contains(narrowed(1, 2, "")));
}

TEST_CASE("a GPU in exclusive mode cannot be shared") {
  const Outcome outcome =
      run_probe("2", {"driver_probe", "report"},
                {"DISTINIT_GPU_OVERFLOW=share", "MOCK_GPUS=1", "MOCK_COMPUTE_MODES=3"});
  INFO(outcome);
  CHECK(outcome.status != 0);
  CHECK_THAT(outcome.err, contains("exclusive"));
}

TEST_CASE("select names an exclusive GPU that another process holds") {
  const ScratchFolder locks;
  const std::string uuid = mock::gpu_uuid(1);
  const Outcome outcome = run(
      Words{"flock", locks.path(uuid)} + mpirun("2") + Words{test_program("driver_probe")},
      mock_variables(locks) + Words{"DISTINIT_GPU_VISIBILITY=select", "MOCK_COMPUTE_MODES=3,3"});
  INFO(outcome);
  CHECK(outcome.status != 0);
  CHECK(outcome.out.empty());
  CHECK_THAT(outcome.err, contains("rank 1") && contains(uuid) && contains("exclusive"));
}

TEST_CASE("a driver that cannot start fails select on every rank") {
  const Outcome outcome = run_probe("2", {"driver_probe", "report"},
                                    {"DISTINIT_GPU_VISIBILITY=select", "MOCK_CUDA_ERROR=803"});
  INFO(outcome);
  CHECK(outcome.status != 0);
  CHECK(outcome.out.empty());
  CHECK_THAT(outcome.err, contains("803"));
}

}  // namespace
}  // namespace distinit::test
