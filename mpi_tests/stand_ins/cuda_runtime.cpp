// libcudart for the stand-in driver. The only kernel that it can run is the library's that adds.

#include <cuda_runtime_api.h>

#include <cstring>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "cuda_driver.hpp"
#include "cuda_queue.hpp"
#include "machine.hpp"
#include "support/immortal.hpp"

struct CUstream_st {};

struct CUevent_st {
  /// Passes once the work before the last record is done.
  distinit::stand_in::Task reached = [] { return true; };
};

struct CUmemPoolHandle_st {
  std::size_t limit = 0;
  std::size_t used = 0;
  std::uint64_t release_threshold = 0;
};

namespace {

using namespace distinit::stand_in;
using distinit::detail::immortal;

using KernelNames = std::map<const void*, std::string>;
using Pools = std::map<int, cudaMemPool_t>;

thread_local cudaError_t last_error = cudaSuccess;

/// Runs a call that starts the driver. The runtime's codes are the driver's.
template <class Work>
cudaError_t call(const Work& work) {
  const auto lock = enter_runtime();
  const auto run = [&]() -> int {
    if constexpr (std::is_void_v<decltype(work())>) {
      work();
      return 0;
    } else {
      return work();
    }
  };
  const int started = cuInit(0);
  const int code = started != 0 ? started : run();
  if (code != 0) last_error = static_cast<cudaError_t>(code);
  return static_cast<cudaError_t>(code);
}

int current_device() {
  int device = 0;
  cuCtxGetDevice(&device);
  return device;
}

/// Runs a call that needs a context. A thread that has none makes one on device 0.
template <class Work>
cudaError_t call_in_context(const Work& work) {
  const cudaError_t code = cudaSetDevice(current_device());
  return code != cudaSuccess ? code : call(work);
}

cudaMemPool_t& pool_of(int device) {
  cudaMemPool_t& pool = immortal<Pools>()[device];
  if (pool == nullptr) pool = new CUmemPoolHandle_st();
  return pool;
}

}  // namespace

extern "C" {

// ---- Devices and errors

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t code) {
  if (code == cudaErrorMemoryAllocation) return "out of memory";
  return code == cudaErrorDevicesUnavailable ? "device busy or unavailable" : "unknown error";
}

cudaError_t cudaGetDeviceCount(int* count) {
  return call([&] { return cuDeviceGetCount(count); });
}

cudaError_t cudaGetDevice(int* device) {
  return call([&] { *device = current_device(); });
}

