// Reads a machine's NUMA nodes, cores and GPU slots with hwloc, from this host or from a saved
// file.

#include "facts/topology.hpp"

#include <fmt/format.h>
#include <hwloc.h>

#include <algorithm>
#include <map>
#include <memory>
#include <span>

#include "facts/files.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

using Hwloc = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;
using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

Hwloc new_hwloc() {
  hwloc_topology_t handle = nullptr;
  if (hwloc_topology_init(&handle) != 0) throw std::bad_alloc();
  hwloc_topology_set_type_filter(handle, HWLOC_OBJ_PCI_DEVICE, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  return {handle, hwloc_topology_destroy};
}

std::vector<hwloc_obj_t> objects_of(const Hwloc& hwloc, hwloc_obj_type_t type) {
  std::vector<hwloc_obj_t> objects;
  for (hwloc_obj_t object = nullptr;
       (object = hwloc_get_next_obj_by_type(hwloc.get(), type, object)) != nullptr;) {
    objects.push_back(object);
  }
  return objects;
}

/// Returns the first NUMA node that is attached above `object`. Memory without CPUs of its own,
/// such as HBM or CXL, is a NUMA node too, but hwloc lists it later.
int numa_node_of(hwloc_obj_t object) {
  while (object != nullptr && object->memory_first_child == nullptr) object = object->parent;
  while (object != nullptr && object->type != HWLOC_OBJ_NUMANODE) {
    object = object->memory_first_child;
  }
  return object != nullptr ? static_cast<int>(object->os_index) : 0;
}

std::vector<NumaNode> numa_nodes_in(const Hwloc& hwloc) {
  std::vector<NumaNode> nodes;
  hwloc_obj_t last_core = nullptr;
  for (hwloc_obj_t thread : objects_of(hwloc, HWLOC_OBJ_PU)) {
    const int number = numa_node_of(thread);
    auto node = std::ranges::find(nodes, number, &NumaNode::number);
    if (node == nodes.end()) node = nodes.insert(node, {.number = number});

    hwloc_obj_t core = hwloc_get_ancestor_obj_by_type(hwloc.get(), HWLOC_OBJ_CORE, thread);
    if (core == nullptr || core != last_core || node->cores.empty()) node->cores.emplace_back();
    node->cores.back().push_back(static_cast<int>(thread->os_index));
    last_core = core;
  }
  return nodes;
}

/// Returns the GPUs by bus id. The PCI class excludes NVIDIA's switches and sound chips.
std::map<std::string, hwloc_obj_t> nvidia_gpus_in(const Hwloc& hwloc) {
  constexpr unsigned nvidia_vendor_id = 0x10DE;
  constexpr unsigned display_class = 0x03;
  std::map<std::string, hwloc_obj_t> gpus;
  for (hwloc_obj_t device : objects_of(hwloc, HWLOC_OBJ_PCI_DEVICE)) {
    const auto& pci = device->attr->pcidev;
    if (pci.vendor_id != nvidia_vendor_id || pci.class_id >> 8U != display_class) continue;
    gpus[fmt::format("{:04x}:{:02x}:{:02x}.{:x}", pci.domain, pci.bus, pci.dev, pci.func)] = device;
  }
  return gpus;
}

std::vector<int> cpus_in(hwloc_const_bitmap_t set) {
  std::vector<int> cpus;
  for (int cpu = 0; cpu <= hwloc_bitmap_last(set); ++cpu) {
    if (hwloc_bitmap_isset(set, cpu) != 0) cpus.push_back(cpu);
  }
  return cpus;
}

/// Linux gives the fastest core a capacity of 1024. Cores of one kind differ a little by their
/// clocks.
bool is_low_capacity(int capacity) { return capacity < 1024 * 3 / 4; }

[[maybe_unused]] bool marks_efficiency_core(const hwloc_info_s& info) {
  const std::string_view name = info.name;
  const std::string_view value = info.value;
  if (name == "CoreType") return value == "IntelAtom";
  const auto capacity = parse_number<int>(value);
  return name == "LinuxCapacity" && capacity && is_low_capacity(*capacity);
}

/// This avoids hwloc's ranking of CPU kinds, which also separates cores that differ only in top
/// clock.
std::vector<int> efficiency_cpus_in([[maybe_unused]] const Hwloc& hwloc) {
  std::vector<int> cpus;
#if HWLOC_API_VERSION >= 0x20400
  const Bitmap set(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  for (int kind = 0; set && kind < hwloc_cpukinds_get_nr(hwloc.get(), 0); ++kind) {
    unsigned count = 0;
    hwloc_info_s* infos = nullptr;
    hwloc_cpukinds_get_info(hwloc.get(), kind, set.get(), nullptr, &count, &infos, 0);
    if (std::ranges::none_of(std::span(infos, count), marks_efficiency_core)) continue;
    // A saved file may give an infinite set.
    hwloc_bitmap_and(set.get(), set.get(), hwloc_topology_get_complete_cpuset(hwloc.get()));
    std::ranges::copy(cpus_in(set.get()), std::back_inserter(cpus));
  }
#endif
  std::ranges::sort(cpus);
  return cpus;
}

Topology topology_in(const Hwloc& hwloc) {
  Topology topology{.numa_nodes = numa_nodes_in(hwloc)};
  topology.efficiency_cpus = efficiency_cpus_in(hwloc);
  for (const auto& [bus_id, device] : nvidia_gpus_in(hwloc)) {
    hwloc_const_cpuset_t near = hwloc_get_non_io_ancestor_obj(hwloc.get(), device)->cpuset;
    GpuSlot& slot = topology.gpus.emplace_back(GpuSlot{bus_id});
    for (const NumaNode& node : topology.numa_nodes) {
      const auto is_near = [&](const auto& core) { return hwloc_bitmap_isset(near, core[0]) != 0; };
      if (std::ranges::any_of(node.cores, is_near)) slot.numa_nodes.push_back(node.number);
    }
  }
  return topology;
}

/// An hwloc info attribute, from the device's children (the drivers' back ends put it there) or
/// else from the device itself.
std::optional<std::string> info_attribute(hwloc_obj_t device, const char* name) {
  for (hwloc_obj_t child = device->io_first_child; child != nullptr; child = child->next_sibling) {
    if (const char* const value = hwloc_obj_get_info_by_name(child, name)) return value;
  }
  if (const char* const value = hwloc_obj_get_info_by_name(device, name)) return value;
  return std::nullopt;
}

GpuDevice saved_gpu(const std::string& bus_id, hwloc_obj_t device, std::size_t index) {
  constexpr std::uint64_t assumed_kib = 80U << 20U;
  const auto kib =
      parse_number<std::uint64_t>(info_attribute(device, "CUDAGlobalMemorySize").value_or(""));
  const std::uint64_t bytes = kib.value_or(assumed_kib) << 10U;
  return {.uuid = info_attribute(device, "NVIDIAUUID")
                      .value_or(fmt::format("GPU-{:08x}-0000-0000-0000-000000000000", index)),
          .pci_bus_id = bus_id,
          .name = info_attribute(device, "GPUModel")
                      .value_or(info_attribute(device, "PCIDevice").value_or("")),
          .total_bytes = bytes,
          .free_bytes = bytes};
}

/// Reads a file that holds a list of CPUs, such as "0-3,8".
std::vector<int> cpus_listed_in(const std::string& path) {
  const Bitmap set(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  const std::string list(trimmed(read_system_file(path)));
  if (!set || hwloc_bitmap_list_sscanf(set.get(), list.c_str()) != 0) return {};
  return cpus_in(set.get());
}

}  // namespace

Topology read_topology(const Environment& environment) {
  const Hwloc hwloc = new_hwloc();
  // A cgroup may deny this rank the CPUs of the other local ranks, which it plans for too.
  hwloc_topology_set_flags(hwloc.get(), HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  // hwloc's x86 back end is slow, since it visits every CPU, and it adds nothing that we use.
  hwloc_topology_set_components(hwloc.get(), HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, "x86");

  // hwloc would read these variables itself, but would silently use the real machine if they are
  // bad.
  std::string source = "this machine";
  int status = 0;
  if (const auto text = variable(environment, "HWLOC_SYNTHETIC")) {
    source = fmt::format("{} (from HWLOC_SYNTHETIC); correct or unset it", in_quotes(*text));
    status = hwloc_topology_set_synthetic(hwloc.get(), text->c_str());
  } else if (const auto path = variable(environment, "HWLOC_XMLFILE")) {
    source = fmt::format("{} (from HWLOC_XMLFILE); correct or unset it", in_quotes(*path));
    status = hwloc_topology_set_xml(hwloc.get(), path->c_str());
  }
  if (status != 0 || hwloc_topology_load(hwloc.get()) != 0) {
    return {.problem = "hwloc cannot read " + source};
  }
  Topology topology = topology_in(hwloc);
  // Older versions of hwloc learn the kinds of cores only from the x86 back end.
  if (hwloc_topology_is_thissystem(hwloc.get()) != 0)
    topology.efficiency_cpus = read_efficiency_cpus();
  return topology;
}

std::vector<int> read_efficiency_cpus(const std::string& root) {
  // Linux lists Intel's efficiency cores separately. Arm's are recognized by their lower capacity.
  std::vector<int> cpus = cpus_listed_in(root + "/sys/devices/cpu_atom/cpus");
  if (!cpus.empty()) return cpus;

  const std::string folder = root + "/sys/devices/system/cpu";
  for (const int cpu : cpus_listed_in(folder + "/online")) {
    const auto capacity = parse_number<int>(
        trimmed(read_system_file(fmt::format("{}/cpu{}/cpu_capacity", folder, cpu))));
    if (!capacity) return {};
    if (is_low_capacity(*capacity)) cpus.push_back(cpu);
  }
  return cpus;
}

SavedMachine parse_saved_machine(std::string_view xml) {
  // hwloc's built-in XML parser accepts neither CR nor blank lines in the header.
  std::string text;
  for (const std::string_view line : split(xml, '\n')) {
    if (!trimmed(line).empty()) text.append(trimmed(line)).push_back('\n');
  }

  const Hwloc hwloc = new_hwloc();
  // hwloc's OS devices hold the UUIDs. Listing them would start the GPUs' runtimes on a live
  // machine, but not for a file.
  hwloc_topology_set_type_filter(hwloc.get(), HWLOC_OBJ_OS_DEVICE, HWLOC_TYPE_FILTER_KEEP_ALL);
  const auto length = static_cast<int>(text.size() + 1);
  if (hwloc_topology_set_xmlbuffer(hwloc.get(), text.c_str(), length) != 0 ||
      hwloc_topology_load(hwloc.get()) != 0) {
    return {.topology = {.problem = "hwloc " HWLOC_VERSION " cannot read it"}};
  }

  SavedMachine machine{topology_in(hwloc)};
  for (const auto& [bus_id, device] : nvidia_gpus_in(hwloc)) {
    machine.gpus.push_back(saved_gpu(bus_id, device, machine.gpus.size()));
  }
  return machine;
}

}  // namespace distinit::detail
