// Lists this host's GPUs through NVML, NVIDIA's management library, which is loaded with dlopen.
// Unlike CUDA, NVML can be used before the rank's CUDA_VISIBLE_DEVICES is final.

#include "facts/gpus.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "facts/cuda_driver.hpp"
#include "facts/shared_library.hpp"

namespace distinit::detail {
namespace {

// The few parts of nvml.h that we need, so that the build does not need that header.
using NvmlHandle = void*;
constexpr int nvml_success = 0;
constexpr int nvml_unsupported = 3;
constexpr int nvml_no_permission = 4;
constexpr int nvml_not_found = 6;
constexpr int nvml_no_driver = 9;
constexpr int nvml_no_function = 13;
constexpr int nvml_blocked_by_os = 17;
constexpr int nvml_mode_exclusive_thread = 1;
constexpr int nvml_mode_prohibited = 2;
constexpr int nvml_mode_exclusive_process = 3;
constexpr unsigned nvml_mig_enabled = 1;

struct NvmlPciInfo {
  std::array<char, 16> old_bus_id;
  unsigned domain, bus, device, device_id, subsystem_id;
  std::array<char, 32> bus_id;
};

struct NvmlMemory {
  unsigned long long total, free, used;
};

std::string nvml_error_text(const SharedLibrary& nvml, int status) {
  auto* const explain = nvml.find<const char*(int)>("nvmlErrorString");
  if (status == SharedLibrary::missing || explain == nullptr) return "NVML lacks a function";
  return fmt::format("{}, code {}", explain(status), status);
}

bool is_denied(int status) { return status == nvml_no_permission || status == nvml_blocked_by_os; }

/// Makes NVML calls about one device, and records their errors. `faults` gets only the errors that
/// a healthy GPU never gives.
struct DeviceQuery {
  const SharedLibrary& nvml;
  NvmlHandle handle = nullptr;
  int last_status = nvml_success;
  std::string last_failure{};
  std::vector<std::string> faults{};

  template <class... Args>
  bool call(const char* function, Args... args) {
    last_status = nvml.call(function, args...);
    if (last_status == nvml_success) return true;
    last_failure = fmt::format("{}: {}", function, nvml_error_text(nvml, last_status));
    // Healthy cards lack features, old drivers lack functions, and MIG slots may be empty.
    const bool is_ordinary = last_status == nvml_unsupported || last_status == nvml_not_found ||
                             last_status == nvml_no_function ||
                             last_status == SharedLibrary::missing || is_denied(last_status);
    if (!is_ordinary) faults.push_back(last_failure);
    return false;
  }

  template <class... Args>
  bool ask(const char* function, Args... args) {
    return call(function, handle, args...);
  }

