#pragma once

#include <cstring>

/// Marks arithmetic that the host and CUDA kernels share.
#ifdef __CUDACC__
#define DISTINIT_HOST_DEVICE __host__ __device__
#else
#define DISTINIT_HOST_DEVICE
#endif

namespace distinit::detail {

/// std::bit_cast, which kernels cannot call.
template <class To, class From>
DISTINIT_HOST_DEVICE inline To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace distinit::detail
