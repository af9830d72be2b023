// Implements the `Driver` interface with CUDA's driver API. The plug-in does not use the CUDA
// runtime, so it can share a process with whichever runtime a framework brings.

#include <cuda.h>

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <mutex>

#include "cuda/bindings.hpp"

// Embeds the fatbinary that nvcc has compiled from kernels.cu.
asm(".section .rodata\n.balign 16\ndistinit_kernels:\n.incbin \"" DISTINIT_KERNELS "\"\n.previous");
extern "C" DISTINIT_HIDDEN const unsigned char distinit_kernels[];

namespace distinit::detail::device {
namespace {

/// The kernels need a driver of at least their toolkit's major version. A limit on the size of a
/// memory pool needs CUDA 12.2.
constexpr int oldest_driver = std::max(12020, CUDA_VERSION / 1000 * 1000);

/// The driver's functions, which are looked up in `library` when the struct is initialised.
struct DriverCalls {
  SharedLibrary library;
  DISTINIT_BOUND(cuCtxGetDevice);
  DISTINIT_BOUND(cuCtxGetStreamPriorityRange);
  DISTINIT_BOUND(cuCtxSetCurrent);
  DISTINIT_BOUND(cuDeviceGetAttribute);
  DISTINIT_BOUND(cuDeviceGetMemPool);
  DISTINIT_BOUND(cuDevicePrimaryCtxRetain);
  DISTINIT_BOUND(cuDeviceSetMemPool);
  DISTINIT_BOUND(cuEventCreate);
  DISTINIT_BOUND(cuEventDestroy);
  DISTINIT_BOUND(cuEventQuery);
  DISTINIT_BOUND(cuEventRecord);
  DISTINIT_BOUND(cuEventSynchronize);
  DISTINIT_BOUND(cuGetErrorString);
  DISTINIT_BOUND(cuInit);
  DISTINIT_BOUND(cuLaunchKernel);
  DISTINIT_BOUND(cuMemAllocFromPoolAsync);
  DISTINIT_BOUND(cuMemFreeAsync);
  DISTINIT_BOUND(cuMemFreeHost);
  DISTINIT_BOUND(cuMemGetInfo);
  DISTINIT_BOUND(cuMemHostAlloc);
  DISTINIT_BOUND(cuMemPoolCreate);
  DISTINIT_BOUND(cuMemPoolSetAttribute);
  DISTINIT_BOUND(cuMemcpyAsync);
  DISTINIT_BOUND(cuMemsetD8Async);
  DISTINIT_BOUND(cuModuleGetFunction);
  DISTINIT_BOUND(cuModuleLoadData);
  DISTINIT_BOUND(cuPointerGetAttributes);
  DISTINIT_BOUND(cuStreamCreateWithPriority);
  DISTINIT_BOUND(cuStreamSynchronize);
  DISTINIT_BOUND(cuStreamWaitEvent);
};

std::string_view remedy_for(CUresult code) {
  switch (code) {
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
      return " The driver's library and its kernel module differ: restart the host.";
    case CUDA_ERROR_NO_DEVICE:
      return " CUDA_VISIBLE_DEVICES must not change after dist_init().";
    case CUDA_ERROR_DEVICE_UNAVAILABLE:
      return " The GPU's compute mode excludes this process: see `nvidia-smi -q -d COMPUTE`.";
    case CUDA_ERROR_OUT_OF_MEMORY:
      return " Free some of the GPU's memory, or put fewer ranks on it.";
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
    case CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
      return " Build distinit with this GPU in DISTINIT_CUDA_ARCHITECTURES.";
    default:
      return "";
  }
}

SharedLibrary load_supported_driver() {
  const SharedLibrary library = SharedLibrary::load("libcuda.so.1");
  // The toolkit's link stub loads too, but has version 0.
  int version = 0;
  library.call("cuDriverGetVersion", &version);
  if (version == 0) {
    throw GpuError(
        "there is no CUDA driver: libcuda.so.1 is missing, or is the toolkit's stub. Install the "
        "driver, take any stubs folder off LD_LIBRARY_PATH, or set gpus=none.");
  }
  if (version < oldest_driver) {
    throw GpuError(fmt::format(
        "the driver is for CUDA {}, and this distinit needs {}. Install a driver that is as new, "
        "build distinit with the driver's toolkit, or set gpus=none.",
        cuda_version_text(version), cuda_version_text(oldest_driver)));
  }
  return library;
}

/// Translates each call of `Driver` into calls of CUDA's driver, and their errors into `GpuError`.
/// A process has one instance, which is never destroyed, because CUDA may already have shut down
/// when static destructors run. A `CUdevice` equals the device's ordinal.
class CudaDriver final : public Driver, private DriverCalls {
 public:
  CudaDriver() : DriverCalls{load_supported_driver()} { check(cuInit(0), "starting CUDA"); }

