// libcudart over the mock driver, with what the tests and PyTorch need to hold, copy and order
// tensors. It runs none of a program's own kernels.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>
#include <utility>

#include "gpu.hpp"
#include "machine.hpp"

namespace distinit::mock {
int gpu_of(int ordinal);
}

namespace {

using namespace distinit::mock;

thread_local cudaError_t last_error = cudaSuccess;

/// Runs a call that starts the driver. The runtime's codes are the driver's.
cudaError_t call(const auto& work) {
  const CUresult started = cuInit(0);
  const auto code = static_cast<cudaError_t>(started != CUDA_SUCCESS ? started : work());
  if (code != cudaSuccess) last_error = code;
  return code;
}

int current_device() {
  int device = 0;
  cuCtxGetDevice(&device);
  return device;
}

/// Runs a call that needs a context. A thread that has none makes one on device 0.
cudaError_t call_in_context(const auto& work) {
  const cudaError_t code = cudaSetDevice(current_device());
  return code != cudaSuccess ? code : call(work);
}

CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

CUdeviceptr* place_for(void** pointer) { return reinterpret_cast<CUdeviceptr*>(pointer); }

}  // namespace

extern "C" {

// ---- Devices and errors

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t code) {
  return code == cudaErrorMemoryAllocation ? "out of memory" : "unknown error";
}

cudaError_t cudaGetDeviceCount(int* count) {
  return call([&] { return cuDeviceGetCount(count); });
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device();
  return call([] { return CUDA_SUCCESS; });
}

cudaError_t cudaSetDevice(int device) {
  return call([&] {
    CUcontext context = nullptr;
    const CUresult code = cuDevicePrimaryCtxRetain(&context, device);
    return code != CUDA_SUCCESS ? code : cuCtxSetCurrent(context);
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return call([&] {
    *properties = {};
    const CUresult code = cuDeviceGetUuid(&properties->uuid, device);
    if (code != CUDA_SUCCESS) return code;
    properties->pciBusID = static_cast<int>(pci_bus(gpu_of(device)));
    properties->major = 8;
    properties->totalGlobalMem = memory_mib << 20U;
    return code;
  });
}

cudaError_t cudaDeviceSynchronize() {
  wait_for_all();
  return cudaSuccess;
}

// ---- Memory

cudaError_t cudaMalloc(void** pointer, std::size_t bytes) {
  return call_in_context([&] { return cuMemAlloc(place_for(pointer), bytes); });
}

cudaError_t cudaFree(void* pointer) {
  return call_in_context(
      [&] { return pointer != nullptr ? cuMemFree(address_of(pointer)) : CUDA_SUCCESS; });
}

cudaError_t cudaHostAlloc(void** pointer, std::size_t bytes, unsigned flags) {
  return call_in_context([&] { return cuMemHostAlloc(pointer, bytes, flags); });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  if (const std::optional<Allocation> memory = allocation_at(pointer)) {
    attributes->type = memory->device ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
    attributes->device = memory->device.value_or(0);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return call_in_context(
      [&] { return cuMemcpyAsync(address_of(to), address_of(from), bytes, stream); });
}

cudaError_t cudaMemsetAsync(void* memory, int value, std::size_t bytes, cudaStream_t stream) {
  return call_in_context([&] {
    return cuMemsetD8Async(address_of(memory), static_cast<unsigned char>(value), bytes, stream);
  });
}

cudaError_t cudaDeviceGetMemPool(cudaMemPool_t* pool, int device) {
  return call([&] { return cuDeviceGetMemPool(pool, device); });
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value) {
  return call([&] {
    return cuMemPoolGetAttribute(pool, static_cast<CUmemPool_attribute>(attribute), value);
  });
}

cudaError_t cudaMallocAsync(void** pointer, std::size_t bytes, cudaStream_t stream) {
  return call_in_context([&] {
    CUmemoryPool pool = nullptr;
    cuDeviceGetMemPool(&pool, current_device());
    return cuMemAllocFromPoolAsync(place_for(pointer), bytes, pool, stream);
  });
}

// ---- Streams and events

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return call_in_context([&] { return cuStreamCreateWithPriority(stream, flags, 0); });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  return call_in_context([&] { return cuCtxGetStreamPriorityRange(lowest, highest); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* /*id*/, cudaGraph_t* /*graph*/,
                                     const cudaGraphNode_t** /*nodes*/,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData** /*edges*/,
#endif
                                     std::size_t* /*count*/) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamDestroy(cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return call_in_context([&] { return cuStreamSynchronize(stream); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return call_in_context([&] { return cuStreamWaitEvent(stream, event, flags); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return call_in_context([&] { return cuEventCreate(event, flags); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call_in_context([&] { return cuEventRecord(event, stream); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return call_in_context([&] { return cuEventQuery(event); });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return call_in_context([&] { return cuEventDestroy(event); });
}

// ---- Kernels, and what nvcc's own code calls

cudaError_t cudaLaunchKernel(const void* /*kernel*/, dim3 /*grid*/, dim3 /*block*/,
                             void** /*arguments*/, std::size_t /*shared_bytes*/,
                             cudaStream_t /*stream*/) {
  return last_error = cudaErrorNoKernelImageForDevice;
}

void** __cudaRegisterFatBinary(void* /*binary*/) {
  static void* handle = nullptr;
  return &handle;
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
cudaError_t __cudaPushCallConfiguration() { misuse("a launch with <<<>>>"); }
cudaError_t __cudaPopCallConfiguration() { misuse("a launch with <<<>>>"); }
cudaError_t __cudaGetKernel() { misuse("a launch with <<<>>>"); }
cudaError_t __cudaLaunchKernel() { misuse("a launch with <<<>>>"); }

}  // extern "C"
