#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <distinit/error.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "device/kernels.hpp"
#include "device/state_kernels.hpp"
#include "support/fail.hpp"

// The interface through which libdistinit uses CUDA and NCCL. The plug-in libdistinit_cuda
// implements it, and loads both libraries on demand. libdistinit is not built or linked with them.

namespace distinit::detail::device {

/// A call of CUDA or NCCL has failed on this rank, and no other rank knows of the failure yet.
class GpuError : public Error {
 public:
  explicit GpuError(std::string_view message) : Error(ErrorKind::system, with_own_name(message)) {}
};

/// A cudaStream_t, a cudaEvent_t and an ncclComm_t.
using Stream = void*;
using EventHandle = void*;
using NcclHandle = void*;

/// CUDA's driver. Each call works on the thread's current device, and may throw a `GpuError`. Apart
/// from `load_kernels` and the two for pinned memory, no call waits for the whole device, since
/// another group's transfer may be waiting for this rank.
class Driver {
 public:
  virtual ~Driver() = default;

  /// Unset if the thread has no current device.
  [[nodiscard]] virtual std::optional<int> current_device() = 0;
  virtual void select_device(int ordinal) = 0;
  /// Configures the pool behind `cudaMallocAsync`. `limit` is in bytes; 0 means no limit.
  virtual void configure_pool(int ordinal, std::uint64_t limit, bool growth) = 0;
  /// Call this before the members below. Loading a kernel later could wait for the whole device.
  virtual void load_kernels() = 0;

  struct Place {
    /// The memory is neither device memory, nor managed, nor pinned.
    bool is_pageable = false;
    /// Set for memory that only this device can use.
    std::optional<int> device{};
  };
  [[nodiscard]] virtual Place place_of(Address address) = 0;

  /// The device's memory that no process has taken.
  [[nodiscard]] virtual std::size_t free_bytes() = 0;
  /// In the order of `stream`, from a pool of distinit's own.
  [[nodiscard]] virtual Address allocate(std::size_t bytes, Stream stream) = 0;
  virtual void release(Address memory, Stream stream) = 0;
  [[nodiscard]] virtual std::byte* allocate_pinned(std::size_t bytes) = 0;
  virtual void release_pinned(std::byte* memory) = 0;
  /// Between any two kinds of memory.
  virtual void copy(Address to, Address from, std::size_t bytes, Stream stream) = 0;
  virtual void zero(Address memory, std::size_t bytes, Stream stream) = 0;

  /// The stream has a high priority, does not wait for the default stream, and is never destroyed.
  [[nodiscard]] virtual Stream make_stream() = 0;
  virtual void synchronize(Stream stream) = 0;

  [[nodiscard]] virtual EventHandle make_event() = 0;
  virtual void destroy_event(EventHandle event) = 0;
  virtual void record(EventHandle event, Stream stream) = 0;
  virtual void make_wait(Stream stream, EventHandle event) = 0;
  [[nodiscard]] virtual bool is_done(EventHandle event) = 0;
  virtual void wait(EventHandle event) = 0;

  virtual void launch(const ReduceTable& table, unsigned blocks, Stream stream) = 0;
  virtual void launch(const HashTable& table, unsigned blocks, Stream stream) = 0;
  virtual void launch(const CopyTable& table, unsigned blocks, Stream stream) = 0;
  virtual void launch(const UpdateTable& table, unsigned blocks, Stream stream) = 0;
};

/// One copy or NCCL transfer. A send has no `to`, and a receive no `from`.
struct Move {
  enum class Kind { copy, send, receive, broadcast, allgather };

  Kind kind;
  Address from;
  Address to;
  /// In an allgather, this is the size of one rank's part.
  std::size_t bytes;
  /// The other end of a send or a receive, or the root of a broadcast.
  int peer = 0;
};

using NcclId = std::array<char, 128>;

/// NCCL. Its communicators do not block, so that every wait for one has a deadline: after a call,
/// poll `is_ready` before the next. Each call may throw a `GpuError`.
class Nccl {
 public:
  virtual ~Nccl() = default;

  /// Such as "2.28.9".
  [[nodiscard]] virtual std::string version() = 0;

  /// Whether a thread can have only one call in progress, on whichever communicator.
  [[nodiscard]] virtual bool keeps_calls_by_thread() = 0;

  [[nodiscard]] virtual NcclId make_id() = 0;
  /// Sets `comm` even if it throws, for `abort`. NCCL uses at most `most_channels`, unless that is
  /// 0, the environment says otherwise, or NCCL is older than 2.17.
  virtual void start(NcclHandle& comm, const NcclId& id, int rank, int size, int most_channels) = 0;
  /// Whether the last call has been queued. Throws an asynchronous error as that of `action`.
  [[nodiscard]] virtual bool is_ready(NcclHandle comm, std::string_view action) = 0;
  /// Takes the result of a call that the program has made.
  virtual void check(int result, std::string_view action) = 0;

  /// Queues the moves between one ncclGroupStart and ncclGroupEnd, and skips the copies. Moves
  /// between the same two ranks keep their order.
  virtual void move(NcclHandle comm, std::span<const Move> moves, Stream stream) = 0;
  /// NCCL's own sum, in place. It is used only to test that NCCL works.
  virtual void add_doubles(NcclHandle comm, Address values, std::size_t count, Stream stream) = 0;

  virtual void finalize(NcclHandle comm) = 0;
  virtual void destroy(NcclHandle comm) = 0;
  /// Aborts them concurrently, since the abort of one may wait for the kernels of another.
  virtual void abort(std::span<const NcclHandle> comms) noexcept = 0;
};

/// The functions of libdistinit_cuda.
struct Plugin {
  /// The version of the toolkit that built the kernels, such as "13.0".
  std::string (*cuda_version)();
  /// Starts CUDA, but makes no context. Throws if the driver is missing or too old.
  Driver& (*driver)();
  /// The NCCL that the process has loaded, else the one at `path`, else the system's.
  Nccl& (*nccl)(const std::string& path);
};

/// Whether libdistinit_cuda was built along with this library.
[[nodiscard]] bool built_with_cuda() noexcept;

/// Loads libdistinit_cuda from this library's folder, once. Throws if that fails.
[[nodiscard]] const Plugin& plugin();

/// Loads NCCL, once. A copy from pip comes before the system's, since PyTorch could not be imported
/// after an older one.
[[nodiscard]] Nccl& nccl();
/// Says where Python would find pip's copy.
void suggest_nccl(std::string path);

/// Such as "CUDA 13.0, NCCL 2.28.9". Does not start CUDA.
[[nodiscard]] std::string library_versions();

}  // namespace distinit::detail::device
