#pragma once

/// Marks arithmetic that the host and CUDA kernels share.
#ifdef __CUDACC__
#define DISTINIT_HOST_DEVICE __host__ __device__
#else
#define DISTINIT_HOST_DEVICE
#endif