  std::string text(const char* function) {
    std::array<char, 128> buffer{};
    return ask(function, buffer.data(), unsigned{buffer.size() - 1}) ? buffer.data() : "";
  }
};

/// Returns nothing if the device does not even report its UUID.
std::optional<GpuDevice> describe_device(DeviceQuery& query) {
  GpuDevice device{.uuid = query.text("nvmlDeviceGetUUID")};
  if (device.uuid.empty()) return std::nullopt;
  device.name = query.text("nvmlDeviceGetName");
  if (NvmlMemory memory{}; query.ask("nvmlDeviceGetMemoryInfo", &memory)) {
    device.total_bytes = memory.total;
    device.free_bytes = memory.free;
  } else {
    device.memory_problem = query.last_failure;
  }
  device.faults = query.faults;
  return device;
}

/// Returns the MIG devices of a partitioned GPU.
std::vector<GpuDevice> slices_of(DeviceQuery& query, const GpuDevice& gpu) {
  std::vector<GpuDevice> slices;
  unsigned slots = 0;
  query.ask("nvmlDeviceGetMaxMigDeviceCount", &slots);
  for (unsigned slot = 0; slot < slots; ++slot) {
    DeviceQuery part{query.nvml};
    if (!query.ask("nvmlDeviceGetMigDeviceHandleByIndex", slot, &part.handle)) continue;
    if (auto slice = describe_device(part)) {
      slice->pci_bus_id = gpu.pci_bus_id;
      slices.push_back(*std::move(slice));
    } else {
      query.faults.push_back(part.last_failure);
    }
  }
  return slices;
}

std::optional<GpuDevice> describe_gpu(DeviceQuery& query, unsigned index) {
  if (!query.call("nvmlDeviceGetHandleByIndex_v2", index, &query.handle)) return std::nullopt;
  std::optional<GpuDevice> gpu = describe_device(query);
  if (!gpu) return std::nullopt;
  if (NvmlPciInfo pci{}; query.ask("nvmlDeviceGetPciInfo_v3", &pci)) {
    gpu->pci_bus_id = fmt::format("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device);
  }
  int mode = 0;
  query.ask("nvmlDeviceGetComputeMode", &mode);
  if (mode == nvml_mode_prohibited) gpu->compute_mode = ComputeMode::prohibited;
  if (mode == nvml_mode_exclusive_thread || mode == nvml_mode_exclusive_process)
    gpu->compute_mode = ComputeMode::exclusive;

  unsigned mig = 0;
  unsigned pending = 0;
  gpu->is_partitioned =
      query.ask("nvmlDeviceGetMigMode", &mig, &pending) && mig == nvml_mig_enabled;
  if (gpu->is_partitioned) gpu->slices = slices_of(query, *gpu);
  gpu->faults = query.faults;
  return gpu;
}

/// Returns NVML's status.
int list_gpus(const SharedLibrary& nvml, GpuFacts& facts) {
  if (const int status = nvml.call("nvmlInit_v2"); status != nvml_success) return status;
  unsigned count = 0;
  const int status = nvml.call("nvmlDeviceGetCount_v2", &count);
  for (unsigned index = 0; status == nvml_success && index < count; ++index) {
    DeviceQuery query{nvml};
    if (auto gpu = describe_gpu(query, index)) {
      facts.devices.push_back(*std::move(gpu));
    } else if (is_denied(query.last_status)) {
      ++facts.blocked;
    } else {
      facts.unreadable.push_back(
          fmt::format("GPU {} ({})", index,
                      query.last_failure.empty() ? "its UUID is empty" : query.last_failure));
    }
  }
  nvml.call("nvmlShutdown");
  return status;
}

bool has_mps_pipe(const Environment& environment) {
  const std::filesystem::path folder =
      variable(environment, "CUDA_MPS_PIPE_DIRECTORY").value_or("/tmp/nvidia-mps");
  std::error_code ignored;
  return std::filesystem::exists(folder / "control", ignored);
}

}  // namespace

GpuFacts read_gpu_facts(const Environment& environment, bool ask_driver) {
  GpuFacts facts{.inherited = raw_variable(environment, visible_devices_variable),
                 .counts_in_pci_order = variable(environment, "CUDA_DEVICE_ORDER") == "PCI_BUS_ID"};
  if (!ask_driver) return facts;

  const SharedLibrary nvml = SharedLibrary::load("libnvidia-ml.so.1");
  const int status = list_gpus(nvml, facts);
  facts.has_mps =
      std::ranges::count(facts.devices, ComputeMode::exclusive, &GpuDevice::compute_mode) > 0 &&
      has_mps_pipe(environment);
  if (status == nvml_success || status == nvml_no_driver) return facts;

  if (nvml) {
    facts.nvml_problem = nvml_error_text(nvml, status);
  } else if (has_cuda_driver()) {
    facts.nvml_problem = "libnvidia-ml.so.1 cannot be loaded";
  }
  if (!facts.nvml_problem.empty() && !facts.inherited) {
    facts.counted_by_cuda = static_cast<int>(start_cuda().size());
  }
  return facts;
}

}  // namespace distinit::detail