  std::optional<int> current_device() override {
    CUdevice device = 0;
    return cuCtxGetDevice(&device) == CUDA_SUCCESS ? std::optional(device) : std::nullopt;
  }

  /// Selects the device's primary context, which the CUDA runtime and the frameworks also use.
  void select_device(int ordinal) override {
    const std::scoped_lock lock(mutex_);
    CUcontext& context = contexts_[ordinal];
    if (context == nullptr) check(cuDevicePrimaryCtxRetain(&context, ordinal), "selecting the GPU");
    check(cuCtxSetCurrent(context), "cuCtxSetCurrent");
  }

  void configure_pool(int ordinal, std::uint64_t limit, bool growth) override {
    if (limit == 0 && growth) return;
    int has_pools = 0;
    check(cuDeviceGetAttribute(&has_pools, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, ordinal),
          "cuDeviceGetAttribute");
    if (has_pools == 0) return;

    // A pool's limit can only be set at its creation, so a limit needs a new pool.
    CUmemoryPool pool = limit > 0 ? make_pool(ordinal, limit) : nullptr;
    check(limit > 0 ? cuDeviceSetMemPool(ordinal, pool) : cuDeviceGetMemPool(&pool, ordinal),
          "choosing the memory pool");
    if (growth) return;
    cuuint64_t keep_all = std::numeric_limits<cuuint64_t>::max();
    check(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep_all),
          "cuMemPoolSetAttribute");
  }

  void load_kernels() override {
    CUmodule module = nullptr;
    check(cuModuleLoadData(&module, distinit_kernels), "loading distinit's kernels");
    const auto load = [&](CUfunction& kernel, const std::string& name) {
      check(cuModuleGetFunction(&kernel, module, name.c_str()), "loading the kernel " + name);
    };
    for (std::size_t type = static_cast<std::size_t>(DType::int8); type < reduce_kernels_.size();
         ++type) {
      const std::string_view name = name_of(static_cast<DType>(type));
      load(reduce_kernels_.at(type), fmt::format("reduce_{}", name));
      load(update_kernels_.at(type), fmt::format("update_{}", name));
    }
    load(hash_kernel_, "hash");
    load(copy_kernel_, "copy");
  }

  Place place_of(Address address) override {
    // For ordinary host memory, the query succeeds and the memory type stays zero.
    unsigned type = 0;
    int ordinal = 0;
    unsigned is_managed = 0;
    std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                          CU_POINTER_ATTRIBUTE_IS_MANAGED};
    std::array<void*, 3> values{&type, &ordinal, &is_managed};
    check(cuPointerGetAttributes(attributes.size(), attributes.data(), values.data(), address),
          "cuPointerGetAttributes");
    if (type == CU_MEMORYTYPE_DEVICE && is_managed == 0) return {.device = ordinal};
    return {.is_pageable = type == 0};
  }

  std::size_t free_bytes() override {
    std::size_t unused = 0;
    std::size_t total = 0;
    check(cuMemGetInfo(&unused, &total), "cuMemGetInfo");
    return unused;
  }

  Address allocate(std::size_t bytes, Stream stream) override {
    {
      const std::scoped_lock lock(mutex_);
      if (own_pool_ == nullptr) {
        own_pool_ = make_pool(current_device().value(), /*limit=*/0);
        // Otherwise an allocation might wait for a transfer that still uses a released block.
        int allows = 0;
        check(cuMemPoolSetAttribute(own_pool_, CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES,
                                    &allows),
              "cuMemPoolSetAttribute");
      }
    }
    CUdeviceptr memory = 0;
    check(cuMemAllocFromPoolAsync(&memory, bytes, own_pool_, typed(stream)),
          fmt::format("allocating {} bytes on the GPU", bytes));
    return memory;
  }

  void release(Address memory, Stream stream) override {
    check(cuMemFreeAsync(memory, typed(stream)), "cuMemFreeAsync");
  }

  std::byte* allocate_pinned(std::size_t bytes) override {
    void* memory = nullptr;
    if (cuMemHostAlloc(&memory, bytes, 0) == CUDA_SUCCESS) return static_cast<std::byte*>(memory);
    throw GpuError(fmt::format("cannot pin {} bytes of host memory. Copy less at a time.", bytes));
  }

