#include "cuda/device.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <distinit/cuda.hpp>
#include <limits>
#include <mutex>
#include <set>

#include "cuda/status.hpp"
#include "facts/cuda_driver.hpp"
#include "facts/gpus.hpp"
#include "plan/visible_devices.hpp"
#include "support/immortal.hpp"
#include "support/text.hpp"

namespace distinit::detail::cuda {
namespace {

std::atomic<bool> unloading = false;

struct OwnDevices {
  std::mutex mutex;
  /// For each of the rank's GPUs, once CUDA has been asked.
  std::vector<int> ordinals;
  std::set<int> configured;
};

std::vector<int> find_ordinals(const std::vector<Gpu>& gpus) {
  int count = 0;
  check(cudaGetDeviceCount(&count), "starting CUDA");
  const std::vector<std::string> seen = start_cuda();
  const auto variable = raw_variable(read_environment(), visible_devices_variable);
  std::vector<int> ordinals;
  for (const Gpu& gpu : gpus) {
    const std::optional<int> ordinal = ordinal_of(gpu, seen, variable);
    if (!ordinal) {
      throw GpuError(
          fmt::format("CUDA shows {}, but not this rank's {}. CUDA_VISIBLE_DEVICES must not change "
                      "after dist_init().",
                      counted(count, "GPU"), gpu.uuid));
    }
    ordinals.push_back(*ordinal);
  }
  return ordinals;
}

/// Never changes once it has been returned.
const std::vector<int>& ordinals_of(const Context& dist) {
  auto& own = immortal<OwnDevices>();
  const std::scoped_lock lock(own.mutex);
  if (own.ordinals.empty()) own.ordinals = find_ordinals(dist.gpus());
  return own.ordinals;
}

/// The pool behind `cudaMallocAsync`. A pool takes a limit only when it is made.
void configure_pool(int ordinal, std::uint64_t limit, bool growth) {
  if (limit == 0 && growth) return;
  int has_pools = 0;
  check(cudaDeviceGetAttribute(&has_pools, cudaDevAttrMemoryPoolsSupported, ordinal),
        "cudaDeviceGetAttribute");
  if (has_pools == 0) return;

  cudaMemPool_t pool = nullptr;
  if (limit == 0) {
    check(cudaDeviceGetMemPool(&pool, ordinal), "cudaDeviceGetMemPool");
  } else {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = ordinal;
    properties.maxSize = limit;
    check(cudaMemPoolCreate(&pool, &properties), "making a memory pool for gpu_memory_limit");
    check(cudaDeviceSetMemPool(ordinal, pool), "cudaDeviceSetMemPool");
  }
  if (!growth) {
    std::uint64_t keep_all = std::numeric_limits<std::uint64_t>::max();
    check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep_all),
          "cudaMemPoolSetAttribute");
  }
}

void configure_once(const Context& dist, const Gpu& gpu, int ordinal) {
  auto& own = immortal<OwnDevices>();
  const std::scoped_lock lock(own.mutex);
  if (own.configured.contains(ordinal)) return;
  configure_pool(ordinal, gpu.memory_limit_bytes, *dist.options().gpu_memory_growth);
  // CUDA has added its exit handlers by now, so this one runs before them.
  if (own.configured.empty()) std::atexit([] { unloading = true; });
  own.configured.insert(ordinal);
}

}  // namespace

bool cuda_is_unloading() noexcept { return unloading; }

DeviceScope::DeviceScope(const Context& dist) {
  if (dist.gpus().size() > 1) {
    const std::vector<int>& own = ordinals_of(dist);
    int current = 0;
    check(cudaGetDevice(&current), "cudaGetDevice");
    if (std::find(own.begin() + 1, own.end(), current) != own.end()) previous_ = current;
  }
  distinit::cuda::bind_thread(dist);
}

DeviceScope::~DeviceScope() {
  if (previous_) cudaSetDevice(*previous_);
}

DeviceBuffer::DeviceBuffer(std::size_t bytes) {
  int ordinal = 0;
  check(cudaGetDevice(&ordinal), "cudaGetDevice");
  void* memory = nullptr;
  if (bytes > 0) check(cudaMalloc(&memory, bytes), fmt::format("cudaMalloc of {} bytes", bytes));
  memory_ = {static_cast<std::byte*>(memory), Release{ordinal}};
}

void DeviceBuffer::Release::operator()(std::byte* memory) const noexcept {
  release_on(ordinal, cudaFree, memory);
}

void release_on(int ordinal, cudaError_t (*release)(void*), void* resource) noexcept {
  int current = 0;
  if (unloading || cudaGetDevice(&current) != cudaSuccess) return;
  // On a thread that was never bound, the release would make a context on device 0.
  cudaSetDevice(ordinal);
  release(resource);
  auto& own = immortal<OwnDevices>();
  const std::scoped_lock lock(own.mutex);
  if (std::ranges::count(own.ordinals, current) > 0) cudaSetDevice(current);
}

std::optional<std::string> why_unreachable(const Context& dist, const void* pointer) {
  if (dist.gpus().empty()) return std::nullopt;
  cudaPointerAttributes place{};
  check(cudaPointerGetAttributes(&place, pointer), "cudaPointerGetAttributes");
  const int own = ordinals_of(dist).front();
  if (place.type == cudaMemoryTypeUnregistered) {
    return "is in host memory. Pass device memory, or use the sums of <distinit/sum.hpp>";
  }
  if (place.type == cudaMemoryTypeDevice && place.device != own) {
    return fmt::format(
        "is on CUDA device {}, but this rank's is {}. Call cuda::bind_thread() before allocating",
        place.device, own);
  }
  return std::nullopt;
}

void queue_copy(const Context& dist, void* to, const void* from, std::size_t bytes,
                cudaStream_t stream) {
  if (bytes == 0) return;
  if (dist.gpus().empty()) {
    std::memcpy(to, from, bytes);
  } else {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "cudaMemcpyAsync");
  }
}

void wait_for_copies(const Context& dist, cudaStream_t stream) {
  if (!dist.gpus().empty()) check(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
}

}  // namespace distinit::detail::cuda

namespace distinit::cuda {

int device(const Context& dist, int index) {
  if (index < 0 || index >= std::ssize(dist.gpus())) {
    detail::fail_input("this rank has {}, so none with index {}. Look at dist.gpus() first.",
                       detail::counted(dist.gpus().size(), "GPU"), index);
  }
  return detail::cuda::ordinals_of(dist)[index];
}

void bind_thread(const Context& dist, int index) {
  if (dist.gpus().empty()) return;
  const int ordinal = device(dist, index);
  const Gpu& gpu = dist.gpus()[index];
  if (const cudaError_t code = cudaSetDevice(ordinal); code != cudaSuccess) {
    detail::cuda::check(code, "selecting " + gpu.uuid);
  }
  detail::cuda::configure_once(dist, gpu, ordinal);
}

}  // namespace distinit::cuda
