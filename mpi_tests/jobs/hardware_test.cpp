// Devices and thread runtimes that are unlike, or that answer badly.

#include <sys/stat.h>

#include "facts/processor.hpp"
#include "support/commands.hpp"
#include "support/scratch.hpp"
#include "support/topology_xml.hpp"

namespace distinit::test {
namespace {

/// What `plan` prints of its warnings and errors. It reads NVML as start-up does, without MPI.
std::string planned(const Words& flags, const Words& variables, int status = 0) {
  const Outcome plan = run_distinit({}, Words{"plan", "--json"} + flags, variables, status);
  return plan.out + plan.err;
}

const std::string no_warning = R"("warnings": [])";

TEST_CASE("a rank that gets a display card is told which GPUs to name") {
  const Words cards{"MOCK_GPUS=3", "MOCK_NAMES=Display,Big,Big", "MOCK_TOTAL_MIB=4096,81920,81920"};
  const Outcome job = run_startup(mpirun("2"), {}, cards);
  CHECK(column(job, "warnings") == "1 0");
  CHECK_THAT(job.err, contains("gets Display with 4096 MiB") && contains("gpus=1,2"));
  CHECK(occurrences(planned({"--ranks=2", "--gpus=1,2"}, cards), no_warning) == 2);
}

TEST_CASE("under exec --torch, each rank has its own MIG device as device 0") {
  const Outcome job = run_distinit(
      mpirun("4"), Words{"exec", "--torch"} + showing({"LOCAL_RANK", "CUDA_VISIBLE_DEVICES"}),
      {"MOCK_GPUS=3", "MOCK_MIG_SLICES=2,0,0", "MOCK_MACHINE=0"});
  CHECK(column(job, "LOCAL_RANK") == "0 0 0 1");
  CHECK(column(job, "CUDA_VISIBLE_DEVICES") ==
        "MIG-00000000-0000-bbbb-cccc-000000000000 MIG-00000000-0001-bbbb-cccc-000000000000 "
        "#1,#2 #1,#2");
}

TEST_CASE("an exclusive GPU can be shared under MPS, and only then") {
  const ScratchFolder pipes;
  const Words flags{"--ranks=2", "--gpu-overflow=share"};
  const Words card{"MOCK_GPUS=1", "MOCK_COMPUTE_MODES=3",
                   "CUDA_MPS_PIPE_DIRECTORY=" + pipes.path()};
  CHECK_THAT(planned(flags, card, 2), contains("no MPS daemon was found"));
  REQUIRE(mkfifo(pipes.path("control").c_str(), S_IRWXU) == 0);
  CHECK(occurrences(planned(flags, card), no_warning) == 2);
}

TEST_CASE("where NVML reports no memory, the options that need it say what it answered") {
  const Words card{"MOCK_GPUS=1", "MOCK_MEMORY_ERRORS=3"};
  const std::string answer = "nvmlDeviceGetMemoryInfo: Not Supported, code 3";
  const Words mode = GENERATE(Words{"exec"}, Words{"exec", "--mpi-program"});
  const Words limited = mode + Words{"--seed=1", "--gpu-memory-limit=4GiB", "--", "true"};
  CHECK_THAT(run_distinit({}, limited, card).err,
             contains("4096 MiB does not reach the program") && contains(answer));
  CHECK(run_distinit({}, limited, card + Words{"XLA_PYTHON_CLIENT_MEM_FRACTION=0.1"}).err.empty());

  CHECK_THAT(planned({"--gpu-memory-limit=50%"}, card, 2), contains(answer));
  CHECK_THAT(planned({"--gpus=free:0.5"}, card), contains("as full"));
  CHECK_THAT(planned({"--gpus=free"}, card), contains(no_warning));
  CHECK_THAT(planned({}, card), contains(no_warning));
}

TEST_CASE("a GPU that NVML has lost is named, and not blamed on a cgroup") {
  const Words lost{"MOCK_GPUS=3", "MOCK_OPEN_ERRORS=0,15,0"};
  CHECK_THAT(planned({"--ranks=1"}, lost),
             contains("cannot open GPU 1 (nvmlDeviceGetHandleByIndex_v2: GPU is lost, code 15)") &&
                 contains(R"("blocked": 0)"));
  // Without the lost card, index 1 would be taken for the card after it.
  CHECK_THAT(planned({"--ranks=1"}, lost + Words{"CUDA_VISIBLE_DEVICES=1"}),
             contains(R"("cuda_visible_devices": "1")"));
  CHECK_THAT(planned({"--ranks=1"}, lost + Words{"CUDA_VISIBLE_DEVICES=GPU-00000002"}),
             contains(no_warning));
}

TEST_CASE("a failed query is a warning for the rank that gets the GPU, unless it is unsupported") {
  const std::string plan = planned({"--ranks=3"}, {"MOCK_MODE_ERRORS=0,999,3,999"});
  CHECK(occurrences(plan, "NVML reports errors for GPU-00000001") == 1);
  CHECK(occurrences(plan, no_warning) == 2);
}

TEST_CASE("jobs on two communicators of one host get different GPUs") {
  const Outcome job = run(mpirun("4") + Words{test_program("two_jobs")},
                          {"LD_LIBRARY_PATH=" + mock_folder("nvml")});
  INFO(job);
  CHECK(column(job, "gpu") == "#0 #1 #2 #3");
  CHECK(column(job, "warnings") == "0 0 0 0");
}

TEST_CASE("bind=cores holds under LLVM's OpenMP, and warns only of a variable that is set") {
  const std::vector<int> cpus = detail::allowed_cpus();
  if (cpus.size() < 2 || cpus[1] != cpus[0] + 1) skip("binding needs two neighbouring CPUs");
  const ScratchFolder folder;
  const std::string xml = folder.write("node.xml", MachineShape{2, 1, 1, 0, cpus[0]}.xml());
  const auto bound = [&](const char* scenario, const Words& variables) {
    const Outcome job = run(mpirun("2") +
                            Words{"taskset", "-c", fmt::format("{},{}", cpus[0], cpus[1]), "env",
                                  "HWLOC_XMLFILE=" + xml} +
                            variables +
                            Words{test_program("thread_pools"), scenario, "libomp.so.5",
                                  "--bind=cores", "--gpus=none", "--intra-op-threads=2"});
    if (job.status == 3) skip("no libomp.so.5; run scripts/install-deps");
    INFO(job);
    REQUIRE(job.status == 0);
    return job;
  };
  for (const char* scenario : {"openmp", "used-openmp"}) {
    const Outcome job = bound(scenario, {});
    CAPTURE(scenario);
    CHECK(column(job, "workers") == fmt::format("{} {}", cpus[0], cpus[1]));
    CHECK(column(job, "child") == "bound bound");
    CHECK(column(job, "warnings") == "0 0");
  }
  CHECK_THAT(bound("used-openmp", {"OMP_PROC_BIND=true"}).err, contains("unset OMP_PROC_BIND, or"));
}

TEST_CASE("the thread count reaches each BLAS by the name that it gives its setter") {
  const std::string pattern = GENERATE(
      "openblas_{}_num_threads_64", "scipy_openblas_{}_num_threads_64", "flexiblas_{}_num_threads");
  const ScratchFolder folder;
  const std::string source = folder.write(
      "blas.c",
      fmt::format(
          "int threads; void {}(int n) {{ threads = n; }} int {}(void) {{ return threads; }}",
          fmt::format(fmt::runtime(pattern), "set"), fmt::format(fmt::runtime(pattern), "get")));
  const std::string library = folder.path("libblas.so");
  if (run({"sh", "-c", R"(cc -shared -fPIC -o "$0" "$1")", library, source}).status != 0)
    skip("no C compiler to build a mock BLAS with");
  const Outcome job = run({test_program("thread_pools"), "blas", library, "--intra-op-threads=3"});
  INFO(job);
  CHECK(column(job, "threads") == "3");
}

}  // namespace
}  // namespace distinit::test
