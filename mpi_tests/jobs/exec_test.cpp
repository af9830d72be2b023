#include <sys/stat.h>

#include "support/commands.hpp"
#include "support/scratch.hpp"

namespace distinit::test {
namespace {

const char* const device_list = "CUDA_VISIBLE_DEVICES";

TEST_CASE("exec gives a program its GPU, threads, seeds and switches") {
  const Outcome job = run_distinit(
      mpirun("3"),
      Words{"exec", "--seed", "42", "--deterministic", "--gpu-memory-limit", "50%"} +
          showing({device_list, "OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "DISTINIT_MASTER_SEED",
                   "DISTINIT_RANK_SEED", "PYTHONHASHSEED", "CUBLAS_WORKSPACE_CONFIG",
                   "TF_DETERMINISTIC_OPS", "TF_CPP_MIN_LOG_LEVEL", "TF_FORCE_GPU_ALLOW_GROWTH",
                   "XLA_PYTHON_CLIENT_MEM_FRACTION", "RANK"}),
      {"CUDA_VISIBLE_DEVICES=3,1"});
  CHECK(column(job, device_list) == "#3 #1 -");
  CHECK(column(job, "DISTINIT_RANK_SEED") == "42 43 44");
  CHECK(occurrences(job.out,
                    "OMP_NUM_THREADS=1 TF_NUM_INTRAOP_THREADS=1 DISTINIT_MASTER_SEED=42") == 3);
  CHECK(occurrences(job.out,
                    "PYTHONHASHSEED=0 CUBLAS_WORKSPACE_CONFIG=:4096:8 TF_DETERMINISTIC_OPS=1 "
                    "TF_CPP_MIN_LOG_LEVEL=1 TF_FORCE_GPU_ALLOW_GROWTH=true "
                    "XLA_PYTHON_CLIENT_MEM_FRACTION=0.500000 RANK=unset") == 3);
}

TEST_CASE("exec keeps the user's values, apart from the device list") {
  const Words mode = GENERATE(Words{"exec"}, Words{"exec", "--mpi-program"});
  const Words own{"MKL_NUM_THREADS=7", "PYTHONHASHSEED=5", "TF_CPP_MIN_LOG_LEVEL=3"};
  const Outcome job =
      run_distinit(mpirun("2"),
                   mode + showing({"MKL_NUM_THREADS", "PYTHONHASHSEED", "TF_CPP_MIN_LOG_LEVEL",
                                   "TF_DETERMINISTIC_OPS", device_list}),
                   own + Words{"CUDA_VISIBLE_DEVICES=2,0"});
  CHECK(occurrences(job.out, own[0] + ' ' + own[1] + ' ' + own[2]) == 2);
  CHECK(column(job, "TF_DETERMINISTIC_OPS") == "unset unset");
  CHECK(column(job, device_list) == "#2 #0");
}

TEST_CASE("a kept value that defeats an option is refused, or with strict off a warning") {
  const Words mode = GENERATE(Words{"exec"}, Words{"exec", "--mpi-program"});
  const Words own{"MKL_NUM_THREADS=7",
                  "NVIDIA_TF32_OVERRIDE=1",
                  "TF_DETERMINISTIC_OPS=0",
                  "FLASH_ATTENTION_DETERMINISTIC=0",
                  "XLA_FLAGS=--xla_gpu_deterministic_ops=false",
                  "CUBLAS_WORKSPACE_CONFIG=:0:0",
                  "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"};
  const auto warnings = [&](const Words& flags, const Words& variables) {
    return occurrences(
        run_distinit({}, mode + flags + Words{"--seed", "1", "--", "true"}, variables).err,
        "and is left unchanged, which defeats");
  };
  const Words options{"--deterministic", "--gpu-memory-limit", "50%"};
  CHECK(warnings(options + Words{"--strict=off"}, own) == own.size());
  const Outcome refused = run_distinit({}, mode + options + Words{"--", "true"}, {own[2]}, 2);
  CHECK_THAT(refused.err, contains("TF_DETERMINISTIC_OPS") && contains("strict=off"));
  CHECK(warnings({}, own) == 0);
  CHECK(warnings(options, {"MKL_NUM_THREADS=1", "CUBLAS_WORKSPACE_CONFIG=:16:8"}) == 0);
}

TEST_CASE("under exec, select puts the rank's own GPU first") {
  const Outcome job = run_distinit(
      mpirun("2"), Words{"exec", "--gpu-visibility", "select"} + showing({device_list}),
      {"MOCK_GPUS=3"});
  CHECK(column(job, device_list) == "#0,#1,#2 #1,#0,#2");
}

TEST_CASE("exec becomes the program: arguments, input, exit status and signals are its own") {
  CHECK(run_distinit({}, {"exec", "--", "printf", "[%s]", "--seed", "a b", "", "$x", "--"}).out ==
        "[--seed][a b][][$x][--]");
  CHECK(run_distinit({"sh", "-c", "echo text | \"$@\"", "sh"}, {"exec", "--", "cat"}).out ==
        "text\n");
  run_distinit({}, {"exec", "--", "sh", "-c", "kill -TERM $$"}, {}, 128 + 15);
  run_distinit(mpirun("2"), {"exec", "--", "sh", "-c", "exit 7"}, {}, 7);
}

TEST_CASE("exec leaves nothing of MPI in the program") {
  const Words launcher = GENERATE(Words{}, mpirun("1"));
  // PMI_FD is the launcher's, and is closed with MPI. Signals 32 and 33 are the C library's own.
  const Words show{"sh", "-c",
                   "grep -E '^Sig(Blk|Ign)' /proc/self/status | grep -o '.......$'; "
                   "set -- /proc/$$/fd/*; "  // Before the pipeline below opens its own.
                   "printf '%s\\n' \"$@\" | grep -vc \"/${PMI_FD:-none}$\"; "
                   "env | cut -d= -f1 | grep -E '^(OMPI|OPAL|PMIX|HFI|IPATH|ZES|UCX)' | sort"};
  CHECK(run_distinit(launcher, Words{"exec", "--"} + show).out == run(launcher + show).out);
}

TEST_CASE("a program that cannot be run is one clear error") {
  const Outcome missing = run_distinit(mpirun("2"), {"exec", "--", "no-such-program"}, {}, 2);
  CHECK(occurrences(missing.err, "cannot run 'no-such-program'") == 1);

  const ScratchFolder folder;
  const std::string script = folder.write("train.sh", "#!/bin/sh\r\necho hello\r\n");
  CHECK_THAT(run_distinit({}, {"exec", "--mpi-program", "--", script}, {}, 2).err,
             contains("chmod +x"));
  chmod(script.c_str(), S_IRWXU);
  CHECK_THAT(run_distinit({}, {"exec", "--", script}, {}, 2).err, contains("CR LF"));
  CHECK_THAT(run_distinit({}, {"exec", "--torch", "--mpi-program", "--", "true"}, {}, 2).err,
             contains("cannot go with"));
}

TEST_CASE("under exec --torch, LOCAL_RANK is the index of the rank's GPU") {
  const Words show = showing({"LOCAL_RANK", device_list, "RANK", "WORLD_SIZE", "MASTER_PORT"});
  SECTION("with more ranks than GPUs") {
    const Outcome job = run_distinit(mpirun("3"), Words{"exec", "--torch", "--gpus", "3,1"} + show,
                                     {"RANK=9", "MASTER_PORT=29517"});
    CHECK(column(job, "LOCAL_RANK") == "0 1 2");
    CHECK(column(job, device_list) == "#3,#1 #3,#1 -");
    CHECK(column(job, "RANK") == "0 1 2");
    CHECK(column(job, "WORLD_SIZE") == "3 3 3");
    CHECK(column(job, "MASTER_PORT") == "29517 29517 29517");
  }
  SECTION("with shared GPUs") {
    const Outcome job = run_distinit(
        mpirun("4"), Words{"exec", "--torch", "--gpu-overflow", "share"} + show, {"MOCK_GPUS=2"});
    CHECK(column(job, "LOCAL_RANK") == "0 0 1 1");
    CHECK(column(job, device_list) == "#0,#1 #0,#1 #0,#1 #0,#1");
  }
  SECTION("where each task is shown only its own") {
    const Words one_each{
        "sh", "-c", "CUDA_VISIBLE_DEVICES=${OMPI_COMM_WORLD_RANK-$PMI_RANK} exec \"$@\"", "sh"};
    const Outcome job = run_distinit(mpirun("2") + one_each, Words{"exec", "--torch"} + show);
    CHECK(column(job, "LOCAL_RANK") == "0 0");
    CHECK(column(job, device_list) == "#0 #1");
  }
}

TEST_CASE("an unchanged MPI program runs under exec --mpi-program") {
  const Words program{"--", test_program("plain_mpi"), device_list, "DISTINIT_RANK_SEED"};
  const Outcome job = run_distinit(mpirun("3"), Words{"exec", "--mpi-program"} + program);
  CHECK(column(job, "sum") == "3 3 3");
  CHECK(column(job, device_list) == "#0 #1 #2");
  CHECK(column(job, "DISTINIT_RANK_SEED") == "unset unset unset");

  const Outcome seeded =
      run_distinit(mpirun("2"), Words{"exec", "--mpi-program", "--seed=0"} + program);
  CHECK(column(seeded, "DISTINIT_RANK_SEED") == "0 1");
}

TEST_CASE("dist_init() keeps the plan of exec --mpi-program") {
  const Outcome job = run_distinit(mpirun("4"),
                                   {"exec", "--mpi-program", "--seed", "5", "--gpu-overflow",
                                    "share", "--", test_program("startup")},
                                   {"DISTINIT_GPUS=3,1"});
  CHECK(column(job, "visible") == "#3 #3 #1 #1");
  CHECK(column(job, "seed") == "5 6 7 8");
  CHECK(column(job, "warnings") == "0 0 0 0");
}

TEST_CASE("dist_init() after a plain exec says to use --mpi-program") {
  CHECK_THAT(
      run_distinit(mpirun("1"), {"exec", "--", product_program("distinit"), "info"}, {}, 2).err,
      contains("use distinit exec --mpi-program"));
}

TEST_CASE("exec --mpi-program reads each launcher's variables") {
  const Words variables = GENERATE(
      Words{"MV2_COMM_WORLD_RANK=5", "MV2_COMM_WORLD_SIZE=6", "MV2_COMM_WORLD_LOCAL_RANK=2",
            "MV2_COMM_WORLD_LOCAL_SIZE=3"},
      Words{"PALS_RANKID=5", "PALS_LOCAL_RANKID=2", "PALS_LOCAL_SIZE=3"},
      Words{"JSM_NAMESPACE_RANK=5", "JSM_NAMESPACE_SIZE=6", "JSM_NAMESPACE_LOCAL_RANK=2",
            "JSM_NAMESPACE_LOCAL_SIZE=3"},
      Words{"FLUX_TASK_RANK=5", "FLUX_JOB_SIZE=6", "FLUX_TASK_LOCAL_ID=2", "FLUX_JOB_NNODES=2"});
  const Outcome rank = run_distinit(
      {},
      Words{"exec", "--mpi-program", "--seed=10"} + showing({device_list, "DISTINIT_RANK_SEED"}),
      variables);
  CHECK(column(rank, device_list) == "#2");
  CHECK(column(rank, "DISTINIT_RANK_SEED") == "15");
}

TEST_CASE("exec under a launcher that starts no MPI job says to use mpirun") {
  const Words variables = GENERATE(Words{"TORCHELASTIC_RUN_ID=x", "RANK=0", "WORLD_SIZE=2"},
                                   Words{"HOROVOD_RANK=0", "HOROVOD_SIZE=2"});
  const Words mode = GENERATE(Words{"exec"}, Words{"exec", "--mpi-program"});
  CHECK_THAT(run_distinit({}, mode + Words{"--", "true"}, variables, 2).err,
             contains("use mpirun"));
}

TEST_CASE("exec --torch marks the job as torchrun does, but is not taken for torchrun") {
  const Outcome job = run_distinit(
      mpirun("2"), Words{"exec", "--torch"} + showing({"TORCHELASTIC_RUN_ID", "ROLE_RANK",
                                                       "TORCHELASTIC_USE_AGENT_STORE"}));
  const std::string ids = column(job, "TORCHELASTIC_RUN_ID");
  CHECK(ids != "unset unset");
  CHECK(occurrences(ids, ids.substr(0, ids.find(' '))) == 2);
  CHECK(column(job, "ROLE_RANK") == "0 1");
  CHECK(column(job, "TORCHELASTIC_USE_AGENT_STORE") == "False False");

  const Words nested{"exec", "--torch", "--", product_program("distinit"), "info"};
  CHECK_THAT(run_distinit(mpirun("1"), nested, {}, 2).err,
             contains("use distinit exec --mpi-program"));
}

TEST_CASE("a rank keeps the GPU that jsrun gave it, though Open MPI's variables are set too") {
  Words variables{"CUDA_VISIBLE_DEVICES=1"};
  for (const std::string launcher : {"JSM_NAMESPACE_", "OMPI_COMM_WORLD_"}) {
    for (const char* value : {"RANK=1", "LOCAL_RANK=1", "SIZE=4", "LOCAL_SIZE=4"})
      variables.push_back(launcher + value);
  }
  const Outcome rank =
      run_distinit({}, Words{"exec", "--mpi-program"} + showing({device_list}), variables);
  CHECK(column(rank, device_list) == "#1");
}

TEST_CASE("under Hydra's -pmi-port, exec --mpi-program gives each rank its own seed") {
  const Outcome rank = run_distinit(
      {}, Words{"exec", "--mpi-program", "--seed=10"} + showing({"DISTINIT_RANK_SEED"}),
      {"PMI_ID=3", "MPI_LOCALRANKID=1", "MPI_LOCALNRANKS=2"});
  CHECK(column(rank, "DISTINIT_RANK_SEED") == "13");
}

TEST_CASE("on Flux's hosts of 3+1 each rank gets its GPU, and bind=cores is refused by name") {
  const auto task = [](int rank, int local_rank) {
    return Words{"FLUX_JOB_SIZE=4", "FLUX_JOB_NNODES=2", "FLUX_TASK_RANK=" + std::to_string(rank),
                 "FLUX_TASK_LOCAL_ID=" + std::to_string(local_rank)};
  };
  const Words exec{"exec", "--mpi-program"};
  std::string gpus;
  for (int rank = 0; rank < 4; ++rank)
    gpus +=
        column(run_distinit({}, exec + showing({device_list}), task(rank, rank % 3)), device_list);
  CHECK(gpus == "#0#1#2#0");
  CHECK_THAT(run_distinit({}, exec + Words{"--bind=cores", "--", "true"}, task(2, 2), 2).err,
             contains("Flux") && contains("bind=none"));
}

}  // namespace
}  // namespace distinit::test
