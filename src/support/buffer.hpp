#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <new>

namespace distinit::detail {

/// From now on no `Buffer` is freed. A job calls this when it fails while MPI still has a transfer
/// in flight, which may write to a buffer at any later time.
void keep_buffers_for_ever() noexcept;
[[nodiscard]] bool buffers_are_kept() noexcept;

/// Uninitialized scratch memory that grows and never shrinks, so that a repeated training step
/// allocates nothing. It is aligned to a cache line, and a large buffer asks for huge pages.
class Buffer {
 public:
  /// Returns memory for `count` values. The old contents are lost if the buffer has to grow.
  template <class T>
  T* room_for(std::size_t count) {
    if (count * sizeof(T) > bytes_) grow(count * sizeof(T));
    return static_cast<T*>(memory_.get());
  }

 private:
  struct Free {
    void operator()(void* memory) const {
      if (!buffers_are_kept()) std::free(memory);
    }
  };

  void grow(std::size_t bytes) {
    constexpr std::size_t huge_page_bytes = std::size_t{2} << 20U;
    const bool is_large = bytes >= 2 * huge_page_bytes;
    memory_.reset();
    bytes_ = 0;
    void* memory = nullptr;
    if (posix_memalign(&memory, is_large ? huge_page_bytes : 64, bytes) != 0)
      throw std::bad_alloc();
    if (is_large) madvise(memory, bytes, MADV_HUGEPAGE);
    memory_.reset(memory);
    bytes_ = bytes;
  }

  std::unique_ptr<void, Free> memory_;
  std::size_t bytes_ = 0;
};

}  // namespace distinit::detail
