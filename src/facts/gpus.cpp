#include "facts/gpus.hpp"

#include <fmt/format.h>

#include <array>

#include "facts/cuda_driver.hpp"
#include "facts/shared_library.hpp"

namespace distinit::detail {
namespace {

// The few parts of nvml.h that we need, so that the build does not need that header.
using NvmlHandle = void*;
constexpr int nvml_success = 0;
constexpr int nvml_no_driver = 9;

struct NvmlPciInfo {
  std::array<char, 16> old_bus_id;
  unsigned domain, bus, device, device_id, subsystem_id;
  std::array<char, 32> bus_id;
};

struct NvmlMemory {
  unsigned long long total, free, used;
};

std::string nvml_text(const SharedLibrary& nvml, const char* function, NvmlHandle handle) {
  std::array<char, 128> text{};
  const int status = nvml.call(function, handle, text.data(), unsigned{text.size() - 1});
  return status == nvml_success ? text.data() : "";
}

GpuDevice describe_device(const SharedLibrary& nvml, NvmlHandle handle) {
  GpuDevice device{.uuid = nvml_text(nvml, "nvmlDeviceGetUUID", handle),
                   .name = nvml_text(nvml, "nvmlDeviceGetName", handle)};
  if (NvmlMemory memory{}; nvml.call("nvmlDeviceGetMemoryInfo", handle, &memory) == nvml_success) {
    device.total_bytes = memory.total;
    device.free_bytes = memory.free;
  }
  return device;
}

std::vector<GpuDevice> slices_of(const SharedLibrary& nvml, NvmlHandle handle,
                                 const GpuDevice& gpu) {
  std::vector<GpuDevice> slices;
  unsigned slots = 0;
  nvml.call("nvmlDeviceGetMaxMigDeviceCount", handle, &slots);
  for (unsigned slot = 0; slot < slots; ++slot) {
    NvmlHandle slice = nullptr;
    if (nvml.call("nvmlDeviceGetMigDeviceHandleByIndex", handle, slot, &slice) == nvml_success) {
      slices.push_back(describe_device(nvml, slice));
      slices.back().pci_bus_id = gpu.pci_bus_id;
    }
  }
  return slices;
}

GpuDevice describe_gpu(const SharedLibrary& nvml, NvmlHandle handle) {
  GpuDevice gpu = describe_device(nvml, handle);
  if (NvmlPciInfo pci{}; nvml.call("nvmlDeviceGetPciInfo_v3", handle, &pci) == nvml_success) {
    gpu.pci_bus_id = fmt::format("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device);
  }
  int mode = 0;
  nvml.call("nvmlDeviceGetComputeMode", handle, &mode);
  if (mode == 2) gpu.compute_mode = ComputeMode::prohibited;
  if (mode == 1 || mode == 3) gpu.compute_mode = ComputeMode::exclusive;

  unsigned mig = 0;
  unsigned pending = 0;
  gpu.is_partitioned =
      nvml.call("nvmlDeviceGetMigMode", handle, &mig, &pending) == nvml_success && mig == 1;
  if (gpu.is_partitioned) gpu.slices = slices_of(nvml, handle, gpu);
  return gpu;
}

/// Returns NVML's status.
int list_gpus(const SharedLibrary& nvml, GpuFacts& facts) {
  if (const int status = nvml.call("nvmlInit_v2"); status != nvml_success) return status;
  unsigned count = 0;
  const int status = nvml.call("nvmlDeviceGetCount_v2", &count);
  for (unsigned index = 0; status == nvml_success && index < count; ++index) {
    NvmlHandle handle = nullptr;
    const bool opens = nvml.call("nvmlDeviceGetHandleByIndex_v2", index, &handle) == nvml_success;
    GpuDevice gpu = opens ? describe_gpu(nvml, handle) : GpuDevice{};
    if (gpu.uuid.empty()) {
      ++facts.blocked;
    } else {
      facts.devices.push_back(std::move(gpu));
    }
  }
  nvml.call("nvmlShutdown");
  return status;
}

}  // namespace

GpuFacts read_gpu_facts(const Environment& environment, bool ask_driver) {
  GpuFacts facts{.inherited = raw_variable(environment, visible_devices_variable),
                 .counts_in_pci_order = variable(environment, "CUDA_DEVICE_ORDER") == "PCI_BUS_ID"};
  if (!ask_driver) return facts;

  const SharedLibrary nvml = SharedLibrary::load("libnvidia-ml.so.1");
  const int status = list_gpus(nvml, facts);
  if (status == nvml_success || status == nvml_no_driver) return facts;

  if (auto* const explain = nvml.find<const char*(int)>("nvmlErrorString")) {
    facts.nvml_problem = fmt::format("{}, code {}", explain(status), status);
  } else if (has_cuda_driver()) {
    facts.nvml_problem = "libnvidia-ml.so.1 cannot be loaded";
  }
  if (!facts.nvml_problem.empty() && !facts.inherited) {
    facts.counted_by_cuda = static_cast<int>(start_cuda().size());
  }
  return facts;
}

}  // namespace distinit::detail
