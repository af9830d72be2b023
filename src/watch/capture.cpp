#include "watch/capture.hpp"

#include <execinfo.h>
#include <fmt/format.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <sstream>
#include <thread>

#include "facts/files.hpp"
#include "support/clock.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

using namespace std::chrono_literals;

constexpr auto time_to_take_signal = 1s;
/// The handler's, and the kernel's way back.
constexpr int frames_of_handler = 2;

/// The system call in which a thread sleeps, as /proc shows it.
struct SystemCall {
  long number = -1;
  std::uint64_t first_argument = 0;
  std::uint64_t next_instruction = 0;
};

/// Between the caller and the handler, which may still run after the caller has given up.
struct Handover {
  /// Whoever sets it to 0 owns the rest, until `depth` is set.
  std::atomic<pid_t> thread = 0;
  SystemCall interrupted;
  void (*write_python_frames)(int) = nullptr;
  std::array<void*, 256> frames{};
  std::atomic<int> depth = 0;
};

Handover handover;
std::atomic<int> python_pipe = -1;

std::string thread_file(pid_t thread, std::string_view name) {
  return read_system_file(fmt::format("/proc/self/task/{}/{}", thread, name));
}

SystemCall system_call_of(pid_t thread) {
  std::istringstream fields(thread_file(thread, "syscall"));
  SystemCall call;
  if (!(fields >> call.number >> std::hex >> call.first_argument)) return {};
  for (std::uint64_t field = 0; fields >> field;) call.next_instruction = field;
  return call;
}

/// After any handler, sleep() and poll() end early whatever SA_RESTART says, and a healthy program
/// may not expect that. So the call is made again, as the kernel does for others.
void restart([[maybe_unused]] const SystemCall& call, [[maybe_unused]] ucontext_t& context) {
#if defined(__x86_64__)
  constexpr int instruction_bytes = 2;
  greg_t* const registers = context.uc_mcontext.gregs;
  if (call.number >= 0 && registers[REG_RAX] == -EINTR &&
      static_cast<std::uint64_t>(registers[REG_RIP]) == call.next_instruction &&
      static_cast<std::uint64_t>(registers[REG_RDI]) == call.first_argument) {
    registers[REG_RAX] = call.number;
    registers[REG_RIP] -= instruction_bytes;
  }
#endif
}

void on_capture_signal(int signal, siginfo_t* /*info*/, void* context) {
  pid_t own = gettid();
  if (!handover.thread.compare_exchange_strong(own, 0)) return;
  const int error = errno;
  const int depth = backtrace(handover.frames.data(), static_cast<int>(handover.frames.size()));
  if (handover.write_python_frames != nullptr) handover.write_python_frames(signal);
  restart(handover.interrupted, *static_cast<ucontext_t*>(context));
  errno = error;
  handover.depth = depth;
}

std::string read_all(int pipe) {
  std::string text;
  std::array<char, 4096> piece{};
  for (ssize_t bytes = 0; pipe >= 0 && (bytes = read(pipe, piece.data(), piece.size())) > 0;)
    text.append(piece.data(), bytes);
  return text;
}

/// Returns whether the handler has run to its end.
bool interrupt(pid_t thread, bool has_python) {
  struct sigaction ours{};
  ours.sa_sigaction = on_capture_signal;
  ours.sa_flags = SA_SIGINFO | SA_RESTART;
  struct sigaction earlier{};
  sigaction(capture_signal, &ours, &earlier);
  const bool is_handler = earlier.sa_handler != SIG_DFL && earlier.sa_handler != SIG_IGN &&
                          (earlier.sa_flags & SA_SIGINFO) == 0;
  handover.write_python_frames = has_python && is_handler ? earlier.sa_handler : nullptr;
  handover.interrupted = system_call_of(thread);
  handover.depth = -1;
  handover.thread = thread;

  syscall(SYS_tgkill, getpid(), thread, capture_signal);
  for (const auto end = Clock::now() + time_to_take_signal;
       handover.depth < 0 && Clock::now() < end;)
    std::this_thread::sleep_for(1ms);
  const bool was_taken = handover.thread.exchange(0) == 0;
  if (!was_taken) handover.depth = 0;
  sigaction(capture_signal, &earlier, nullptr);
  return was_taken && handover.depth >= 0;
}

}  // namespace

Capture capture_thread(pid_t thread) {
  if (thread_file(thread, "stat").empty()) return {.problem = "its thread has ended"};
  if (handover.depth < 0) return {.problem = "its thread is stuck in an earlier look at it"};
  // The first call loads the unwinder, which a signal handler must not do.
  backtrace(handover.frames.data(), 1);
  const int pipe = python_pipe;
  static_cast<void>(read_all(pipe));

  if (!interrupt(thread, pipe >= 0)) {
    return {
        .problem = fmt::format(
            "its thread takes no signal: it blocks SIGURG, or waits for a disk or a driver. The "
            "kernel has it in {}",
            in_quotes(trimmed(thread_file(thread, "wchan"))))};
  }
  Capture capture{.python = read_all(pipe)};
  for (int frame = frames_of_handler; frame < handover.depth; ++frame) {
    // The outer ones are return addresses, which may be past the end of their function.
    capture.addresses.push_back(reinterpret_cast<std::uintptr_t>(handover.frames[frame]) -
                                (frame > frames_of_handler ? 1 : 0));
  }
  return capture;
}

void read_python_frames_from(int pipe) { python_pipe = pipe; }

}  // namespace distinit::detail
