// Calls the CUDA driver through dlopen, so that libdistinit needs no CUDA to build or run.

#include "facts/cuda_driver.hpp"

#include <fmt/format.h>

#include <array>

#include "facts/shared_library.hpp"

namespace distinit::detail {
namespace {

constexpr const char* cuda_driver_name = "libcuda.so.1";
constexpr int cuda_success = 0;

/// In the usual spelling, with dashes between groups of 8, 4, 4, 4 and 12 digits.
std::string uuid_of(const SharedLibrary& driver, int ordinal) {
  int device = 0;
  std::array<unsigned char, 16> bytes{};
  driver.call("cuDeviceGet", &device, ordinal);
  // Only cuDeviceGetUuid_v2 distinguishes a MIG device from its GPU, but old drivers lack it.
  if (driver.call("cuDeviceGetUuid_v2", bytes.data(), device) != cuda_success) {
    driver.call("cuDeviceGetUuid", bytes.data(), device);
  }
  std::string text;
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    text += fmt::format("{}{:02x}", i >= 4 && i <= 10 && i % 2 == 0 ? "-" : "", bytes[i]);
  }
  return text;
}

std::optional<std::string> problem_of(const SharedLibrary& driver, int status) {
  if (status == cuda_success) return std::nullopt;
  const char* meaning = nullptr;
  driver.call("cuGetErrorString", status, &meaning);
  return fmt::format("{}, code {}", meaning != nullptr ? meaning : "CUDA failed", status);
}

}  // namespace

bool has_cuda_driver() {
  // The toolkit's link stub loads too, but has version 0.
  int version = 0;
  SharedLibrary::load(cuda_driver_name).call("cuDriverGetVersion", &version);
  return version > 0;
}

bool is_cuda_running() {
  int count = 0;
  return SharedLibrary::if_loaded(cuda_driver_name).call("cuDeviceGetCount", &count) ==
         cuda_success;
}

std::vector<std::string> start_cuda() {
  const SharedLibrary driver = SharedLibrary::load(cuda_driver_name);
  int count = 0;
  if (driver.call("cuInit", 0U) == cuda_success) driver.call("cuDeviceGetCount", &count);
  std::vector<std::string> uuids(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) uuids[ordinal] = uuid_of(driver, ordinal);
  return uuids;
}

std::optional<std::string> cuda_start_problem() {
  if (!has_cuda_driver()) return fmt::format("{} cannot be loaded", cuda_driver_name);
  const SharedLibrary driver = SharedLibrary::load(cuda_driver_name);
  return problem_of(driver, driver.call("cuInit", 0U));
}

std::optional<int> cuda_multiprocessor_count(int ordinal) {
  constexpr int multiprocessor_count_attribute = 16;
  const SharedLibrary driver = SharedLibrary::if_loaded(cuda_driver_name);
  int device = 0;
  int count = 0;
  int status = driver.call("cuDeviceGet", &device, ordinal);
  if (status == cuda_success)
    status = driver.call("cuDeviceGetAttribute", &count, multiprocessor_count_attribute, device);
  return status == cuda_success ? std::optional(count) : std::nullopt;
}

std::optional<std::string> make_cuda_device_current(int ordinal) {
  const SharedLibrary driver = SharedLibrary::load(cuda_driver_name);
  int device = 0;
  void* context = nullptr;
  int status = driver.call("cuDeviceGet", &device, ordinal);
  if (status == cuda_success) status = driver.call("cuDevicePrimaryCtxRetain", &context, device);
  if (status == cuda_success) status = driver.call("cuCtxSetCurrent", context);
  return problem_of(driver, status);
}

}  // namespace distinit::detail
