#pragma once

#include <array>

// The driver's calls that the mock runtime builds on. Codes and types are those of cuda.h,
// which a machine without CUDA lacks.

namespace distinit::mock {

struct DriverContext {
  int ordinal = 0;
  bool active = false;
};

using Uuid = std::array<unsigned char, 16>;

/// The GPU of machine.hpp that CUDA knows as `ordinal`.
int gpu_of(int ordinal);

}  // namespace distinit::mock

extern "C" {
int cuInit(unsigned flags);
int cuDeviceGetCount(int* count);
int cuDeviceGetUuid_v2(distinit::mock::Uuid* uuid, int device);
int cuDevicePrimaryCtxRetain(distinit::mock::DriverContext** context, int device);
int cuCtxSetCurrent(distinit::mock::DriverContext* context);
int cuCtxGetDevice(int* device);
}
