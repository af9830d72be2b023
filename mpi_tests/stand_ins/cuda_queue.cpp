#include "cuda_queue.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>

#include "cuda/chain.hpp"
#include "support/immortal.hpp"

namespace distinit::stand_in {
namespace {

using Allocations = std::map<const void*, Allocation>;
using Streams = std::map<cudaStream_t, std::deque<Task>>;

bool unloaded = false;

/// The default streams keep order with each other, and with no stream that a program makes.
std::deque<Task>& tasks_of(cudaStream_t stream) {
  const bool is_default = stream == cudaStreamLegacy || stream == cudaStreamPerThread;
  return detail::immortal<Streams>()[is_default ? nullptr : stream];
}

std::size_t element_bytes(DType dtype) {
  if (dtype == DType::float64) return 8;
  return dtype == DType::float32 ? 4 : 2;
}

}  // namespace

void misuse(const std::string& what) {
  std::fprintf(stderr, "stand-in: misuse: %s\n", what.c_str());
  _exit(70);
}

std::unique_lock<std::recursive_mutex> enter_runtime() {
  std::unique_lock lock(detail::immortal<std::recursive_mutex, Task>());
  [[maybe_unused]] static const int registered = std::atexit([] { unloaded = true; });
  if (unloaded) misuse("a call after the CUDA runtime has unloaded");
  return lock;
}

void* allocate(std::size_t bytes, int device) {
  void* const start =
      mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) misuse("an allocation of " + std::to_string(bytes) + " bytes");
  detail::immortal<Allocations>()[start] = {static_cast<std::byte*>(start), bytes, device};
  return start;
}

void release(void* start) {
  const auto entry = detail::immortal<Allocations>().extract(start);
  if (entry.empty()) misuse("freeing memory that is not the device's");
  munmap(start, entry.mapped().bytes);
}

std::optional<Allocation> allocation_at(const void* pointer) {
  const auto& allocations = detail::immortal<Allocations>();
  const auto above = allocations.upper_bound(pointer);
  if (above == allocations.begin()) return std::nullopt;
  const Allocation& below = std::prev(above)->second;
  return pointer < below.start + below.bytes ? std::optional(below) : std::nullopt;
}

Window::Window(const void* start, std::size_t bytes) : allocation_(allocation_at(start)) {
  if (!allocation_) misuse("the GPU touches memory that is not its own");
  if (static_cast<const std::byte*>(start) + bytes > allocation_->start + allocation_->bytes) {
    misuse("the GPU touches memory past the end of an allocation");
  }
  mprotect(allocation_->start, allocation_->bytes, PROT_READ | PROT_WRITE);
}

Window::~Window() { mprotect(allocation_->start, allocation_->bytes, PROT_NONE); }

void enqueue(cudaStream_t stream, Task task) { tasks_of(stream).push_back(std::move(task)); }

bool advance(cudaStream_t stream) {
  std::deque<Task>& tasks = tasks_of(stream);
  while (!tasks.empty() && tasks.front()()) tasks.pop_front();
  return tasks.empty();
}

void drain(cudaStream_t stream) {
  while (!advance(stream)) usleep(200);
}

void drain_all() {
  for (const auto& [stream, tasks] : detail::immortal<Streams>()) drain(stream);
}

Task add_chain_task(void** arguments, std::size_t threads) {
  using detail::cuda::Chain;
  return [chain = *static_cast<const Chain*>(arguments[0]), threads] {
    std::deque<Window> windows;
    const auto open = [&](const void* start, DType dtype) {
      windows.emplace_back(start, chain.elements * element_bytes(dtype));
    };
    open(chain.result, chain.result_type);
    if (chain.last != nullptr) open(chain.last, chain.last_type);
    for (int i = 0; i < chain.partial_count; ++i) {
      open(chain.partials[i], detail::cuda::wide_type(chain.last_type));
    }
    for (std::size_t thread = 0; thread < threads; ++thread) run_chain_thread(chain, thread);
    return true;
  };
}

}  // namespace distinit::stand_in
