#include <fmt/format.h>

#include "facts/cgroup.hpp"
#include "facts/launcher.hpp"
#include "facts/network.hpp"
#include "facts/topology.hpp"
#include "support/property.hpp"
#include "support/scratch.hpp"

namespace distinit::test {
namespace {

using namespace detail;

Environment slurm_step() {
  return {{"SLURM_PROCID", "6"},         {"SLURM_LOCALID", "0"},
          {"SLURM_NODEID", "3"},         {"SLURM_STEP_ID", "0"},
          {"SLURM_STEP_NUM_TASKS", "7"}, {"SLURM_STEP_TASKS_PER_NODE", "2(x3),1"}};
}

TEST_CASE("srun's variables give the rank's place") {
  const LauncherFacts launcher = detect_launcher(slurm_step());
  CHECK(launcher.name == "srun");
  CHECK(launcher.rank == 6);
  CHECK(launcher.size == 7);
  CHECK(launcher.local_size == 1);
}

TEST_CASE("mpirun inside a Slurm job takes precedence") {
  Environment environment = slurm_step();
  environment.insert({{"OMPI_COMM_WORLD_RANK", "2"},
                      {"OMPI_COMM_WORLD_SIZE", "4"},
                      {"OMPI_COMM_WORLD_LOCAL_RANK", "2"},
                      {"OMPI_COMM_WORLD_LOCAL_SIZE", "4"}});
  CHECK(detect_launcher(environment).local_rank == 2);
  CHECK(detect_launcher(environment).size == 4);
}

TEST_CASE("RANK and WORLD_SIZE yield to an MPI launcher, and torchrun's do not") {
  const auto name_with = [](Environment environment, const Environment& more) {
    environment.insert(more.begin(), more.end());
    return detect_launcher(environment).name;
  };
  const Environment pod{{"RANK", "6"}, {"WORLD_SIZE", "7"}};
  const Environment open_mpi{{"OMPI_COMM_WORLD_RANK", "0"}, {"OMPI_COMM_WORLD_SIZE", "2"}};
  Environment srun_with_pmi = slurm_step();
  srun_with_pmi["PMI_RANK"] = "6";
  CHECK(name_with(pod, {}) == "a PyTorch launcher");
  CHECK(name_with({{"WORLD_SIZE", "7"}}, {}).empty());
  CHECK(name_with(pod, open_mpi) == "Open MPI's mpirun");
  CHECK(name_with(pod, srun_with_pmi) == "srun");
  // srun cannot start MPI without PMI, nor for more ranks than it has tasks.
  CHECK(name_with(pod, slurm_step()) == "a PyTorch launcher");
  CHECK(name_with({{"RANK", "6"}, {"WORLD_SIZE", "14"}}, srun_with_pmi) == "a PyTorch launcher");

  Environment torchrun = pod;
  torchrun["TORCHELASTIC_RUN_ID"] = "none";
  CHECK(name_with(torchrun, open_mpi) == "torchrun");
  CHECK(name_with(torchrun, srun_with_pmi) == "torchrun");
}

TEST_CASE("a batch script or an interactive shell is no launcher") {
  CHECK(detect_launcher({{"SLURM_NTASKS", "8"}, {"SLURM_PROCID", "0"}, {"SLURM_LOCALID", "0"}})
            .name.empty());
  Environment shell = slurm_step();
  shell["SLURM_STEP_ID"] = "4294967290";
  CHECK(detect_launcher(shell).name.empty());
}

TEST_CASE("a launcher's job that MPI does not see is an error with both sizes") {
  const LauncherFacts srun = detect_launcher(slurm_step());
  CHECK(!launcher_conflict(srun, 7, "MPICH"));
  CHECK_THAT(launcher_conflict(srun, 1, "MPICH").value(),
             contains("7 tasks") && contains("size 1") && contains("--mpi=pmi2"));
}

TEST_CASE("Slurm's task lists expand to the counts they were made from") {
  check_property([] {
    std::string list;
    std::vector<int> counts;
    for (int runs = pick(1, 6); runs > 0; --runs) {
      const int tasks = pick(1, 200);
      const int nodes = pick(1, 5);
      list += fmt::format("{}{}{}", list.empty() ? "" : ",", tasks,
                          nodes > 1 ? fmt::format("(x{})", nodes) : "");
      counts.insert(counts.end(), nodes, tasks);
    }
    for (int node = 0; node < std::ssize(counts); ++node)
      RC_ASSERT(slurm_tasks_on_node(list, node) == counts[node]);
    RC_ASSERT(!slurm_tasks_on_node(list, static_cast<int>(counts.size())));
  });
  for (const char* list : {"", "2(x", "2(x)", "(x2)", "2(x0)", "two", "2(x3"})
    CHECK(!slurm_tasks_on_node(list, 0));
}

std::vector<double> quotas_under(const ScratchFolder& root) {
  std::vector<double> cpus;
  for (const CpuQuota& quota : read_cpu_quotas(root.path())) cpus.push_back(quota.cpus);
  return cpus;
}

TEST_CASE("cgroup v2 quotas are read up the tree") {
  const ScratchFolder root;
  root.write("proc/self/cgroup", "0::/job/step/task\n");
  root.write("proc/self/mountinfo",
             "30 24 0:26 / /sys/fs/my\\040cgroup rw shared:4 - cgroup2 cgroup2 rw\n");
  root.write("sys/fs/my cgroup/job/cpu.max", "400000 100000\n");
  root.write("sys/fs/my cgroup/job/step/cpu.max", "max 100000\n");
  root.write("sys/fs/my cgroup/job/step/task/cpu.max", "75000 50000\n");
  CHECK(quotas_under(root) == std::vector{1.5, 4.0});
}

TEST_CASE("cgroup v1 wins on a hybrid host, and a container's mount hides the path above it") {
  const ScratchFolder root;
  root.write("proc/self/cgroup", "3:cpuset:/other\n2:cpu,cpuacct:/docker/ab/inner\n0::/\n");
  root.write("proc/self/mountinfo",
             "29 24 0:25 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
             "30 24 0:26 /other /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
             "31 24 0:27 /docker/ab /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "250000\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  root.write("sys/fs/cgroup/cpu/inner/cpu.cfs_quota_us", "-1\n");
  root.write("sys/fs/cgroup/cpu/inner/cpu.cfs_period_us", "100000\n");
  CHECK(quotas_under(root) == std::vector{2.5});
}

TEST_CASE("missing or damaged cgroup files mean no quota") {
  CHECK(quotas_under(ScratchFolder()).empty());
  for (const char* text : {"", "max", "100", "100 0", "1e9 1", "-1 100000"})
    CHECK(!parse_cpu_quota(text));
  CHECK(cpu_cgroup_folders("0::/../../x\n", "1 2 0:1 / /cg rw - cgroup2 none rw\n") ==
        std::vector<std::string>{"/cg"});
}

TEST_CASE("an address clashes only between different hosts") {
  const std::vector<std::string> own{"docker0 172.17.0.1", "eth0 10.0.0.1"};
  const std::vector<std::string> other{"docker0 172.17.0.1", "eth0 10.0.0.2"};
  CHECK(clashing_addresses(own, other) == std::vector{own[0]});
  CHECK(clashing_addresses(own, own).empty());
  CHECK(container_bridges(own) == std::vector{own[0]});
}

TEST_CASE("an mpirun inside jsrun is still the launcher") {
  const Environment nested{{"JSM_NAMESPACE_RANK", "0"},
                           {"JSM_NAMESPACE_SIZE", "1"},
                           {"OMPI_COMM_WORLD_RANK", "0"},
                           {"OMPI_COMM_WORLD_SIZE", "4"}};
  CHECK(detect_launcher(nested).size == 4);
}

TEST_CASE("a launcher's only task is no conflict, though the launcher reports no size") {
  CHECK(
      !launcher_conflict(detect_launcher({{"PALS_RANKID", "0"}, {"PALS_LOCAL_SIZE", "1"}}), 1, ""));
}

TEST_CASE("efficiency cores are read from Intel's list or from Arm's capacities") {
  const ScratchFolder root;
  root.write("sys/devices/system/cpu/online", "0-2\n");
  CHECK(read_efficiency_cpus(root.path()).empty());
  for (int cpu = 0; const char* capacity : {"446\n", "997\n", "1024\n"})
    root.write(fmt::format("sys/devices/system/cpu/cpu{}/cpu_capacity", cpu++), capacity);
  CHECK(read_efficiency_cpus(root.path()) == std::vector{0});
  root.write("sys/devices/cpu_atom/cpus", "4-5,7\n");
  CHECK(read_efficiency_cpus(root.path()) == std::vector{4, 5, 7});
}

}  // namespace
}  // namespace distinit::test
