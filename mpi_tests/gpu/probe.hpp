#pragma once

#include <dlfcn.h>
#include <fmt/format.h>

#include <array>
#include <cstdio>
#include <distinit/context.hpp>
#include <stdexcept>
#include <string>
#include <string_view>

// What the probes share. They ask the driver themselves, so as not to believe distinit.

namespace distinit::test {

inline void expect(bool holds, const std::string& otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

inline void say(const Context& dist, std::string_view text) {
  fmt::print("rank {}: {}\n", dist.rank(), text);
  std::fflush(stdout);
}

/// Returns the driver's code; -1 without a driver.
template <class... Arguments>
int call_driver(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* const function = library != nullptr ? dlsym(library, name) : nullptr;
  return function != nullptr ? reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) : -1;
}

/// Starts CUDA.
inline int visible_count() {
  int count = 0;
  return call_driver("cuInit", 0U) == 0 && call_driver("cuDeviceGetCount", &count) == 0 ? count : 0;
}

/// The first eight digits of a UUID, and a blank before them.
inline std::string short_name(int ordinal) {
  int device = 0;
  std::array<unsigned char, 16> uuid{};
  call_driver("cuDeviceGet", &device, ordinal);
  call_driver("cuDeviceGetUuid_v2", uuid.data(), device);
  return fmt::format(" {:02x}{:02x}{:02x}{:02x}", uuid[0], uuid[1], uuid[2], uuid[3]);
}

inline std::string own_gpus(const Context& dist) {
  std::string names;
  for (const Gpu& gpu : dist.gpus()) {
    names += gpu.uuid.size() < 12 ? " " + gpu.uuid : " " + gpu.uuid.substr(4, 8);
  }
  return names;
}

inline std::string visible_gpus() {
  std::string names;
  for (int ordinal = 0; ordinal < visible_count(); ++ordinal) names += short_name(ordinal);
  return names;
}

inline std::string gpus_with_context() {
  std::string names;
  for (int ordinal = 0; ordinal < visible_count(); ++ordinal) {
    unsigned flags = 0;
    int active = 0;
    call_driver("cuDevicePrimaryCtxGetState", ordinal, &flags, &active);
    if (active != 0) names += short_name(ordinal);
  }
  return names;
}

inline std::string current_gpu() {
  int device = 0;
  return call_driver("cuCtxGetDevice", &device) == 0 ? short_name(device) : "";
}

}  // namespace distinit::test
