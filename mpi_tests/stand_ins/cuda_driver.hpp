#pragma once

#include <array>

// The driver's calls that the stand-in runtime builds on. Codes and types are those of cuda.h,
// which a machine without CUDA lacks.

namespace distinit::stand_in {

struct DriverContext {
  int ordinal = 0;
  bool active = false;
};

using Uuid = std::array<unsigned char, 16>;

/// The GPU of machine.hpp that CUDA knows as `ordinal`.
int gpu_of(int ordinal);

}  // namespace distinit::stand_in

extern "C" {
int cuInit(unsigned flags);
int cuDeviceGetCount(int* count);
int cuDeviceGetUuid_v2(distinit::stand_in::Uuid* uuid, int device);
int cuDevicePrimaryCtxRetain(distinit::stand_in::DriverContext** context, int device);
int cuCtxSetCurrent(distinit::stand_in::DriverContext* context);
int cuCtxGetDevice(int* device);
}
