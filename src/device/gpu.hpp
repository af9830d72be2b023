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

// A rank's first GPU, and what is taken from it. On a rank that has none, all of this works in host
// memory and never starts CUDA.

namespace distinit::detail::device {

[[nodiscard]] inline Address address_of(const void* pointer) {
  return reinterpret_cast<Address>(pointer);
}

/// These two are `cuda::device` and `cuda::bind_thread`.
[[nodiscard]] int ordinal_of(const Context& dist, int index);
void bind_thread(const Context& dist, int index);

class Event;

/// Its members, and those of the classes below, need an `OnGpu` on the calling thread.
class OwnGpu {
 public:
  /// The first call that succeeds makes a context, and loads the kernels.
  [[nodiscard]] static OwnGpu& of(const Context& dist);

  [[nodiscard]] const Context& dist() const { return dist_; }
  [[nodiscard]] Driver& driver() const { return *driver_; }

  /// Throws unless the GPU can use these bytes. `what` is such as "the total".
  void require_reach(const void* data, std::size_t bytes, std::string_view what) const;

  /// Between any two kinds of memory, for data that is there already. Waits for the copy.
  void copy_now(Address to, Address from, std::size_t bytes) const;

  /// Memory that is dropped from now on is released only after `event`.
  void release_after(const Event& event) const;

 private:
  friend class Memory;
  explicit OwnGpu(const Context& dist);

  Context dist_;
  Driver* driver_;
  /// The host waits for the first, so it never waits for the program's work, as the second does.
  Stream prompt_stream_;
  Stream release_stream_;
};

/// Makes the rank's first GPU current. Afterwards it goes back only to another GPU of the rank:
/// going back to a new thread's device 0 would leave a context there.
class OnGpu {
 public:
  explicit OnGpu(const Context& dist);
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu();

 private:
  std::optional<int> previous_;
};

/// For a destructor, on any thread. It drops any error, since CUDA may have failed or been
/// unloaded.
void release_quietly(const OwnGpu& gpu, const std::function<void()>& release) noexcept;

/// A point in a stream's work. One that was never recorded has been reached.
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
  /// Has no deadline, so the event must not depend on another rank.
  void wait() const { gpu_->driver().wait(handle_); }

 private:
  const OwnGpu* gpu_;
  EventHandle handle_;
};

/// Device memory that any stream may use at once. Drop it only when that work is done, or after
/// `OwnGpu::release_after`.
class Memory {
 public:
  Memory() = default;
  Memory(const OwnGpu& gpu, std::size_t bytes);

  [[nodiscard]] Address address() const { return address_of(memory_.get()); }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  /// Queues a copy of all of it on `stream`, and drops it after that.
  void move_to(void* to, Stream stream);
  /// The same for host memory. Waits for the copy.
  void move_to_host(void* to);

 private:
  const OwnGpu* gpu_ = nullptr;
  std::shared_ptr<void> memory_;
  std::size_t bytes_ = 0;
};

/// Pinned host memory. The largest that was dropped is used again, since pinning is slow.
[[nodiscard]] std::shared_ptr<std::byte> pinned_memory(const OwnGpu& gpu, std::size_t bytes);

/// Runs `work`, and returns the message of the `Error` that it throws, if any. A collective call
/// takes that to all ranks.
struct Failure {
  std::string message;
  ErrorKind kind = ErrorKind::input;
};
[[nodiscard]] Failure failure_of(const std::function<void()>& work);

/// Why this rank cannot work on its GPU, such as an old driver; empty if it can. For calls that
/// have not asked for the GPU, and can go through the host.
[[nodiscard]] std::string gpu_obstacle(const Context& dist);

}  // namespace distinit::detail::device
