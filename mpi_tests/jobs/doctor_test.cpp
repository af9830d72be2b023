#include "device/plugin.hpp"
#include "support/commands.hpp"

namespace distinit::test {
namespace {

/// The mock for a cgroup: each of two ranks may open only the GPU of its number.
const Words behind_cgroups{
    "sh", "-c",
    "rank=${OMPI_COMM_WORLD_RANK-$PMI_RANK}; "
    "MOCK_BLOCKED=$rank,$((1 - rank)),1,1 CUDA_VISIBLE_DEVICES=0 exec \"$@\"",
    "sh"};

/// The machine that runs the tests may have problems of its own, such as a small /dev/shm.
Outcome run_doctor(const Words& launcher, const Words& arguments, const Words& variables = {}) {
  const std::string mocks = mock_folder("nvml") + ':' + mock_folder("cuda");
  Outcome outcome = run(launcher + Words{product_program("distinit"), "doctor"} + arguments,
                        Words{"LD_LIBRARY_PATH=" + mocks} + variables);
  INFO(outcome);
  const bool lists_problem = occurrences(outcome.out, "\nproblem ") > 0 ||
                             occurrences(outcome.out, R"("severity": "problem")") > 0;
  REQUIRE(outcome.status == (lists_problem ? 1 : 0));
  return outcome;
}

TEST_CASE("doctor lists the build and tries the sums, alone or under a launcher") {
  const Words launcher = GENERATE(Words{}, mpirun("2"));
  const Outcome report = run_doctor(launcher, {});
  INFO(report);
  CHECK(occurrences(report.out, "hwloc") == 1);
  CHECK(occurrences(report.out, "a sum of 1 MiB over MPI is right") == 1);
  CHECK_THAT(report.out, contains(detail::device::built_with_cuda() ? "a sum over NCCL is right"
                                                                    : "NCCL was not tried"));
  for (const char* word : {"busy", "shared", "NVLink", "differ", "threads", "loopback", "memory"}) {
    CHECK_THAT(report.out, !contains(word));
  }
}

TEST_CASE("with the other GPUs hidden by a cgroup the job works, and doctor warns of NVLink") {
  const Outcome job = run_startup(mpirun("2") + behind_cgroups, {});
  CHECK(column(job, "visible") == "#0 #1");
  CHECK(column(job, "warnings") == "0 0");

  const Outcome report = run_doctor(mpirun("2") + behind_cgroups, {});
  CHECK(report.status == 1);
  CHECK(occurrences(report.out, "NVLink may be lost") == 1);
  CHECK_THAT(report.out, contains("--gpus-per-task"));
}

TEST_CASE("doctor finds busy, shared and hidden GPUs, and too many threads") {
  const Outcome report =
      run_doctor(mpirun("3"), {"--gpus=1,2", "--gpu-overflow=share"},
                 {"MOCK_FREE_MIB=0,16000,4000", "OMP_NUM_THREADS=5000", "DISTINIT_SED=1"});
  INFO(report);
  CHECK(occurrences(report.out, "is busy") == 1);
  CHECK_THAT(report.out, contains("12384 of its 16384 MiB"));
  CHECK(occurrences(report.out, "shared by 2 ranks") == 1);
  CHECK_THAT(report.out, contains("Unset OMP_NUM_THREADS"));
  CHECK_THAT(report.out, contains("did you mean DISTINIT_SEED"));

  CHECK_THAT(run_doctor({}, {}, {"CUDA_VISIBLE_DEVICES=7"}).out, contains("'7', which shows none"));
  CHECK_THAT(run_doctor({}, {"--gpus=none"}, {"CUDA_VISIBLE_DEVICES=7"}).out,
             !contains("shows none"));
}

TEST_CASE("to doctor the wrong launcher is a finding, but a bad option is an error") {
  const Outcome report = run_doctor({}, {"--json"}, {"HOROVOD_RANK=0", "HOROVOD_SIZE=4"});
  CHECK_THAT(report.out, contains(R"("check": "wrong-launcher")"));
  CHECK_THAT(report.out, contains("horovodrun with Gloo started 4 tasks"));
  CHECK_THAT(report.out, contains("use mpirun"));
  run_distinit({}, {"doctor", "--gpus=many"}, {}, 2);
}

TEST_CASE("the wrong launcher is found although it reports no size") {
  const Words variables =
      GENERATE(Words{"PMI_ID=0", "MPI_LOCALRANKID=0", "MPI_LOCALNRANKS=2"},
               Words{"PALS_RANKID=1", "PALS_LOCAL_RANKID=0", "PALS_LOCAL_SIZE=1"});
  CHECK_THAT(run_distinit({}, {"info"}, variables, 2).err, contains("started at least 2 tasks"));
  CHECK_THAT(run_doctor({}, {}, variables).out, contains("started at least 2 tasks"));
}

TEST_CASE("doctor notes ranks that cannot map shared memory") {
  // The limit stops distinit's segment. MPI is kept off segments of its own.
  const Words small_files{"env", "OMPI_MCA_btl=self,tcp", "OMPI_MCA_btl_tcp_if_include=lo",
                          "prlimit", "--fsize=12000000"};
  if (!is_open_mpi()) skip("MPICH without shared memory puts each rank on a host of its own");
  CHECK_THAT(run_doctor(mpirun("2") + small_files, {"--gpus=none"}).out,
             contains("could not map shared memory"));
}

}  // namespace
}  // namespace distinit::test
