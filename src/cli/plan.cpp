// `distinit plan`: runs the planners of start-up without MPI, on this machine or on saved facts.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>

#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "cli/placement.hpp"
#include "cli/plan/inputs.hpp"
#include "cli/plan/picture.hpp"
#include "facts/gpus.hpp"
#include "plan/gpu_pool.hpp"
#include "plan/visible_devices.hpp"
#include "report/escape.hpp"
#include "runtime/startup.hpp"
#include "support/fail.hpp"

namespace distinit::cli {
namespace {

using detail::RankFacts;

constexpr int max_planned_ranks = 2048;

/// Replaces the hardware in `facts` by a saved machine's. What came from variables is kept.
void use_saved_machine(RankFacts& facts, const std::string& path) {
  detail::SavedMachine machine = saved_machine_from(read_plan_input(path), path);
  facts.host = std::filesystem::path(path).stem();
  facts.gpu = {.inherited = facts.gpu.inherited,
               .counts_in_pci_order = true,
               .devices = std::move(machine.gpus)};

  std::map<int, int> core_of_cpu;
  for (const detail::NumaNode& node : machine.topology.numa_nodes) {
    for (const std::vector<int>& core : node.cores) {
      for (const int cpu : core) core_of_cpu[cpu] = std::ranges::min(core);
    }
  }
  facts.cpu = {.machine_cpus = static_cast<int>(core_of_cpu.size()),
               .omp_num_threads = facts.cpu.omp_num_threads};
  for (const auto& [cpu, core] : core_of_cpu) {
    facts.cpu.cpus.push_back(cpu);
    facts.cpu.cores.push_back(core);
  }
  facts.topology = std::move(machine.topology);
}

/// As under `mpirun --bind-to none`: every rank sees what `first` sees.
std::vector<RankFacts> ranks_like(const RankFacts& first, std::optional<int> asked) {
  const Options options = options_of(first.settings);
  detail::Findings ignored;
  const detail::GpuRequest request = detail::gpu_request_of(options);
  const auto gpus = static_cast<int>(request.kind == detail::GpuRequest::Kind::listed
                                         ? gpu_pool(first.gpu, request, {}, ignored).size()
                                         : visible_gpus(first.gpu).size());
  const int size = asked.value_or(std::max(1, gpus / *options.gpus_per_rank));
  if (size < 1 || size > max_planned_ranks) {
    detail::fail_input("--ranks cannot be {}; use a count from 1 to {}", size, max_planned_ranks);
  }
  std::vector<RankFacts> ranks(size, first);
  for (int rank = 0; rank < size; ++rank) {
    ranks[rank].rank = rank;
    ranks[rank].job_size = size;
    ranks[rank].launcher = {
        .name = "mpirun", .rank = rank, .size = size, .local_rank = rank, .local_size = size};
    if (rank > 0) ranks[rank].topology.reset();
  }
  return ranks;
}

/// The facts of a saved job, as if that job had also been started with the options in `given`.
std::vector<RankFacts> saved_ranks(const std::string& path, const detail::Settings& given) {
  std::vector<RankFacts> ranks = saved_job_from(read_plan_input(path), path);
  for (const auto& [name, setting] : given) {
    const auto saved = ranks.front().settings.find(name);
    if (saved != ranks.front().settings.end() && saved->second.origin > setting.origin) continue;
    for (RankFacts& rank : ranks) rank.settings[name] = setting;
  }
  return ranks;
}

void throw_planned_errors(const Placement& placement) {
  std::vector<std::string> by_rank;
  by_rank.reserve(placement.plans.size());
  for (const detail::RankPlan& plan : placement.plans) {
    by_rank.push_back(fmt::to_string(fmt::join(plan.findings.errors, "; ")));
  }
  if (const std::string errors = host_map_of(placement).fold(by_rank); !errors.empty()) {
    detail::fail_input("this job would not start\n  {}", printable(errors));
  }
}

class PlanCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {
        {"--ranks", &ranks_, "How many ranks share the machine; by default, one for each GPU", "N"},
        {"--topology", &topology_, "Plan for another machine, which lstopo has saved", "FILE.xml"},
        {"--facts", &facts_, "Plan again for a real job, which distinit info --json has saved",
         "FILE"},
        {"--json", &json_, "Print one JSON document, as info does"}};
  }

  int run(const Invocation& invocation) override {
    if (facts_ && (ranks_ || topology_)) {
      detail::fail_input(
          "--facts brings its own ranks and machines; leave out --ranks and --topology");
    }
    const Placement placement = plan_job(ranks_to_plan({.flags = invocation.flags}));
    throw_planned_errors(placement);
    print_result(json_ ? placement_json(placement) : placement_picture(placement));
    return exit_ok;
  }

 private:
  [[nodiscard]] std::vector<RankFacts> ranks_to_plan(const detail::OptionSources& sources) const {
    const detail::Environment environment = detail::read_environment();
    detail::Findings findings;
    RankFacts first;
    if (facts_ || topology_) {
      first.settings = read_settings(sources, environment, findings);
      first.gpu = detail::read_gpu_facts(environment, /*ask_driver=*/false);
      first.cpu.omp_num_threads = detail::variable(environment, "OMP_NUM_THREADS");
    } else {
      first = collect_facts(sources, environment, findings);
      first.topology = detail::read_topology(environment);
      if (!first.topology->problem.empty()) findings.errors.push_back(first.topology->problem);
    }
    throw_or_warn(findings);

    if (facts_) return saved_ranks(*facts_, first.settings);
    if (topology_) use_saved_machine(first, *topology_);
    return ranks_like(first, ranks_);
  }

  std::optional<int> ranks_;
  std::optional<std::string> topology_;
  std::optional<std::string> facts_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_plan_command() { return std::make_unique<PlanCommand>(); }

}  // namespace distinit::cli
