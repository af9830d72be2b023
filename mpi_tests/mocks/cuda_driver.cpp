// libcuda.so.1 for the GPUs of machine.hpp. It reads CUDA_VISIBLE_DEVICES once, in cuInit.
//   MOCK_CUDA_ERROR  the code with which cuInit fails
//   MOCK_CUDA_VERSION  the newest CUDA that it serves: 13000
//   MOCK_CUDA_ORDER  list of the GPUs, fastest first: PCI order
//   MOCK_FOLDER      where processes lock the GPUs that are in exclusive mode

#include "cuda_driver.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <cstdio>
#include <mutex>
#include <optional>
#include <vector>

#include "machine.hpp"

namespace {

using namespace distinit::mock;

enum Code {
  success = 0,
  not_initialized = 3,
  device_unavailable = 46,
  no_device = 100,
  invalid_device = 101,
  invalid_context = 201,
};
enum ComputeMode { prohibited = 2, exclusive_process = 3 };

struct Device {
  int gpu;
  std::string uuid;
  DriverContext context{};
};

struct Driver {
  std::mutex mutex;
  std::optional<int> start;
  std::vector<Device> devices;
};

Driver& driver() {
  static auto* const instance = new Driver();
  return *instance;
}

thread_local DriverContext* current_context = nullptr;

/// In CUDA's order. A GPU in MIG mode is its first slice, unless `every_slice`.
std::vector<Device> installed_devices(bool every_slice) {
  const bool by_bus = setting("CUDA_DEVICE_ORDER", 0, "") == "PCI_BUS_ID";
  std::vector<Device> devices;
  for (int place = 0; place < gpu_count(); ++place) {
    const int gpu = by_bus ? place : number("MOCK_CUDA_ORDER", place, place);
    if (number("MOCK_BLOCKED", gpu, 0) != 0) continue;
    const int slices = number("MOCK_MIG_SLICES", gpu, 0);
    if (slices == 0) devices.push_back({gpu, gpu_uuid(gpu)});
    for (int slice = 0; slice < std::min(slices, every_slice ? slices : 1); ++slice) {
      devices.push_back({gpu, mig_uuid(gpu, slice)});
    }
  }
  return devices;
}

std::optional<Device> device_named(const std::string& entry, bool by_uuid) {
  std::vector<Device> devices = installed_devices(by_uuid);
  if (by_uuid) {
    std::erase_if(devices, [&](const Device& device) { return !device.uuid.starts_with(entry); });
    return devices.size() == 1 ? std::optional(devices.front()) : std::nullopt;
  }
  char* end = nullptr;
  const long index = std::strtol(entry.c_str(), &end, 10);
  if (end == entry.c_str() || index < 0 || index >= std::ssize(devices)) return std::nullopt;
  return devices[index];
}

std::vector<Device> visible_devices() {
  const char* const variable = std::getenv("CUDA_VISIBLE_DEVICES");
  if (variable == nullptr) return installed_devices(false);
  std::istringstream list(variable);
  const bool by_uuid = list.view().starts_with("GPU-") || list.view().starts_with("MIG-");
  std::vector<Device> visible;
  for (std::string entry; std::getline(list, entry, ',') && !entry.empty();) {
    const std::optional<Device> device = device_named(entry, by_uuid);
    if (!device) break;
    if (std::ranges::count(visible, device->uuid, &Device::uuid) > 0) return {};
    visible.push_back(*device);
  }
  return visible;
}

/// The lock lasts as long as the process.
bool take_exclusively(const Device& device) {
  const std::string path = setting("MOCK_FOLDER", 0, "/nowhere") + "/" + device.uuid;
  const int file = open(path.c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0600);
  return file < 0 || flock(file, LOCK_EX | LOCK_NB) == 0;
}

template <class Work>
int with_device(int ordinal, const Work& work) {
  const std::scoped_lock lock(driver().mutex);
  if (driver().start != success) return not_initialized;
  if (ordinal < 0 || ordinal >= std::ssize(driver().devices)) return invalid_device;
  return work(driver().devices[ordinal]);
}

}  // namespace

int distinit::mock::gpu_of(int ordinal) { return driver().devices.at(ordinal).gpu; }

extern "C" {

int cuInit(unsigned /*flags*/) {
  const std::scoped_lock lock(driver().mutex);
  if (!driver().start) {
    driver().devices = visible_devices();
    driver().start = number("MOCK_CUDA_ERROR", 0, driver().devices.empty() ? no_device : 0);
  }
  return *driver().start;
}

int cuDriverGetVersion(int* version) {
  *version = number("MOCK_CUDA_VERSION", 0, 13000);
  return success;
}

int cuDeviceGetCount(int* count) {
  return with_device(0, [&](const Device& /*first*/) {
    *count = static_cast<int>(driver().devices.size());
    return success;
  });
}

int cuDeviceGet(int* device, int ordinal) {
  return with_device(ordinal, [&](const Device& /*found*/) {
    *device = ordinal;
    return success;
  });
}

int cuDeviceGetUuid_v2(Uuid* uuid, int device) {
  return with_device(device, [&](const Device& found) {
    std::string digits = found.uuid.substr(4);
    std::erase(digits, '-');
    for (std::size_t i = 0; i < uuid->size(); ++i) {
      (*uuid)[i] = static_cast<unsigned char>(std::stoi(digits.substr(2 * i, 2), nullptr, 16));
    }
    return success;
  });
}

int cuDevicePrimaryCtxRetain(DriverContext** context, int device) {
  return with_device(device, [&](Device& found) {
    const int mode = number("MOCK_COMPUTE_MODES", found.gpu, 0);
    if (mode == prohibited) return device_unavailable;
    if (mode == exclusive_process && !found.context.active && !take_exclusively(found)) {
      return device_unavailable;
    }
    found.context = {.ordinal = device, .active = true};
    *context = &found.context;
    return success;
  });
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  return with_device(device, [&](const Device& found) {
    *flags = 0;
    *active = found.context.active ? 1 : 0;
    return success;
  });
}

int cuCtxSetCurrent(DriverContext* context) {
  current_context = context;
  return success;
}

int cuCtxGetDevice(int* device) {
  if (current_context == nullptr) return invalid_context;
  *device = current_context->ordinal;
  return success;
}

}  // extern "C"
