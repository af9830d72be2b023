#pragma once

#include <cstddef>
#include <distinit/context.hpp>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "device/plugin.hpp"

// A rank's first GPU, and the events and memory that distinit takes from it. On a rank without a
// GPU, all of these work in host memory and never start CUDA.

namespace distinit::detail::device {

/// These two implement `cuda::device` and `cuda::bind_thread`.
[[nodiscard]] int ordinal_of(const Context& dist, int index);
void bind_thread(const Context& dist, int index);

class Event;

/// The rank's first GPU, on which all of distinit's device work runs. The process has one such
/// object, which holds the driver and two private streams, and is never destroyed. The calling
/// thread needs a `DeviceGuard` to use this class, an `Event` or a `Memory`.
class OwnGpu {
 public:
  /// The first call that succeeds creates a CUDA context, and loads the kernels.
  [[nodiscard]] static OwnGpu& of(const Context& dist);

  [[nodiscard]] const Context& dist() const { return dist_; }
  [[nodiscard]] Driver& driver() const { return *driver_; }

  /// Throws unless the GPU can use these bytes. `what` is such as "the total".
  void require_accessible(const void* data, std::size_t bytes, std::string_view what) const;

  /// Copies between any two kinds of memory, and waits. It does not follow the program's streams,
  /// so the data must have been written already.
  void copy_now(Address to, Address from, std::size_t bytes) const;

  /// Memory that is dropped from now on is released only after `event`.
  void release_after(const Event& event) const;

 private:
  friend class Memory;
  explicit OwnGpu(const Context& dist);

  Context dist_;
  Driver* driver_;
  /// The host waits for this stream, so the stream must never wait for the program's work.
  Stream prompt_stream_;
  /// Memory is released on this stream, which may wait for the program's work.
  Stream release_stream_;
};

/// Makes the rank's first GPU the thread's current device. The destructor restores the previous
/// device only if that is another GPU of this rank. A new thread starts on device 0, and selecting
/// that again would create a context on another rank's GPU.
class DeviceGuard {
 public:
  explicit DeviceGuard(const Context& dist);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  std::optional<int> previous_;
};

/// Runs `release` with the GPU current, for a destructor on any thread. It ignores any error, since
/// CUDA may have failed or been unloaded.
void release_quietly(const OwnGpu& gpu, const std::function<void()>& release) noexcept;

/// A CUDA event, which marks a point in a stream's work. It counts as done until it is recorded.
class Event {
 public:
  explicit Event(const OwnGpu& gpu) : gpu_(&gpu), handle_(gpu.driver().make_event()) {}
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event();

  void record(Stream stream) { gpu_->driver().record(handle_, stream); }
  /// Makes the later work of `stream` wait for the latest record.
  void precede(Stream stream) const { gpu_->driver().make_wait(stream, handle_); }
  [[nodiscard]] bool is_done() const { return gpu_->driver().is_done(handle_); }
  /// Has no deadline. So the event may depend on another rank only through an operation that
  /// `UnawaitedOperations` watches.
  void wait() const { gpu_->driver().wait(handle_); }

 private:
  const OwnGpu* gpu_;
  EventHandle handle_;
};

/// Device memory that any stream may use immediately. Drop it only when that work is done, or after
/// `OwnGpu::release_after`.
class Memory {
 public:
  Memory() = default;
  Memory(const OwnGpu& gpu, std::size_t bytes);

  [[nodiscard]] Address address() const { return address_of(memory_.get()); }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  /// Queues a copy of the whole memory on `stream`, and releases the memory after the copy.
  void move_to(void* to, Stream stream);
  /// The same for host memory. Waits for the copy.
  void move_to_host(void* to);

 private:
  const OwnGpu* gpu_ = nullptr;
  std::shared_ptr<void> memory_;
  std::size_t bytes_ = 0;
};

/// New pinned host memory. Both making and dropping it wait for the whole device.
[[nodiscard]] std::shared_ptr<std::byte> new_pinned_memory(const OwnGpu& gpu, std::size_t bytes);
/// Pinned host memory for a short time. The largest block is kept for reuse, since pinning is slow.
[[nodiscard]] std::shared_ptr<std::byte> pinned_memory(const OwnGpu& gpu, std::size_t bytes);

/// An error of this rank as data, so that a collective call can report it to all ranks. The message
/// is empty if nothing has failed.
struct Failure {
  std::string message;
  ErrorKind kind = ErrorKind::input;
};
/// Runs `work`, and returns the `Error` that it throws, if any.
[[nodiscard]] Failure failure_of(const std::function<void()>& work);

/// Why this rank cannot work on its GPU, such as an old driver; empty if it can. This is for calls
/// that can fall back on host memory.
[[nodiscard]] std::string gpu_fallback_reason(const Context& dist);

}  // namespace distinit::detail::device
