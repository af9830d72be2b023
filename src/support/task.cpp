// Recycles the memory of `Task` coroutine frames, so that a repeated collective allocates nothing.

#include "support/task.hpp"

#include <array>
#include <atomic>

namespace distinit::detail {
namespace {

constexpr std::size_t granule_bytes = 32;

/// Four lock-free slots for each frame size, which is counted in granules. The slots are shared by
/// all threads, since a frame may be freed on another thread than the one that allocated it.
std::array<std::array<std::atomic<void*>, 4>, 64> spare_frames{};

std::size_t granules_of(std::size_t bytes) { return (bytes + granule_bytes - 1) / granule_bytes; }

}  // namespace

// NOLINTNEXTLINE(misc-new-delete-overloads): the sized form below matches.
void* Task::promise_type::operator new(std::size_t bytes) {
  const std::size_t granules = granules_of(bytes);
  if (granules < spare_frames.size()) {
    for (std::atomic<void*>& spare : spare_frames[granules]) {
      if (spare.load(std::memory_order_relaxed) == nullptr) continue;
      if (void* const frame = spare.exchange(nullptr)) return frame;
    }
  }
  return ::operator new(granules * granule_bytes);
}

void Task::promise_type::operator delete(void* frame, std::size_t bytes) noexcept {
  if (const std::size_t granules = granules_of(bytes); granules < spare_frames.size()) {
    for (std::atomic<void*>& spare : spare_frames[granules]) {
      void* none = nullptr;
      if (spare.compare_exchange_strong(none, frame)) return;
    }
  }
  ::operator delete(frame);
}

}  // namespace distinit::detail