cudaError_t cudaSetDevice(int device) {
  return call([&] {
    DriverContext* context = nullptr;
    const int code = cuDevicePrimaryCtxRetain(&context, device);
    return code != 0 ? code : cuCtxSetCurrent(context);
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return call([&] {
    Uuid uuid{};
    if (const int code = cuDeviceGetUuid_v2(&uuid, device); code != 0) return code;
    *properties = {};
    std::memcpy(&properties->uuid, uuid.data(), uuid.size());
    properties->pciBusID = static_cast<int>(pci_bus(gpu_of(device)));
    return 0;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  if (attribute != cudaDevAttrMemoryPoolsSupported) misuse("an unknown device attribute");
  return call([&] { *value = 1; });
}

// ---- Memory

cudaError_t cudaMalloc(void** pointer, std::size_t bytes) {
  return call_in_context([&] {
    const std::size_t free_mib = number("STAND_IN_FREE_MIB", gpu_of(current_device()), memory_mib);
    if (bytes > free_mib << 20U) return cudaErrorMemoryAllocation;
    *pointer = bytes > 0 ? allocate(bytes, current_device()) : nullptr;
    if (bytes == 0) return cudaSuccess;
    const Window window(*pointer, bytes);
    std::memset(*pointer, 0x7B, bytes);  // Fresh memory holds anything.
    return cudaSuccess;
  });
}

cudaError_t cudaFree(void* pointer) {
  return call_in_context([&] {
    drain_all();
    if (pointer != nullptr) release(pointer);
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return call_in_context([&] {
    const std::optional<Allocation> allocation = allocation_at(pointer);
    *attributes = {};
    attributes->type = allocation ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
    attributes->device = allocation ? allocation->device : cudaInvalidDeviceId;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return call_in_context([&] {
    if (bytes == 0) return;
    // Pageable memory is read before the call returns, but may be written after.
    std::string staged;
    if (!allocation_at(from)) staged.assign(static_cast<const char*>(from), bytes);
    enqueue(stream, [=, to_device = allocation_at(to).has_value(), staged = std::move(staged)] {
      std::optional<Window> source;
      std::optional<Window> target;
      if (staged.empty()) source.emplace(from, bytes);
      if (to_device) target.emplace(to, bytes);
      std::memcpy(to, staged.empty() ? from : staged.data(), bytes);
      return true;
    });
  });
}

// ---- Pools

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  return call_in_context([&] {
    if (properties->allocType != cudaMemAllocationTypePinned ||
        properties->location.type != cudaMemLocationTypeDevice) {
      return cudaErrorInvalidValue;
    }
    *pool = new CUmemPoolHandle_st{.limit = properties->maxSize};
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetMemPool(cudaMemPool_t* pool, int device) {
  return call([&] { *pool = pool_of(device); });
}

cudaError_t cudaDeviceSetMemPool(int device, cudaMemPool_t pool) {
  return call([&] { immortal<Pools>()[device] = pool; });
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value) {
  if (attribute != cudaMemPoolAttrReleaseThreshold) misuse("an unknown pool attribute");
  return call([&] { pool->release_threshold = *static_cast<std::uint64_t*>(value); });
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value) {
  if (attribute != cudaMemPoolAttrReleaseThreshold) misuse("an unknown pool attribute");
  return call([&] { *static_cast<std::uint64_t*>(value) = pool->release_threshold; });
}

cudaError_t cudaMallocAsync(void** pointer, std::size_t bytes, cudaStream_t /*stream*/) {
  return call_in_context([&] {
    CUmemPoolHandle_st& pool = *pool_of(current_device());
    if (pool.limit > 0 && pool.used + bytes > pool.limit) return cudaErrorMemoryAllocation;
    pool.used += bytes;
    *pointer = allocate(bytes, current_device());
    return cudaSuccess;
  });
}

// ---- Streams and events

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return call_in_context([&] { *stream = new CUstream_st(); });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return call_in_context([&] {
    drain(stream);
    delete stream;
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return call_in_context([&] { return advance(stream) ? cudaSuccess : cudaErrorNotReady; });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return call_in_context([&] { drain(stream); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return call_in_context([&] { *event = new CUevent_st(); });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return call_in_context([&] { delete event; });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call_in_context([&] {
    const auto done = std::make_shared<bool>(false);
    enqueue(stream, [done] { return *done = true; });
    event->reached = [done, stream] {
      if (!*done) advance(stream);
      return *done;
    };
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return call_in_context([&] { enqueue(stream, event->reached); });
}

// ---- Kernels, and what nvcc's own code calls

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             std::size_t /*shared_bytes*/, cudaStream_t stream) {
  return call_in_context([&] {
    if (grid.x == 0 || block.x == 0 || block.x > 1024) return cudaErrorInvalidConfiguration;
    if (immortal<KernelNames>()[kernel].find("add_chain") == std::string::npos) {
      return cudaErrorNoKernelImageForDevice;
    }
    enqueue(stream, add_chain_task(arguments, std::size_t{grid.x} * block.x));
    return cudaSuccess;
  });
}

void** __cudaRegisterFatBinary(void* /*binary*/) { return &immortal<void*, KernelNames>(); }

void __cudaRegisterFatBinaryEnd(void** /*handle*/) {}

void __cudaUnregisterFatBinary(void** /*handle*/) {}

void __cudaRegisterFunction(void** /*handle*/, const char* kernel, char* name) {
  immortal<KernelNames>()[kernel] = name;
}

cudaError_t __cudaPopCallConfiguration() { misuse("a launch with <<<>>>"); }

cudaError_t __cudaGetKernel() { misuse("a launch with <<<>>>"); }

cudaError_t __cudaLaunchKernel() { misuse("a launch with <<<>>>"); }

}  // extern "C"
