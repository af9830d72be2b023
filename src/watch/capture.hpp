#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

// Copies the registers and the stack of another thread of this process, without changing what that
// thread does.
//
// A signal or a debugger would interrupt a blocking system call, so a sleeping thread is only read
// through /proc. A running thread gets a signal from a timer on its own CPU time. Linux raises that
// signal as the thread returns to user mode, so it cannot interrupt a system call. A thread that
// waits in distinit needs no signal, since it calls a hook between polls.

namespace distinit::detail {

// Registers have the numbers that DWARF gives them.
#if defined(__x86_64__)
inline constexpr int frame_pointer_register = 6;
inline constexpr int stack_pointer_register = 7;
#else
inline constexpr int frame_pointer_register = 29;
inline constexpr int stack_pointer_register = 31;
#endif

struct Capture {
  std::uint64_t program_counter = 0;
  /// The known registers, by number. For a sleeping thread, Linux shows only the stack pointer.
  std::map<int, std::uint64_t> registers{};
  /// The memory from `stack_address` upwards.
  std::vector<std::byte> stack{};
  std::uint64_t stack_address = 0;
  /// Why nothing was captured. It is empty on success.
  std::string problem{};
};

/// Takes up to a second. Only one thread may call it at a time.
[[nodiscard]] Capture capture_thread(pid_t thread);

}  // namespace distinit::detail
