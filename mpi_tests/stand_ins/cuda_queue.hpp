#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

// The made-up GPU behind the stand-in runtime and NCCL. It is as awkward as CUDA may be: the host
// cannot touch its memory, and a stream does nothing until someone waits for it.

namespace distinit::stand_in {

/// Ends the process for a call that real CUDA or NCCL might punish in any way.
[[noreturn]] void misuse(const std::string& what);

/// Held during every call of the runtime. A call after the runtime's exit handler is a misuse.
[[nodiscard]] std::unique_lock<std::recursive_mutex> enter_runtime();

struct Allocation {
  std::byte* start;
  std::size_t bytes;
  int device;
};

[[nodiscard]] void* allocate(std::size_t bytes, int device);
void release(void* start);
[[nodiscard]] std::optional<Allocation> allocation_at(const void* pointer);

/// Lets the host touch a range of device memory, which must lie within one allocation.
class Window {
 public:
  Window(const void* start, std::size_t bytes);
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  ~Window();

 private:
  std::optional<Allocation> allocation_;
};

/// Is called again until it returns true.
using Task = std::function<bool()>;

void enqueue(cudaStream_t stream, Task task);

/// Runs the stream's tasks as far as they go, and says whether it is idle.
bool advance(cudaStream_t stream);
void drain(cudaStream_t stream);
void drain_all();

/// The library's kernel that adds, as a task that runs its threads one by one.
[[nodiscard]] Task add_chain_task(void** arguments, std::size_t threads);

}  // namespace distinit::stand_in
