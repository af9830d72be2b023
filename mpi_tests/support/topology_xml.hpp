#pragma once

#include <fmt/format.h>

#include <string>
#include <vector>

#include "mocks/machine.hpp"

namespace distinit::test {

/// A made-up machine with one NUMA node a socket. As on Linux, the second threads of the cores are
/// numbered after all the first ones.
struct MachineShape {
  int sockets = 2;
  int cores_per_socket = 4;
  int threads_per_core = 2;
  /// They have the mocks' bus ids, and fill the sockets in order.
  int gpus_per_socket = 4;
  int first_cpu = 0;

  [[nodiscard]] int cpu(int core, int thread) const {
    return first_cpu + core + thread * sockets * cores_per_socket;
  }
  [[nodiscard]] int core_of(int cpu) const {
    return (cpu - first_cpu) % (sockets * cores_per_socket);
  }

  /// As lstopo would write it, with an NVSwitch and another maker's display that are no GPUs.
  [[nodiscard]] std::string xml() const {
    std::string text = fmt::format(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<!DOCTYPE topology SYSTEM \"hwloc2.dtd\">\n"
        "<topology version=\"2.0\">\n{}>\n",
        tag("Machine", 0, cpus(0, sockets * cores_per_socket), (1 << sockets) - 1));
    for (int socket = 0; socket < sockets; ++socket) text += socket_xml(socket);
    return text + "</object>\n</topology>\n";
  }

 private:
  static std::string tag(const char* type, int index, const std::vector<int>& cpus, int nodes) {
    std::vector<unsigned> words(cpus.back() / 32 + 1);
    for (const int cpu : cpus) words[cpu / 32] |= 1U << (cpu % 32);
    std::string mask;
    for (const unsigned word : words) {
      mask.insert(0, fmt::format("{:#010x}{}", word, mask.empty() ? "" : ","));
    }
    return fmt::format(R"(<object type="{0}" os_index="{1}" cpuset="{2}" complete_cpuset="{2}" )"
                       R"(nodeset="{3:#x}" complete_nodeset="{3:#x}")",
                       type, index, mask, nodes);
  }

  static std::string device(unsigned bus, const char* kind) {
    return fmt::format(
        "<object type=\"PCIDev\" pci_busid=\"0000:{:02x}:00.0\" pci_type=\"{} [0000:0000] a1\"/>\n",
        bus, kind);
  }

  [[nodiscard]] std::vector<int> cpus(int first_core, int cores) const {
    std::vector<int> all;
    for (int thread = 0; thread < threads_per_core; ++thread) {
      for (int core = 0; core < cores; ++core) all.push_back(cpu(first_core + core, thread));
    }
    return all;
  }

  [[nodiscard]] std::string socket_xml(int socket) const {
    const int first = socket * cores_per_socket;
    const int node = 1 << socket;
    std::string text = tag("Package", socket, cpus(first, cores_per_socket), node) + ">\n";
    text += tag("NUMANode", socket, cpus(first, cores_per_socket), node) + "/>\n";
    for (int core = first; core < first + cores_per_socket; ++core) {
      text += tag("Core", core, cpus(core, 1), node) + ">\n";
      for (const int thread : cpus(core, 1)) text += tag("PU", thread, {thread}, node) + "/>\n";
      text += "</object>\n";
    }
    text += device(1 + socket, socket == 0 ? "0300 [1a03:2000]" : "0680 [10de:1af1]");
    for (int gpu = 0; gpu < gpus_per_socket; ++gpu) {
      text += device(mock::pci_bus(socket * gpus_per_socket + gpu), "0302 [10de:20b0]");
    }
    return text + "</object>\n";
  }
};

}  // namespace distinit::test
