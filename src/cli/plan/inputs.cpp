#include "cli/plan/inputs.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <memory>
#include <set>

#include "cli/placement.hpp"
#include "options/table.hpp"
#include "options/values.hpp"
#include "plan/json.hpp"
#include "report/escape.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

using detail::in_quotes;
using detail::Json;

constexpr std::size_t max_input_mib = 512;
constexpr int max_json_depth = 32;
constexpr int max_cpus = 1 << 16;

/// hwloc does not validate its files, and some bad ones crash it. So a child process tries the file
/// first.
bool crashes_hwloc(std::string_view xml) {
  const pid_t child = fork();
  if (child == 0) {
    const rlimit no_core_file{};
    setrlimit(RLIMIT_CORE, &no_core_file);
    dup2(open("/dev/null", O_WRONLY), STDERR_FILENO);
    alarm(60);
    static_cast<void>(detail::parse_saved_machine(xml));
    _exit(0);
  }
  int status = 0;
  return child > 0 && waitpid(child, &status, 0) == child && status != 0;
}

void require_that(bool condition, std::string_view problem) {
  if (!condition) throw std::invalid_argument(std::string(problem));
}

bool is_cpu_number(int cpu) { return cpu >= 0 && cpu < max_cpus; }

void check_topology(const detail::Topology& topology) {
  std::set<int> numbers;
  std::set<int> cpus;
  const auto is_new = [&](int cpu) { return is_cpu_number(cpu) && cpus.insert(cpu).second; };
  for (const detail::NumaNode& node : topology.numa_nodes) {
    require_that(numbers.insert(node.number).second, "a NUMA node is listed twice");
    for (const std::vector<int>& core : node.cores) {
      require_that(!core.empty() && std::ranges::all_of(core, is_new),
                   "a core has no CPU, an impossible one, or one of another core");
    }
  }
}

void check_saved_rank(detail::RankFacts& facts, int rank, int size) {
  require_that(facts.rank == rank, fmt::format("its facts are those of rank {}", facts.rank));
  require_that(facts.node_rank >= 0 && facts.node_rank < size, "its node_rank is out of range");
  const std::vector<int>& cpus = facts.cpu.cpus;
  require_that(!cpus.empty() && std::ranges::all_of(cpus, is_cpu_number) &&
                   std::ranges::adjacent_find(cpus, std::greater_equal()) == cpus.end(),
               "its cpus are not ascending numbers of CPUs");
  for (const detail::CpuQuota& quota : facts.cpu.quotas) {
    require_that(quota.cpus > 0, "a CPU quota is not above 0");
  }
  const int kept = facts.launcher.gpus_from_exec.value_or(0);
  require_that(kept >= 0 && kept <= detail::max_gpus, "its gpus_from_exec is out of range");
  for (auto& [name, setting] : facts.settings) {
    const detail::OptionSpec* const spec = detail::find_option(name);
    require_that(spec != nullptr, fmt::format("there is no option {}", in_quotes(name)));
    Options parsed;
    require_that(spec->field.parse(setting.text, parsed),
                 fmt::format("{} cannot be {}", name, in_quotes(setting.text)));
    setting.text = *spec->field.print(parsed);
  }
  if (facts.topology) check_topology(*facts.topology);
}

Json parse_saved_document(std::string_view text) {
  Json document = Json::parse(text, [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    require_that(depth <= max_json_depth, "it is nested more than 32 deep");
    return true;
  });
  require_that(document.is_object() && document.contains("format"), "it has no \"format\"");
  require_that(document["format"] == placement_format,
               fmt::format("its format is {}, but this distinit knows only {}",
                           in_quotes(document["format"].dump()), placement_format));
  const Json& ranks = document["ranks"];
  require_that(ranks.is_array() && !ranks.empty(), "it has no \"ranks\"");
  require_that(document.value("size", ranks.size()) == document["ranks"].size(),
               "its \"size\" is not the number of its ranks");
  return document;
}

/// Without the "[json.exception.parse_error.101] " in front.
std::string message_of(const std::exception& error) {
  const std::string_view text = error.what();
  return printable(text.substr(text.starts_with("[json") ? text.find(' ') + 1 : 0, 300));
}

}  // namespace

std::string read_plan_input(const std::string& path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rb"), std::fclose);
  std::string text;
  std::array<char, 1U << 16U> block{};
  while (file && std::feof(file.get()) == 0 && std::ferror(file.get()) == 0) {
    const std::size_t bytes = std::fread(block.data(), 1, block.size(), file.get());
    if (std::ranges::count(std::span(block).first(bytes), '\0') > 0) {
      detail::fail_input("{} is not UTF-8 text; unpack it, or save it as UTF-8", in_quotes(path));
    }
    text.append(block.data(), bytes);
    if (text.size() > max_input_mib << 20U) {
      detail::fail_input("{} is larger than {} MiB", in_quotes(path), max_input_mib);
    }
  }
  if (!file || std::ferror(file.get()) != 0) {
    detail::fail_input("cannot read {}: {}", in_quotes(path), detail::system_message(errno));
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);  // The byte-order mark.
  return text;
}

detail::SavedMachine saved_machine_from(std::string_view xml, std::string_view path) {
  std::string problem = "hwloc cannot read it";
  if (!crashes_hwloc(xml)) {
    detail::SavedMachine machine = detail::parse_saved_machine(xml);
    problem = machine.topology.problem;
    if (problem.empty() && !machine.topology.numa_nodes.empty()) return machine;
  }
  detail::fail_input(
      "{} is not a machine's topology: {}. Save one with lstopo FILE.xml; with hwloc 3, add "
      "--export-xml-flags v2",
      in_quotes(path), problem.empty() ? "it has no CPU" : problem);
}

std::vector<detail::RankFacts> saved_job_from(std::string_view json, std::string_view path) {
  std::vector<detail::RankFacts> job;
  std::string where;
  try {
    const Json document = parse_saved_document(json);
    const auto size = static_cast<int>(document["ranks"].size());
    for (int rank = 0; rank < size; ++rank) {
      where = fmt::format("rank {}: ", rank);
      job.push_back(detail::facts_from(document["ranks"][rank].at("facts")));
      check_saved_rank(job.back(), rank, size);
    }
  } catch (const std::exception& error) {
    detail::fail_input("{} is not a saved job: {}{}. Save one with mpirun distinit info --json",
                       in_quotes(path), where, message_of(error));
  }
  return job;
}

}  // namespace distinit::cli
