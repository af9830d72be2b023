// Converts facts and plans to and from JSON. The field names are a stored format, so they are
// spelled out and do not follow the members' names. nlohmann's macros are not used, since they
// support missing fields and `ordered_json` only in versions that are newer than the one we
// require.

#include "plan/json.hpp"

#include <array>

namespace distinit::detail {
namespace {

// Each `each_field` lists a struct's fields once, for reading and for writing.

void each_field(Setting& setting, auto&& field) {
  field("value", setting.text);
  field("origin", setting.origin);
}

void each_field(LauncherFacts& launcher, auto&& field) {
  field("name", launcher.name);
  field("starts_mpi", launcher.starts_mpi);
  field("rank", launcher.rank);
  field("size", launcher.size);
  field("local_rank", launcher.local_rank);
  field("local_size", launcher.local_size);
  field("gpus_from_exec", launcher.gpus_from_exec);
}

void each_field(GpuDevice& device, auto&& field) {
  field("uuid", device.uuid);
  field("pci_bus_id", device.pci_bus_id);
  field("name", device.name);
  field("total_bytes", device.total_bytes);
  field("free_bytes", device.free_bytes);
  field("compute_mode", device.compute_mode);
  field("is_partitioned", device.is_partitioned);
  field("slices", device.slices);
  field("memory_problem", device.memory_problem);
  field("faults", device.faults);
}

void each_field(GpuFacts& gpu, auto&& field) {
  field("inherited", gpu.inherited);
  field("counts_in_pci_order", gpu.counts_in_pci_order);
  field("devices", gpu.devices);
  field("blocked", gpu.blocked);
  field("unreadable", gpu.unreadable);
  field("has_mps", gpu.has_mps);
  field("nvml_problem", gpu.nvml_problem);
  field("counted_by_cuda", gpu.counted_by_cuda);
}

void each_field(CpuQuota& quota, auto&& field) {
  field("group", quota.group);
  field("cpus", quota.cpus);
}

void each_field(CpuFacts& cpu, auto&& field) {
  field("cpus", cpu.cpus);
  field("cores", cpu.cores);
  field("machine_cpus", cpu.machine_cpus);
  field("quotas", cpu.quotas);
  field("omp_num_threads", cpu.omp_num_threads);
}

void each_field(NumaNode& node, auto&& field) {
  field("number", node.number);
  field("cores", node.cores);
}

void each_field(GpuSlot& slot, auto&& field) {
  field("pci_bus_id", slot.pci_bus_id);
  field("numa_nodes", slot.numa_nodes);
}

void each_field(Topology& topology, auto&& field) {
  field("numa_nodes", topology.numa_nodes);
  field("gpus", topology.gpus);
  field("efficiency_cpus", topology.efficiency_cpus);
  field("problem", topology.problem);
}

void each_field(RankFacts& facts, auto&& field) {
  field("rank", facts.rank);
  field("job_size", facts.job_size);
  field("node_rank", facts.node_rank);
  field("host", facts.host);
  field("settings", facts.settings);
  field("launcher", facts.launcher);
  field("gpu", facts.gpu);
  field("cpu", facts.cpu);
  field("topology", facts.topology);
  field("luck", facts.tie_breaker);
}

void each_field(Gpu& gpu, auto&& field) {
  field("uuid", gpu.uuid);
  field("pci_bus_id", gpu.pci_bus_id);
  field("name", gpu.name);
  field("memory_bytes", gpu.memory_bytes);
  field("memory_limit_bytes", gpu.memory_limit_bytes);
  field("ordinal", gpu.ordinal);
}

void each_field(GpuPlan& gpu, auto&& field) {
  field("devices", gpu.devices);
  field("visible_devices", gpu.visible_devices);
  field("hides_all", gpu.hides_all);
  field("reason", gpu.reason);
  field("unknown_size", gpu.unknown_size);
}

void each_field(ThreadPlan& threads, auto&& field) {
  field("intra_op", threads.intra_op);
  field("inter_op", threads.inter_op);
  field("budget", threads.budget);
  field("reason", threads.reason);
}

void each_field(RankPlan& plan, auto&& field) {
  field("seed", plan.seed);
  field("gpu", plan.gpu);
  field("cpus", plan.cpus);
  field("cpus_reason", plan.cpus_reason);
  field("threads", plan.threads);
  field("errors", plan.findings.errors);
  field("warnings", plan.findings.warnings);
}

constexpr auto enumerators_of(Origin /*unused*/) { return origin_names; }
constexpr auto enumerators_of(ComputeMode /*unused*/) {
  return std::array{"shared", "prohibited", "exclusive"};
}

template <class T>
concept Scalar = std::is_arithmetic_v<T> || std::same_as<T, std::string>;

template <class T>
Json written(T& value) {
  if constexpr (Scalar<T>) {
    return value;
  } else if constexpr (std::is_enum_v<T>) {
    return enumerators_of(value).at(static_cast<std::size_t>(value));
  } else if constexpr (requires { value.has_value(); }) {
    return value ? written(*value) : Json();
  } else if constexpr (std::same_as<T, Settings>) {
    Json json = Json::object();
    for (auto& [name, setting] : value) json[name] = written(setting);
    return json;
  } else if constexpr (std::ranges::range<T>) {
    Json json = Json::array();
    for (auto& item : value) json.push_back(written(item));
    return json;
  } else {
    Json json = Json::object();
    each_field(value, [&](const char* name, auto& field) { json[name] = written(field); });
    return json;
  }
}

template <class T>
void read_into(T& value, const Json& json) {
  if constexpr (Scalar<T>) {
    json.get_to(value);
  } else if constexpr (std::is_enum_v<T>) {
    const auto names = enumerators_of(value);
    const auto found = std::ranges::find(names, json.get<std::string>());
    if (found != names.end()) value = static_cast<T>(found - names.begin());
  } else if constexpr (requires { value.has_value(); }) {
    if (!json.is_null()) read_into(value.emplace(), json);
  } else if constexpr (std::same_as<T, Settings>) {
    for (const auto& [name, item] : json.get_ref<const Json::object_t&>())
      read_into(value[name], item);
  } else if constexpr (std::ranges::range<T>) {
    for (const Json& item : json.get_ref<const Json::array_t&>())
      read_into(value.emplace_back(), item);
  } else {
    const auto& object = json.get_ref<const Json::object_t&>();
    each_field(value, [&](const char* name, auto& field) {
      if (const auto found = object.find(name); found != object.end())
        read_into(field, found->second);
    });
  }
}

template <class T>
T read_as(const Json& json) {
  T value;
  read_into(value, json);
  return value;
}

}  // namespace

Json json_of(Settings settings) { return written(settings); }

Json json_of(RankFacts facts) { return written(facts); }

Json json_of(RankPlan plan) { return written(plan); }

Settings settings_from(const Json& json) { return read_as<Settings>(json); }

RankFacts facts_from(const Json& json) { return read_as<RankFacts>(json); }

RankPlan plan_from(const Json& json) { return read_as<RankPlan>(json); }

}  // namespace distinit::detail
