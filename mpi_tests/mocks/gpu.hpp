#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

// The made-up GPU behind the mock driver, runtime and NCCL. It is as awkward as CUDA may be:
// - The host cannot touch its memory, which is poisoned when it is new.
// - A thread runs the streams' work in a random legal order, and queries say "not yet" at random.
// - Work says what it reads and writes. If no wait orders two uses of one byte, and one of them
//   writes, the process ends, even if they happened to run in the right order.
//
//   MOCK_SEED  of the random choices: 1
//   MOCK_DRY   with 1, work is checked and counted but moves no data, so buffers may be huge

namespace distinit::mock {

/// Ends the process for a call that real CUDA or NCCL might punish in any way.
[[noreturn]] void misuse(const std::string& what);

/// Guards all of the GPU's state. Tasks run under it.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock_gpu();

/// Whether `exit` has passed the handler that the first use of the GPU added.
[[nodiscard]] bool has_unloaded();
[[nodiscard]] bool is_dry();
[[nodiscard]] bool one_time_in(int times);

/// Counts such as "launches" and the host's "waits", which a program reads through `mockCount`.
/// After `mockHoldTransfers(1)` no NCCL transfer advances, which exposes a host that polls for its
/// end.
[[nodiscard]] long& counter(const std::string& name);

// ---- Memory

struct Allocation {
  std::byte* start;
  std::size_t bytes;
  /// Unset for pinned host memory.
  std::optional<int> device;
};

[[nodiscard]] void* allocate(std::size_t bytes, std::optional<int> device);
void release(void* start);
[[nodiscard]] std::optional<Allocation> allocation_at(const void* pointer);
[[nodiscard]] std::size_t allocated_bytes(int device);

/// Fills device memory with what no correct program would use. For a task.
void poison(void* start, std::size_t bytes);

/// Lets the host touch the allocation that holds a range, if any does.
class Window {
 public:
  explicit Window(const void* start);
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  ~Window();

 private:
  std::optional<Allocation> allocation_;
};

// ---- Streams

struct Stream;

/// The default streams are one, which keeps no order with any that a program makes.
[[nodiscard]] Stream& stream_of(void* handle);
[[nodiscard]] void* make_stream();

/// A point in one stream's work, and what is known to come before it.
struct Mark {
  Stream* stream = nullptr;
  /// For each stream, how much of its work.
  std::map<const Stream*, std::uint64_t> after{};
};

struct Use {
  const void* start;
  std::size_t bytes;
  bool writes;
};

/// Is called again until it returns true.
using Task = std::function<bool()>;

/// `what` names the work in a message.
void enqueue(Stream& stream, const char* what, const std::vector<Use>& uses, Task task);
[[nodiscard]] Mark end_of(Stream& stream);
void make_wait(Stream& stream, const Mark& mark);

/// After these two, the host knows of the mark, and all later work comes after it.
[[nodiscard]] bool query(const Mark& mark);
void wait_for(const Mark& mark);
void wait_for_all();

}  // namespace distinit::mock
