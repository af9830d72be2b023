#include <algorithm>
#include <map>
#include <set>

#include "cli/exec/local_plan.hpp"
#include "facts/topology.hpp"
#include "plan/plan.hpp"
#include "support/property.hpp"
#include "support/text.hpp"
#include "support/topology_xml.hpp"
#include "unit/made_up.hpp"

namespace distinit::test {
namespace {

using detail::RankFacts;
using detail::RankPlan;

/// Unbound ranks on a machine of that shape, with bind=cores.
std::vector<RankFacts> binding_ranks(int count, const MachineShape& shape, OptionTexts options = {},
                                     std::optional<std::string> inherited = {}) {
  options.emplace_back("bind", "cores");
  std::vector<RankFacts> ranks = made_up_ranks(
      count, made_up_gpus(shape.sockets * shape.gpus_per_socket, std::move(inherited)), options);
  const int cpus = shape.sockets * shape.cores_per_socket * shape.threads_per_core;
  for (RankFacts& rank : ranks) {
    rank.cpu = made_up_cpus(shape.first_cpu, cpus, cpus);
    for (int& core : rank.cpu.cores) core = shape.core_of(core);
  }
  ranks.front().topology = detail::parse_saved_machine(shape.xml()).topology;
  return ranks;
}

void restrict_mask(RankFacts& rank, const std::set<int>& cpus, const MachineShape& shape) {
  rank.cpu.cpus.assign(cpus.begin(), cpus.end());
  rank.cpu.cores.clear();
  for (const int cpu : cpus) rank.cpu.cores.push_back(shape.core_of(cpu));
}

std::string bound_cpus(const std::vector<RankPlan>& plans) {
  std::string text;
  for (const RankPlan& plan : plans) {
    text += (text.empty() ? "" : " | ") + detail::format_ranges(plan.cpus);
  }
  return text;
}

std::string bound_cpus(const std::vector<RankFacts>& ranks) {
  return bound_cpus(plan_machine(ranks));
}

int socket_of_gpu(const Gpu& gpu, const MachineShape& shape) {
  return std::stoi(gpu.uuid.substr(4, 8), nullptr, 16) / shape.gpus_per_socket;
}

TEST_CASE("the cores are near the physical GPU, whatever its place in the list") {
  CHECK(bound_cpus(binding_ranks(1, {}, {}, "4")) == "4-7,12-15");
  CHECK(bound_cpus(binding_ranks(1, {}, {}, "0")) == "0-3,8-11");
  CHECK(bound_cpus(binding_ranks(3, {}, {}, "5,0,4")) == "4-5,12-13 | 0-3,8-11 | 6-7,14-15");
  CHECK(plan_machine(binding_ranks(1, {}, {}, "4"))[0].threads.intra_op == 4);
}

TEST_CASE("ranks without GPUs spread over the NUMA nodes, in runs of whole cores") {
  const MachineShape four{.sockets = 4, .cores_per_socket = 3, .threads_per_core = 1};
  const auto on_cpus = [&](int count) {
    return bound_cpus(binding_ranks(count, four, {{"gpus", "none"}}));
  };
  CHECK(on_cpus(1) == "0-11");
  CHECK(on_cpus(2) == "0-5 | 6-11");
  CHECK(on_cpus(4) == "0-2 | 3-5 | 6-8 | 9-11");
  CHECK(on_cpus(6) == "0-1 | 2 | 3-4 | 5 | 6-8 | 9-11");
  CHECK(bound_cpus(binding_ranks(3, {}, {{"gpus", "0,1"}})) == "0-1,8-9 | 2-3,10-11 | 4-7,12-15");
}

TEST_CASE("every core is taken before a sibling thread, and that before sharing one") {
  const MachineShape small{.sockets = 1, .cores_per_socket = 2, .gpus_per_socket = 0};
  CHECK(bound_cpus(binding_ranks(2, small)) == "0,2 | 1,3");
  CHECK(bound_cpus(binding_ranks(3, small)) == "0 | 1,3 | 2");
  CHECK(bound_cpus(binding_ranks(5, small)) == "0 | 1 | 2 | 3 | 0,2");
  const auto plans = plan_machine(binding_ranks(3, small));
  CHECK_THAT(plans[2].findings.warnings.at(0), contains("shares one with another rank"));
  CHECK(plans[1].findings.warnings.empty());
}

TEST_CASE("binding stays inside the launcher's masks, and says what that costs") {
  std::vector<RankFacts> ranks = binding_ranks(2, {});
  restrict_mask(ranks[1], {4, 5, 12}, {});
  const auto plans = plan_machine(ranks);
  CHECK(bound_cpus(plans) == "0-3,8-11 | 4-5,12");
  CHECK_THAT(plans[1].findings.warnings.at(0), contains("--bind-to none"));

  restrict_mask(ranks[1], {0}, {});
  CHECK(bound_cpus(ranks) == "1-3,9-11 | 0");
}

TEST_CASE("without a topology cores are still whole, and a failure to read it is an error") {
  std::vector<RankFacts> ranks = binding_ranks(2, {});
  ranks[0].topology.reset();
  CHECK(bound_cpus(ranks) == "0-3,8-11 | 4-7,12-15");

  ranks[0].topology = detail::read_topology({{"HWLOC_XMLFILE", "/no/such.xml"}});
  CHECK_THAT(plan_machine(ranks)[1].findings.errors.at(0), contains("/no/such.xml"));
  CHECK_THAT(detail::read_topology({{"HWLOC_SYNTHETIC", "pack:x"}}).problem, contains("pack:x"));
}

TEST_CASE("a NUMA node that is only memory takes no cores") {
  const auto topology =
      detail::read_topology({{"HWLOC_SYNTHETIC", "pack:2 [numa] [numa] core:2 pu:2"}});
  REQUIRE(topology.numa_nodes.size() == 2);
  CHECK(topology.numa_nodes[1].cores == std::vector<std::vector<int>>{{4, 5}, {6, 7}});
}

TEST_CASE("on machines like Lassen and g4dn.metal, ranks have cores of their own by their GPUs") {
  const MachineShape shape = GENERATE(MachineShape{2, 20, 4, 2, 8}, MachineShape{2, 24, 2, 4, 0});
  const std::string overflow = GENERATE("hide-rank", "share");
  for (int count = 1; count <= 16; ++count) {
    CAPTURE(shape.cores_per_socket, overflow, count);
    std::map<int, const RankPlan*> owner;
    bool is_right = true;
    const auto plans = plan_machine(binding_ranks(count, shape, {{"gpu_overflow", overflow}}));
    for (const RankPlan& plan : plans) {
      is_right &= std::cmp_equal(plan.cpus.size(), plan.threads.intra_op * shape.threads_per_core);
      for (const int cpu : plan.cpus) {
        const int core = shape.core_of(cpu);
        is_right &= owner.emplace(core, &plan).first->second == &plan;
        for (const Gpu& gpu : plan.gpu.devices) {
          is_right &= core / shape.cores_per_socket == socket_of_gpu(gpu, shape);
        }
      }
    }
    INFO(bound_cpus(plans));
    CHECK(is_right);
  }
}

MachineShape any_shape() { return {pick(1, 5), pick(1, 7), pick(1, 4), pick(0, 3), pick(0, 9)}; }

std::set<int> some_of(const std::vector<int>& all) {
  std::set<int> some{all[pick<std::size_t>(0, all.size())]};
  for (const int item : all) {
    if (pick(0, 2) == 0) some.insert(item);
  }
  return some;
}

TEST_CASE("on any machine, no GPU is given twice or from outside the pool, nor a CPU of no mask") {
  check_property([] {
    const MachineShape shape = any_shape();
    const bool shares = pick(0, 2) == 0;
    auto ranks =
        binding_ranks(pick(1, 13), shape, {{"gpu_overflow", shares ? "share" : "hide-rank"}});
    for (RankFacts& rank : ranks) {
      if (pick(0, 2) == 0) restrict_mask(rank, some_of(rank.cpu.cpus), shape);
      if (rank.gpu.devices.empty() || pick(0, 2) == 0) continue;
      std::string pool;
      for (const int gpu :
           some_of(made_up_cpus(0, shape.sockets * shape.gpus_per_socket, 0).cpus)) {
        pool += made_up_uuid(gpu) + ',';
      }
      rank.gpu.inherited = pool;
    }

    const auto plans = plan_machine(ranks);
    std::set<std::string> taken;
    std::map<int, std::size_t> owner;
    for (std::size_t i = 0; i < ranks.size(); ++i) {
      RC_ASSERT(!plans[i].cpus.empty());
      RC_ASSERT(std::ranges::includes(ranks[i].cpu.cpus, plans[i].cpus));
      for (const Gpu& gpu : plans[i].gpu.devices) {
        const bool is_first = taken.insert(gpu.uuid).second;
        RC_ASSERT(is_first || shares);
        RC_ASSERT(ranks[i].gpu.inherited.value_or(gpu.uuid).find(gpu.uuid) != std::string::npos);
      }
      for (const int cpu : plans[i].cpus) {
        const bool is_own = owner.emplace(shape.core_of(cpu), i).first->second == i;
        RC_ASSERT(is_own || plans[i].cpus_reason.starts_with("part of a core"));
      }
    }
  });
}

TEST_CASE("in any allocation with a core for each rank, no two ranks share one") {
  check_property([] {
    const MachineShape shape = any_shape();
    const std::set<int> allocation = some_of(binding_ranks(1, shape)[0].cpu.cpus);
    std::set<int> cores;
    for (const int cpu : allocation) cores.insert(shape.core_of(cpu));
    auto ranks = binding_ranks(pick(0, static_cast<int>(cores.size())) + 1, shape);
    for (RankFacts& rank : ranks) restrict_mask(rank, allocation, shape);

    std::map<int, const RankPlan*> owner;
    for (const RankPlan& plan : plan_machine(ranks)) {
      for (const int cpu : plan.cpus) {
        const bool is_own = owner.emplace(shape.core_of(cpu), &plan).first->second == &plan;
        RC_ASSERT(is_own);
      }
    }
  });
}

std::vector<RankPlan> plans_made_apart(std::vector<RankFacts> ranks,
                                       const detail::Environment& environment, int launcher_cpus) {
  std::vector<RankPlan> plans;
  for (RankFacts& rank : ranks) {
    rank.topology = ranks.front().topology;
    plans.push_back(cli::plan_without_mpi(rank, environment, launcher_cpus));
  }
  return plans;
}

TEST_CASE("alike ranks that plan without MPI reach the plan that they would make together") {
  check_property([] {
    const auto ranks = binding_ranks(pick(1, 10), any_shape(),
                                     {{"gpu_overflow", pick(0, 2) == 0 ? "share" : "hide-rank"}});
    const auto together = plan_machine(ranks);
    const auto apart = plans_made_apart(ranks, {}, ranks[0].cpu.machine_cpus);
    RC_ASSERT(bound_cpus(apart) == bound_cpus(together));
    for (std::size_t i = 0; i < ranks.size(); ++i) {
      RC_ASSERT(apart[i].gpu.visible_devices.value_or("unset") ==
                together[i].gpu.visible_devices.value_or("unset"));
      RC_ASSERT(apart[i].threads.intra_op == together[i].threads.intra_op);
    }
  });
}

TEST_CASE("without MPI, a task keeps the GPU that Slurm gave it, and cores stay apart") {
  std::vector<RankFacts> ranks = binding_ranks(4, {});
  for (RankFacts& rank : ranks) {
    rank.launcher.name = "srun";
    rank.gpu.inherited = std::to_string(rank.rank);
  }
  const auto plans = plans_made_apart(ranks, {{"SLURM_GPUS_ON_NODE", "4"}}, 16);
  CHECK(bound_cpus(plans) == "0-1,8-9 | 2-3,10-11 | 4-5,12-13 | 6-7,14-15");
  CHECK(plans[3].gpu.visible_devices == made_up_uuid(3));
  CHECK(plans[3].findings.warnings.empty());
  CHECK(plans_made_apart(ranks, {}, 16)[3].gpu.hides_all);
}

TEST_CASE("without MPI, ranks bound to sockets split them, but do not bind on a guess") {
  std::vector<RankFacts> ranks = binding_ranks(4, {});
  restrict_mask(ranks[2], {0, 1, 2, 3, 8, 9, 10, 11}, {});
  const RankPlan plan = cli::plan_without_mpi(ranks[2], {}, 16);
  CHECK(plan.threads.intra_op == 2);
  CHECK(plan.cpus == ranks[2].cpu.cpus);
  CHECK_THAT(plan.findings.warnings.at(0), contains("bind=cores is ignored"));
}

TEST_CASE("without MPI, what cannot be known is an error") {
  RankFacts rank = binding_ranks(2, {}, {{"gpus", "free"}})[1];
  CHECK_THAT(cli::plan_without_mpi(rank, {}, 16).findings.errors.at(0), contains("name the GPUs"));

  rank = binding_ranks(4, {})[1];
  rank.launcher = {.name = "Flux", .rank = 1, .size = 4, .local_rank = 1};
  CHECK_THAT(cli::plan_without_mpi(rank, {}, 16).findings.errors.at(0), contains("how many ranks"));
  CHECK(cli::plan_without_mpi(rank, {{"FLUX_JOB_NNODES", "2"}}, 16).gpu.visible_devices ==
        made_up_uuid(1));
}

TEST_CASE("a rank that is bound to slower cores than another is warned") {
  auto ranks = binding_ranks(2, {1, 8, 1, 0});
  ranks[0].topology.value().efficiency_cpus = {4, 5, 6, 7};
  const auto plans = plan_machine(ranks);
  CHECK(plans[0].findings.warnings.empty());
  CHECK_THAT(plans[1].findings.warnings.at(0), contains("CPUs 4-7 are efficiency cores"));
  ranks.pop_back();
  ranks[0].launcher = {};
  CHECK(plan_machine(ranks)[0].findings.warnings.empty());
}

TEST_CASE("bind=cores warns where ranks of another communicator may take the same cores") {
  auto ranks = binding_ranks(2, {1, 8, 1, 0});
  for (RankFacts& rank : ranks) rank.launcher.size = 4;
  CHECK(plan_machine(ranks)[0].findings.warnings.empty());
  for (RankFacts& rank : ranks) rank.launcher.local_size = 4;
  CHECK_THAT(plan_machine(ranks)[0].findings.warnings.at(0), contains("2 other ranks"));
}

}  // namespace
}  // namespace distinit::test
