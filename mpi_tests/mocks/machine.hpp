#pragma once

#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <sstream>
#include <string>

// The made-up GPUs that all mocks show. Lists give one value for each GPU.
//   MOCK_GPUS           how many: 4
//   MOCK_NAMES          list of models: "Mock GPU"
//   MOCK_FREE_MIB       list of free memory: all of it
//   MOCK_TOTAL_MIB      list of sizes, as NVML reports them: 16384
//   MOCK_SM_COUNTS      list of numbers of streaming multiprocessors: 108
//   MOCK_COMPUTE_MODES  list of NVML's compute modes: 0
//   MOCK_MIG_SLICES     list of numbers of MIG devices: 0
//   MOCK_BLOCKED        list of 1 for GPUs that a cgroup hides: 0
//   MOCK_MACHINE        a number that goes into the UUIDs: that of the rig's host, or 0

namespace distinit::mock {

inline constexpr std::uint64_t memory_mib = 16384;

inline std::string setting(const char* name, int gpu, const std::string& fallback) {
  const char* const text = std::getenv(name);
  std::istringstream list(text != nullptr ? text : "");
  std::string item;
  for (int i = 0; i <= gpu; ++i) {
    if (!std::getline(list, item, ',')) return fallback;
  }
  return item;
}

inline int number(const char* name, int gpu, int fallback) {
  return std::stoi(setting(name, gpu, std::to_string(fallback)));
}

inline int gpu_count() { return number("MOCK_GPUS", 0, 4); }

/// The hosts of scripts/on-hosts may share a name, but not a network namespace.
inline unsigned machine_number() {
  unsigned own = 0;
  if (std::getenv("ON_HOSTS_EXEC") != nullptr) {
    std::array<char, 64> link{};  // "net:[4026532281]"
    if (readlink("/proc/self/ns/net", link.data(), link.size() - 1) > 0) {
      own = static_cast<unsigned>(std::strtoul(link.data() + 5, nullptr, 10));
    }
  }
  return static_cast<unsigned>(std::stoul(setting("MOCK_MACHINE", 0, std::to_string(own))));
}

/// Starts with "GPU-0000000N", so that tests can read the index off it.
inline std::string gpu_uuid(int gpu, unsigned machine = machine_number()) {
  return fmt::format("GPU-{:08x}-aaaa-bbbb-cccc-{:012x}", gpu, machine);
}

inline std::string mig_uuid(int gpu, int slice, unsigned machine = machine_number()) {
  return fmt::format("MIG-{:08x}-{:04x}-bbbb-cccc-{:012x}", gpu, slice, machine);
}

inline unsigned pci_bus(int gpu) { return 0x3BU + static_cast<unsigned>(gpu); }

}  // namespace distinit::mock
