// Unwinds a copy of a thread's stack with elfutils' libdw, to find the chain of callers.

#include "watch/unwind.hpp"

#include <execinfo.h>
#include <sys/auxv.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <optional>

namespace distinit::detail {
namespace {

using Addresses = std::vector<std::uint64_t>;

constexpr std::size_t most_frames = 512;
constexpr std::uint64_t word_bytes = sizeof(std::uint64_t);

/// Whether the outermost frame is the program's entry point, or the C library's start of a thread.
bool is_complete(const Addresses& addresses) {
  constexpr std::uint64_t entry_function_bytes = 128;
  std::array<void*, 64> own_frames{};
  const int depth = backtrace(own_frames.data(), own_frames.size());
  const std::uint64_t outermost = addresses.back();
  return outermost - getauxval(AT_ENTRY) < entry_function_bytes ||
         (depth > 0 && outermost + 1 == std::bit_cast<std::uint64_t>(own_frames.at(depth - 1)));
}

/// Presents a capture to libdw as a process with one thread, through libdw's callbacks.
class Unwinder {
 public:
  Unwinder(const Capture& capture, const SharedLibrary& libdw, void* session)
      : capture_(capture), libdw_(libdw), session_(session), registers_(capture.registers) {
    static constexpr ThreadCallbacks callbacks;
    libdw_.find<bool(void*, void*, pid_t, const ThreadCallbacks*, void*)>("dwfl_attach_state")(
        session_, nullptr, getpid(), &callbacks, this);
  }

  /// Unwinding stops at the first function that uses a frame pointer, if that register is unknown,
  /// as it is for a sleeping thread. The frame pointer is then guessed. It is the first stack
  /// address from which unwinding reaches the outermost frame.
  Addresses run() {
    Addresses certain = walk();
    if (registers_.contains(frame_pointer_register) || is_complete(certain)) return certain;
    constexpr int most_guesses = 100;
    std::uint64_t frame = std::max(registers_[stack_pointer_register], highest_read_ + word_bytes);
    for (int guesses = 0; guesses < most_guesses; frame += word_bytes) {
      const std::optional<std::uint64_t> return_address = word_at(frame + word_bytes);
      if (!return_address) break;
      if (!is_in_a_library(*return_address)) continue;
      ++guesses;
      registers_[frame_pointer_register] = frame;
      if (Addresses guessed = walk(); is_complete(guessed)) return guessed;
    }
    return certain;
  }

 private:
  static bool get_thread(void* /*session*/, pid_t /*thread*/, void* self, void** thread_argument) {
    *thread_argument = self;
    return true;
  }

  static bool read_memory(void* /*session*/, std::uint64_t address, std::uint64_t* word,
                          void* self) {
    auto& unwinder = *static_cast<Unwinder*>(self);
    const std::optional<std::uint64_t> found = unwinder.word_at(address);
    if (!found) return false;
    unwinder.highest_read_ = std::max(unwinder.highest_read_, address);
    *word = *found;
    return true;
  }

  static bool set_registers(void* thread, void* self) {
    const auto& unwinder = *static_cast<const Unwinder*>(self);
    for (const auto& [number, value] : unwinder.registers_) {
      unwinder.libdw_.find<bool(void*, int, unsigned, const std::uint64_t*)>(
          "dwfl_thread_state_registers")(thread, number, 1, &value);
    }
    unwinder.libdw_.find<void(void*, std::uint64_t)>("dwfl_thread_state_register_pc")(
        thread, unwinder.capture_.program_counter);
    return true;
  }

  /// libdw calls this for each frame. It returns 0 to continue.
  static int add_frame(void* frame, void* self) {
    auto& unwinder = *static_cast<Unwinder*>(self);
    std::uint64_t address = 0;
    bool is_running = false;
    if (!unwinder.libdw_.find<bool(void*, std::uint64_t*, bool*)>("dwfl_frame_pc")(frame, &address,
                                                                                   &is_running)) {
      return 1;
    }
    // A return address may lie past the end of its function.
    unwinder.addresses_.push_back(is_running ? address : address - 1);
    return unwinder.addresses_.size() < most_frames ? 0 : 1;
  }

  /// Mirrors libdw's Dwfl_Thread_Callbacks.
  struct ThreadCallbacks {
    pid_t (*next_thread)(void*, void*, void**) = [](void*, void*, void**) { return 0; };
    decltype(&get_thread) thread = get_thread;
    decltype(&read_memory) memory = read_memory;
    decltype(&set_registers) registers = set_registers;
    void (*detach)() = nullptr;
    void (*detach_thread)() = nullptr;
  };

  [[nodiscard]] std::optional<std::uint64_t> word_at(std::uint64_t address) const {
    const std::uint64_t offset = address - capture_.stack_address;
    const std::size_t size = capture_.stack.size();
    if (offset >= size || size - offset < word_bytes) return std::nullopt;
    std::uint64_t word = 0;
    std::memcpy(&word, &capture_.stack[offset], word_bytes);
    return word;
  }

  [[nodiscard]] static bool is_in_a_library(std::uint64_t address) {
    Dl_info library{};
    return dladdr(std::bit_cast<const void*>(address), &library) != 0;
  }

  /// Unwinds once with the current `registers_`. The result is never empty.
  Addresses walk() {
    addresses_.clear();
    libdw_.call("dwfl_getthread_frames", session_, getpid(), add_frame, this);
    return addresses_.empty() ? Addresses{capture_.program_counter} : addresses_;
  }

  const Capture& capture_;
  const SharedLibrary& libdw_;
  void* session_;
  std::map<int, std::uint64_t> registers_;
  std::uint64_t highest_read_ = 0;
  Addresses addresses_;
};

}  // namespace

Addresses unwind(const Capture& capture, const SharedLibrary& libdw, void* session) {
  if (session == nullptr) return {capture.program_counter};
  return Unwinder(capture, libdw, session).run();
}

}  // namespace distinit::detail