  void release_pinned(std::byte* memory) override { check(cuMemFreeHost(memory), "cuMemFreeHost"); }

  void copy(Address to, Address from, std::size_t bytes, Stream stream) override {
    check(cuMemcpyAsync(to, from, bytes, typed(stream)), "cuMemcpyAsync");
  }

  void zero(Address memory, std::size_t bytes, Stream stream) override {
    check(cuMemsetD8Async(memory, 0, bytes, typed(stream)), "cuMemsetD8Async");
  }

  Stream make_stream() override {
    int lowest = 0;
    int highest = 0;
    check(cuCtxGetStreamPriorityRange(&lowest, &highest), "cuCtxGetStreamPriorityRange");
    CUstream stream = nullptr;
    check(cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, highest), "making a stream");
    return stream;
  }

  void synchronize(Stream stream) override {
    check(cuStreamSynchronize(typed(stream)), "work on a CUDA stream");
  }

  EventHandle make_event() override {
    CUevent event = nullptr;
    check(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "cuEventCreate");
    return event;
  }

  void destroy_event(EventHandle event) override {
    check(cuEventDestroy(static_cast<CUevent>(event)), "cuEventDestroy");
  }

  void record(EventHandle event, Stream stream) override {
    check(cuEventRecord(static_cast<CUevent>(event), typed(stream)), "cuEventRecord");
  }

  void make_wait(Stream stream, EventHandle event) override {
    check(cuStreamWaitEvent(typed(stream), static_cast<CUevent>(event), 0), "cuStreamWaitEvent");
  }

  bool is_done(EventHandle event) override {
    const CUresult state = cuEventQuery(static_cast<CUevent>(event));
    if (state != CUDA_ERROR_NOT_READY) check(state, "work on a CUDA stream");
    return state == CUDA_SUCCESS;
  }

  void wait(EventHandle event) override {
    check(cuEventSynchronize(static_cast<CUevent>(event)), "work on a CUDA stream");
  }

  void launch(const ReduceTable& table, unsigned blocks, Stream stream) override {
    launch(reduce_kernels_.at(static_cast<std::size_t>(table.dtype)), &table, blocks, stream);
  }

  void launch(const HashTable& table, unsigned blocks, Stream stream) override {
    launch(hash_kernel_, &table, blocks, stream);
  }

  void launch(const CopyTable& table, unsigned blocks, Stream stream) override {
    launch(copy_kernel_, &table, blocks, stream);
  }

  void launch(const UpdateTable& table, unsigned blocks, Stream stream) override {
    launch(update_kernels_.at(static_cast<std::size_t>(table.dtype)), &table, blocks, stream);
  }

 private:
  /// A kernel for each `DType`, indexed by its value. Booleans have none, and use that of uint8.
  using KernelsByType = std::array<CUfunction, static_cast<std::size_t>(DType::float64) + 1>;

  static CUstream typed(Stream stream) { return static_cast<CUstream>(stream); }

  void check(CUresult code, std::string_view action) const {
    if (code == CUDA_SUCCESS) return;
    const char* meaning = nullptr;
    cuGetErrorString(code, &meaning);
    throw GpuError(fmt::format("{} failed: {} (CUDA error {}).{}", action,
                               meaning != nullptr ? meaning : "unknown error",
                               static_cast<int>(code), remedy_for(code)));
  }

  CUmemoryPool make_pool(int ordinal, std::uint64_t limit) const {
    CUmemPoolProps properties{};
    properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = ordinal;
    properties.maxSize = limit;
    CUmemoryPool pool = nullptr;
    check(cuMemPoolCreate(&pool, &properties), "making a memory pool");
    return pool;
  }

  void launch(CUfunction kernel, const void* table, unsigned blocks, Stream stream) const {
    void* argument = const_cast<void*>(table);
    check(cuLaunchKernel(kernel, blocks, 1, 1, block_threads, 1, 1, /*sharedMemBytes=*/0,
                         typed(stream), &argument, nullptr),
          "launching a kernel");
  }

  std::mutex mutex_;
  std::map<int, CUcontext> contexts_;
  /// distinit allocates from this pool, so its buffers do not count against `gpu_memory_limit`.
  CUmemoryPool own_pool_ = nullptr;
  KernelsByType reduce_kernels_{};
  KernelsByType update_kernels_{};
  CUfunction hash_kernel_ = nullptr;
  CUfunction copy_kernel_ = nullptr;
};

}  // namespace

Driver& load_driver() {
  static Driver* const driver = new CudaDriver();
  return *driver;
}

}  // namespace distinit::detail::device
