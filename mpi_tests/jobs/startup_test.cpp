#include <fmt/format.h>

#include "support/rank_lines.hpp"

namespace distinit::test {
namespace {

/// A launcher for ranks that each get their own variable.
Words mpirun_with(const Words& variables) {
  Words command = mpirun("1");
  for (std::size_t i = 0; i < variables.size(); ++i) {
    if (i > 0) command = command + Words{test_program("startup"), ":", "-n", "1"};
    command = command + Words{"env", variables[i]};
  }
  return command;
}

TEST_CASE("each local rank sees only its own GPU") {
  const Outcome job = run_startup(mpirun("4"), {"--seed", "7"});
  CHECK(column(job, "visible") == "#0 #1 #2 #3");
  CHECK(column(job, "seed") == "7 8 9 10");
  CHECK(occurrences(job.err, "distinit") == 0);
}

TEST_CASE("of five ranks on four GPUs, the last or all see none") {
  const Outcome job = run_startup(mpirun("5"), {});
  CHECK(column(job, "visible") == "#0 #1 #2 #3 -");
  CHECK(column(job, "warnings") == "0 0 0 0 1");
  CHECK_THAT(job.err, contains("warning: rank 4 (") && contains("5 ranks but 4 GPUs"));

  const Outcome hidden = run_startup(mpirun("5"), {"--gpu-overflow", "hide-host"});
  CHECK(column(hidden, "visible") == "- - - - -");
  CHECK(occurrences(hidden.err, "warning: ranks 0-4 (") == 1);
  CHECK(occurrences(run_startup(mpirun("5"), {"--gpu-overflow", "error"}, {}, 2).err,
                    "5 ranks but 4 GPUs") == 1);
}

TEST_CASE("gpus=-1 hides all GPUs without a warning") {
  const Outcome job = run_startup(mpirun("2"), {}, {"DISTINIT_GPUS=-1"});
  CHECK(column(job, "visible") == "- -");
  CHECK(column(job, "warnings") == "0 0");
}

TEST_CASE("without a launcher the process keeps its pool") {
  CHECK(column(run_startup({}, {"--gpus", "1,2"}), "visible") == "#1,#2");
  CHECK(column(run_startup({}, {}), "visible") == "unset");
  CHECK(column(run_startup({}, {}, {"CUDA_VISIBLE_DEVICES=3,1"}), "visible") == "3,1");
  CHECK_THAT(run_startup({}, {"--gpus-per-rank", "8", "--gpu-overflow", "error"}, {}, 2).err,
             contains("gpus_per_rank=8 but 4 GPUs"));
}

TEST_CASE("rank 0's gpus overrides the other ranks' default of none") {
  const Words first{
      "env", "DISTINIT_GPUS=auto", test_program("startup"), "defaults-to-cpu", ":", "-n", "1"};
  CHECK(column(run_startup(mpirun("1") + first, {"defaults-to-cpu"}), "visible") == "#0 #1");
  CHECK(column(run_startup(mpirun("2"), {"defaults-to-cpu"}), "visible") == "- -");
}

TEST_CASE("a driver that hangs is named at the deadline") {
  CHECK_THAT(run_startup({}, {"--init-timeout", "1"}, {"MOCK_NVML_HANGS=1"}, 1).err,
             contains("while listing the GPUs: the driver does not answer"));
}

TEST_CASE("a second try must be on the same communicator") {
  CHECK_THAT(run_startup({}, {"retries-elsewhere"}, {}, 2).err,
             contains("on another communicator"));
}

TEST_CASE("free picks the emptiest, in one order for the host") {
  const Outcome job =
      run_startup(mpirun_with({"MOCK_FREE_MIB=10,30,20,40", "MOCK_FREE_MIB=40,30,20,10", "A=1"}),
                  {}, {"DISTINIT_GPUS=free"});
  CHECK(column(job, "visible") == "#3 #1 #2");
}

TEST_CASE("MIG devices and blocked GPUs come from NVML") {
  CHECK_THAT(
      column(run_startup(mpirun("3"), {}, {"MOCK_BLOCKED=1", "MOCK_MIG_SLICES=0,2"}), "visible"),
      contains("MIG-00000001-0000-") && contains("MIG-00000001-0001-") && contains("#2"));
}

TEST_CASE("with a broken NVML the inherited entries are assigned, with a warning") {
  const Outcome job =
      run_startup(mpirun("2"), {}, {"MOCK_NVML_ERROR=18", "CUDA_VISIBLE_DEVICES=3,1"});
  CHECK(column(job, "visible") == "3 1");
  CHECK(occurrences(job.err, "version mismatch") == 1);
}

TEST_CASE("under mpirun inside a Slurm job, GPUs differ") {
  const Words slurm{"SLURM_LOCALID=0", "SLURM_PROCID=0", "SLURM_STEP_NUM_TASKS=1", "SLURM_NODEID=0",
                    "SLURM_STEP_TASKS_PER_NODE=1"};
  CHECK(column(run_startup(mpirun("2") + Words{"env"} + slurm, {}), "visible") == "#0 #1");
}

TEST_CASE("sbatch without srun is a job of one") {
  CHECK(column(run_startup({}, {}, {"SLURM_NTASKS=8", "SLURM_PROCID=0", "SLURM_LOCALID=0"}),
               "local") == "0/1");
}

TEST_CASE("another MPI's launcher is an error") {
  const Words other = is_open_mpi() ? Words{"PMI_RANK=1", "PMI_SIZE=4", "MPI_LOCALRANKID=1"}
                                    : Words{"OMPI_COMM_WORLD_RANK=1", "OMPI_COMM_WORLD_SIZE=4"};
  CHECK_THAT(run_startup({}, {}, other, 2).err,
             contains("4 tasks") && contains("size 1") && contains("another MPI"));
}

TEST_CASE("under torchrun, Open MPI runs one rank, and says what to install for more") {
  const Words torchrun{"TORCHELASTIC_RUN_ID=x", "RANK=0"};
  CHECK(column(run_startup({}, {}, torchrun + Words{"WORLD_SIZE=1"}), "local") == "0/1");
  CHECK(column(run_startup({}, {}, {"RANK=-1", "WORLD_SIZE=1"}), "local") == "0/1");
  // The inner launcher counts. The shell starts a worker, as torchrun's agent does.
  const Words agent{"sh", "-c", R"(TORCHELASTIC_RUN_ID=x RANK=0 WORLD_SIZE=1 "$@"; exit $?)", "sh"};
  CHECK(column(run_startup(mpirun("2") + agent, {}), "local") == "0/1 0/1");
  CHECK(column(run_startup(agent + mpirun("2"), {}), "local") == "0/2 1/2");
  if (!is_open_mpi()) return;
  CHECK_THAT(run_startup({}, {}, torchrun + Words{"WORLD_SIZE=3"}, 2).err,
             contains("torchrun started 3 ranks") && contains("pip install 'distinit[mpich]'"));
}

TEST_CASE("OMP_NUM_THREADS limits the threads if torchrun has inherited it, and not if it set it") {
  const Words agent{"sh", "-c",
                    R"(TORCHELASTIC_RUN_ID=x RANK=0 WORLD_SIZE=1 OMP_NUM_THREADS=1 "$@"; exit $?)",
                    "sh"};
  CHECK(column(run_startup(agent, {}), "intra") == column(run_startup({}, {}), "intra"));
  CHECK(column(run_startup(agent, {}, {"OMP_NUM_THREADS=1"}), "intra") == "1");
}

TEST_CASE("0 is an ordinary seed") {
  const Outcome job = run_startup(mpirun("2"), {"--seed", "0"});
  CHECK(column(job, "seed") == "0 1");
  CHECK(occurrences(job.err, "drew") == 0);
}

TEST_CASE("all ranks get one master seed, and a drawn one is logged") {
  const Outcome job = run_startup(mpirun("2"), {});
  const std::string seeds = column(job, "master");
  const std::string seed = seeds.substr(0, seeds.find(' '));
  CHECK(seeds == fmt::format("{0} {0}", seed));
  CHECK(occurrences(job.err, "DISTINIT_SEED=" + seed) == 1);
  CHECK(column(run_startup(mpirun("2"), {}), "master") != seeds);

  const Outcome given = run_startup(mpirun_with({"DISTINIT_SEED=5", "A=1", "DISTINIT_SEED=6"}), {});
  CHECK(column(given, "master") == "5 5 5");
  CHECK(column(given, "warnings") == "0 0 1");
}

TEST_CASE("a bad option on one rank makes every rank throw the same error") {
  const std::string program = test_program("startup");
  const Outcome job = run_startup(mpirun("2") + Words{program, "catches", ":", "-n", "1"},
                                  {"catches", "--gpus", "first"});
  CHECK(occurrences(job.out, "caught: rank 2 (") == 3);
  CHECK(occurrences(job.out, "gpus cannot be 'first'") == 3);
  CHECK(column(job, "visible") == "unset unset unset");
  CHECK(occurrences(job.out, "retried: size=3") == 3);
}

TEST_CASE("the thread count reaches each runtime, once") {
  const Outcome job = run_startup({}, {"twice"});
  CHECK_THAT(job.out, contains("first: calls=1 openmp=3 openblas=3 child=3") &&
                          contains("reported: openblas=3") &&
                          contains("last: calls=1 openmp=3 same=true"));
  CHECK(occurrences(job.err, "warning") == 1);
  CHECK_THAT(job.err, contains("intra_op_threads stays '3' and '5' is ignored"));
}

TEST_CASE("dist_init is safe from several threads") {
  CHECK(occurrences(run_startup(mpirun("2"), {"threads"}).out, "same=4 calls=1 sum=2") == 2);
}

TEST_CASE("a running MPI and a communicator are adopted, and not finalized") {
  CHECK(column(run_startup(mpirun("3"), {"adopts"}), "sum") == "2 1 2");
}

TEST_CASE("dist_finalize ends the MPI that dist_init started") {
  const Outcome job = run_startup(mpirun("2"), {"finalizes"});
  CHECK(column(job, "ended") == "1 1");
  CHECK_THAT(job.out, contains("barrier was called after the job was finalized"));
}

TEST_CASE("a handler takes over the log, on the rank that warns") {
  const Outcome job = run_startup(mpirun("2"), {"logs", "--gpus", "1"});
  CHECK_THAT(job.out, contains("logged 2: rank 1 (") && contains("logged 1: drew the master seed"));
  CHECK(occurrences(job.err, "distinit") == 0);
}

TEST_CASE("a forked child's exit does not touch the job") {
  CHECK(occurrences(run_startup(mpirun("2"), {"forks"}).out, "child=3 sum=2") == 2);
}

TEST_CASE("without shared memory, MPI carries the sums") {
  CHECK(occurrences(run_startup(mpirun("3"), {"lacks-shared-memory"}).out, "shared=false sum=3") ==
        3);
}

TEST_CASE("deterministic warns once when ranks differ in what changes bits") {
  const Outcome job =
      run_startup(mpirun_with({"DISTINIT_DETERMINISTIC=1", "DISTINIT_INTRA_OP_THREADS=2",
                               "DISTINIT_GPUS=none"}),
                  {});
  CHECK(occurrences(job.err, "ranks differ in thread count") == 1);
  CHECK(occurrences(job.err, "ranks differ in device") == 1);
  CHECK(occurrences(run_startup(mpirun("2"), {"--deterministic"}, {"MOCK_NAMES=A,B"}).err,
                    "GPU 'B'") == 1);
  CHECK(occurrences(run_startup(mpirun("2"), {"--deterministic"}).err, "ranks differ") == 0);
}

}  // namespace
}  // namespace distinit::test
