#include "device/gpu.hpp"

#include <algorithm>
#include <mutex>
#include <set>

#include "collective/job.hpp"
#include "device/no_gpu_driver.hpp"
#include "facts/cuda_driver.hpp"
#include "facts/gpus.hpp"
#include "plan/visible_devices.hpp"
#include "support/fork.hpp"
#include "support/immortal.hpp"
#include "support/text.hpp"

namespace distinit::detail::device {
namespace {

/// The process's state for all its GPUs.
struct RankDevices {
  std::recursive_mutex mutex;
  /// CUDA's ordinal for each of the rank's GPUs. Empty until CUDA has started.
  std::vector<int> ordinals;
  /// The ordinals whose memory pool has been configured.
  std::set<int> configured;
  std::unique_ptr<OwnGpu> first;
  std::shared_ptr<std::byte> pinned;
  std::size_t pinned_bytes = 0;
};

std::vector<int> find_ordinals(const std::vector<Gpu>& gpus) {
  static_cast<void>(plugin().driver());
  const std::vector<std::string> seen = start_cuda();
  const auto variable = raw_variable(read_environment(), visible_devices_variable);
  std::vector<int> ordinals;
  for (const Gpu& gpu : gpus) {
    const std::optional<int> ordinal = detail::ordinal_of(gpu, seen, variable);
    if (!ordinal) {
      throw GpuError(
          fmt::format("CUDA shows {}, but not this rank's {}. CUDA_VISIBLE_DEVICES must not change "
                      "after dist_init().",
                      counted(seen.size(), "GPU"), gpu.uuid));
    }
    ordinals.push_back(*ordinal);
  }
  return ordinals;
}

/// The result never changes, so the caller may use it without the lock.
const std::vector<int>& ordinals_of(const Context& dist) {
  auto& devices = immortal<RankDevices>();
  const std::scoped_lock lock(devices.mutex);
  if (devices.ordinals.empty()) devices.ordinals = find_ordinals(dist.gpus());
  return devices.ordinals;
}

}  // namespace

int ordinal_of(const Context& dist, int index) {
  if (index < 0 || index >= std::ssize(dist.gpus())) {
    fail_input("this rank has {}, so none with index {}. Check dist.gpus() first.",
               counted(dist.gpus().size(), "GPU"), index);
  }
  return ordinals_of(dist)[index];
}

void bind_thread(const Context& dist, int index) {
  if (dist.gpus().empty()) return;
  const int ordinal = ordinal_of(dist, index);
  plugin().driver().select_device(ordinal);
  auto& devices = immortal<RankDevices>();
  const std::scoped_lock lock(devices.mutex);
  if (devices.configured.contains(ordinal)) return;
  plugin().driver().configure_pool(ordinal, dist.gpus()[index].memory_limit_bytes,
                                   *dist.options().gpu_memory_growth);
  devices.configured.insert(ordinal);
}

OwnGpu& OwnGpu::of(const Context& dist) {
  auto& devices = immortal<RankDevices>();
  const std::scoped_lock lock(devices.mutex);
  if (!devices.first) {
    const DeviceGuard current(dist);
    devices.first.reset(new OwnGpu(Context(dist.job())));
    // Operations in flight must end before CUDA's own exit handlers run.
    if (!dist.gpus().empty()) dist.job().tear_down_before_libraries();
  }
  return *devices.first;
}

OwnGpu::OwnGpu(const Context& dist)
    : dist_(dist), driver_(dist.gpus().empty() ? &immortal<NoGpuDriver>() : &plugin().driver()) {
  driver_->load_kernels();
  prompt_stream_ = driver_->make_stream();
  release_stream_ = driver_->make_stream();
}

void OwnGpu::require_accessible(const void* data, std::size_t bytes, std::string_view what) const {
  if (bytes == 0) return;
  const Driver::Place place = driver_->place_of(address_of(data));
  if (place.is_pageable) {
    fail_input("{} is in host memory. Pass device memory, or use the call for host memory.", what);
  }
  if (place.device && *place.device != ordinal_of(dist_, /*index=*/0)) {
    fail_input(
        "{} is on CUDA device {}, but this rank's is {}. Allocate it there, after "
        "cuda::bind_thread() or on distinit.torch.device().",
        what, *place.device, ordinal_of(dist_, /*index=*/0));
  }
}

void OwnGpu::copy_now(Address to, Address from, std::size_t bytes) const {
  if (bytes == 0) return;
  driver_->copy(to, from, bytes, prompt_stream_);
  driver_->synchronize(prompt_stream_);
}

void OwnGpu::release_after(const Event& event) const { event.precede(release_stream_); }

DeviceGuard::DeviceGuard(const Context& dist) {
  if (dist.gpus().size() > 1) {
    const std::vector<int>& own_ordinals = ordinals_of(dist);
    const std::optional<int> current = plugin().driver().current_device();
    if (std::find(own_ordinals.begin() + 1, own_ordinals.end(), current) != own_ordinals.end())
      previous_ = current;
  }
  bind_thread(dist, /*index=*/0);
}

DeviceGuard::~DeviceGuard() {
  if (previous_)
    static_cast<void>(failure_of([&] { plugin().driver().select_device(*previous_); }));
}

void release_quietly(const OwnGpu& gpu, const std::function<void()>& release) noexcept {
  if (is_child_process()) return;
  static_cast<void>(failure_of([&] {
    const DeviceGuard current(gpu.dist());
    release();
  }));
}

Event::~Event() {
  release_quietly(*gpu_, [this] { gpu_->driver().destroy_event(handle_); });
}

Memory::Memory(const OwnGpu& gpu, std::size_t bytes) : gpu_(&gpu), bytes_(bytes) {
  if (bytes == 0) return;
  const auto release = [&gpu](void* memory) {
    release_quietly(gpu, [&] { gpu.driver_->release(address_of(memory), gpu.release_stream_); });
  };
  memory_ = {pointer_to<void>(gpu.driver_->allocate(bytes, gpu.prompt_stream_)), release};
  gpu.driver_->synchronize(gpu.prompt_stream_);
}

void Memory::move_to(void* to, Stream stream) {
  if (!memory_) return;
  const DeviceGuard current(gpu_->dist());
  gpu_->driver().copy(address_of(to), address(), bytes_, stream);
  Event copied(*gpu_);
  copied.record(stream);
  gpu_->release_after(copied);
  memory_.reset();
}

void Memory::move_to_host(void* to) {
  if (!memory_) return;
  const DeviceGuard current(gpu_->dist());
  gpu_->copy_now(address_of(to), address(), bytes_);
  memory_.reset();
}

std::shared_ptr<std::byte> new_pinned_memory(const OwnGpu& gpu, std::size_t bytes) {
  return {gpu.driver().allocate_pinned(std::max<std::size_t>(bytes, 1)), [&gpu](std::byte* start) {
            release_quietly(gpu, [&] { gpu.driver().release_pinned(start); });
          }};
}

std::shared_ptr<std::byte> pinned_memory(const OwnGpu& gpu, std::size_t bytes) {
  auto& devices = immortal<RankDevices>();
  // Releasing pinned memory waits for the device, so the old block must outlive the lock.
  std::shared_ptr<std::byte> outgrown;
  const std::scoped_lock lock(devices.mutex);
  if (devices.pinned.use_count() == 1 && devices.pinned_bytes >= bytes) return devices.pinned;

  std::shared_ptr<std::byte> memory = new_pinned_memory(gpu, bytes);
  if (bytes > devices.pinned_bytes) {
    outgrown = std::exchange(devices.pinned, memory);
    devices.pinned_bytes = bytes;
  }
  return memory;
}

Failure failure_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    return {without_own_name(error.what()), error.kind()};
  }
  return {};
}

std::string gpu_fallback_reason(const Context& dist) {
  if (dist.gpus().empty()) return "it has no GPU";
  if (!built_with_cuda()) return "its distinit was built without CUDA";
  return failure_of([&] { static_cast<void>(OwnGpu::of(dist)); }).message;
}

}  // namespace distinit::detail::device
