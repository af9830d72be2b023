#pragma once

#include <cstring>
#include <new>

#include "device/plugin.hpp"

namespace distinit::detail::device {

/// The `Driver` of a rank that has no GPU, which calls `distinit::cuda` with host memory. It
/// allocates and copies at once, so its streams and events have nothing to do. It runs no kernels,
/// because such a rank adds its values with the host's code.
class NoGpuDriver : public Driver {
 public:
  std::optional<int> current_device() override { return std::nullopt; }
  void select_device(int /*ordinal*/) override {}
  void configure_pool(int /*ordinal*/, std::uint64_t /*limit*/, bool /*growth*/) override {}
  void load_kernels() override {}
  Place place_of(Address /*address*/) override { return {}; }

  std::size_t free_bytes() override { return 0; }
  Address allocate(std::size_t bytes, Stream /*stream*/) override {
    return address_of(allocate_pinned(bytes));
  }
  void release(Address memory, Stream /*stream*/) override {
    release_pinned(pointer_to<std::byte>(memory));
  }
  std::byte* allocate_pinned(std::size_t bytes) override {
    void* const memory = ::operator new(bytes, std::nothrow);
    if (memory == nullptr)
      throw GpuError(fmt::format("cannot allocate {} bytes of host memory. Free some.", bytes));
    return static_cast<std::byte*>(memory);
  }
  void release_pinned(std::byte* memory) override { ::operator delete(memory); }

  void copy(Address to, Address from, std::size_t bytes, Stream /*stream*/) override {
    std::memcpy(pointer_to<void>(to), pointer_to<const void>(from), bytes);
  }
  void zero(Address memory, std::size_t bytes, Stream /*stream*/) override {
    std::memset(pointer_to<void>(memory), 0, bytes);
  }

  Stream make_stream() override { return nullptr; }
  void synchronize(Stream /*stream*/) override {}
  EventHandle make_event() override { return nullptr; }
  void destroy_event(EventHandle /*event*/) override {}
  void record(EventHandle /*event*/, Stream /*stream*/) override {}
  void make_wait(Stream /*stream*/, EventHandle /*event*/) override {}
  bool is_done(EventHandle /*event*/) override { return true; }
  void wait(EventHandle /*event*/) override {}

  void launch(const ReduceTable& /*table*/, unsigned /*blocks*/, Stream /*stream*/) override {
    refuse_launch();
  }
  void launch(const HashTable& /*table*/, unsigned /*blocks*/, Stream /*stream*/) override {
    refuse_launch();
  }
  void launch(const CopyTable& /*table*/, unsigned /*blocks*/, Stream /*stream*/) override {
    refuse_launch();
  }
  void launch(const UpdateTable& /*table*/, unsigned /*blocks*/, Stream /*stream*/) override {
    refuse_launch();
  }

 private:
  [[noreturn]] static void refuse_launch() {
    throw GpuError("cannot launch a kernel without a GPU");
  }
};

}  // namespace distinit::detail::device
