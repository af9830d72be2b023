// libnvidia-ml.so.1 for the GPUs of machine.hpp. MOCK_NVML_ERROR makes it fail to start,
// MOCK_NVML_HANGS makes it hang, and MOCK_DRIVER is the driver's version. Lists of NVML's
// codes in MOCK_OPEN_ERRORS, MOCK_MEMORY_ERRORS and MOCK_MODE_ERRORS fail single calls.

#include <unistd.h>

#include <cstring>

#include "machine.hpp"

namespace {

using namespace distinit::mock;

enum NvmlCode {
  nvml_success = 0,
  bad_argument = 2,
  unsupported = 3,
  no_permission = 4,
  not_found = 6
};
constexpr int buffer_too_small = 7;
constexpr int max_slices = 7;

struct NvmlDevice {
  int gpu;
  int slice;  ///< -1 for a whole GPU.
};

struct PciInfo {
  std::array<char, 16> old_bus_id;
  unsigned domain, bus, device, device_id, subsystem_id;
  std::array<char, 32> bus_id;
};

struct Memory {
  unsigned long long total, free, used;
};

NvmlDevice* handle_of(int gpu, int slice) {
  static std::array<std::array<NvmlDevice, max_slices + 1>, 64> devices;
  return &(devices.at(gpu).at(slice + 1) = {gpu, slice});
}

int slices_of(const NvmlDevice* device) { return number("MOCK_MIG_SLICES", device->gpu, 0); }

int copy_text(const std::string& text, char* buffer, std::size_t length) {
  if (text.size() >= length) return buffer_too_small;
  std::memcpy(buffer, text.c_str(), text.size() + 1);
  return nvml_success;
}

}  // namespace

extern "C" {

int nvmlInit_v2() {
  while (number("MOCK_NVML_HANGS", 0, 0) != 0) pause();
  return number("MOCK_NVML_ERROR", 0, nvml_success);
}

int nvmlShutdown() { return nvml_success; }

const char* nvmlErrorString(int code) {
  if (code == unsupported) return "Not Supported";
  if (code == 15) return "GPU is lost";
  return code == 18 ? "Driver/library version mismatch" : "Unknown Error";
}

int nvmlSystemGetDriverVersion(char* buffer, unsigned length) {
  return copy_text(setting("MOCK_DRIVER", 0, "580.0"), buffer, length);
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = gpu_count();
  return nvml_success;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, NvmlDevice** device) {
  const int gpu = static_cast<int>(index);
  if (gpu >= gpu_count()) return bad_argument;
  if (number("MOCK_BLOCKED", gpu, 0) != 0) return no_permission;
  *device = handle_of(gpu, -1);
  return number("MOCK_OPEN_ERRORS", gpu, nvml_success);
}

int nvmlDeviceGetUUID(const NvmlDevice* device, char* buffer, unsigned length) {
  const auto [gpu, slice] = *device;
  return copy_text(slice < 0 ? gpu_uuid(gpu) : mig_uuid(gpu, slice), buffer, length);
}

int nvmlDeviceGetName(const NvmlDevice* device, char* buffer, unsigned length) {
  return copy_text(setting("MOCK_NAMES", device->gpu, "Mock GPU"), buffer, length);
}

int nvmlDeviceGetPciInfo_v3(const NvmlDevice* device, PciInfo* info) {
  *info = {};
  info->bus = pci_bus(device->gpu);
  return copy_text(fmt::format("00000000:{:02X}:00.0", info->bus), info->bus_id.data(), 32);
}

int nvmlDeviceGetMemoryInfo(const NvmlDevice* device, Memory* memory) {
  if (const int error = number("MOCK_MEMORY_ERRORS", device->gpu, nvml_success)) return error;
  const int total_mib = number("MOCK_TOTAL_MIB", device->gpu, memory_mib);
  const unsigned long long free_mib = number("MOCK_FREE_MIB", device->gpu, total_mib);
  const int shares = device->slice < 0 ? 1 : slices_of(device);
  memory->total = (static_cast<unsigned long long>(total_mib) << 20U) / shares;
  memory->free = (free_mib << 20U) / shares;
  memory->used = memory->total - memory->free;
  return nvml_success;
}

int nvmlDeviceGetComputeMode(const NvmlDevice* device, int* mode) {
  *mode = number("MOCK_COMPUTE_MODES", device->gpu, 0);
  return number("MOCK_MODE_ERRORS", device->gpu, nvml_success);
}

int nvmlDeviceGetMigMode(const NvmlDevice* device, unsigned* current, unsigned* pending) {
  if (slices_of(device) == 0) return unsupported;
  *current = *pending = 1;
  return nvml_success;
}

int nvmlDeviceGetMaxMigDeviceCount(const NvmlDevice* /*device*/, unsigned* count) {
  *count = max_slices;
  return nvml_success;
}

int nvmlDeviceGetMigDeviceHandleByIndex(const NvmlDevice* device, unsigned index,
                                        NvmlDevice** slice) {
  if (static_cast<int>(index) >= slices_of(device)) return not_found;
  *slice = handle_of(device->gpu, static_cast<int>(index));
  return nvml_success;
}

}  // extern "C"
