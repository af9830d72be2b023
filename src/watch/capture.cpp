#include "watch/capture.hpp"

#include <dlfcn.h>
#include <execinfo.h>
#include <fmt/format.h>
#include <sched.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <sstream>
#include <thread>

#include "facts/files.hpp"
#include "support/clock.hpp"
#include "support/immortal.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

using namespace std::chrono_literals;

constexpr auto time_to_take_signal = 1s;
/// The handler's, and the kernel's way back.
constexpr int frames_of_handler = 2;

/// Python's record of its frames is not valid while a thread enters the interpreter's loop.
constexpr std::uintptr_t entry_bytes = 512;
constexpr int most_tries = 4;

/// The system call in which a thread sleeps, as /proc shows it.
struct SystemCall {
  long number = -1;
  std::uint64_t next_instruction = 0;
};

struct PythonFrames {
  int pipe = -1;
  void (*write)(int signal) = nullptr;
  std::uintptr_t loop = 0;
};

/// Between the caller and the handler, which may still run after the caller has given up.
struct Handover {
  /// Whoever sets it to 0 owns the rest, until `depth` is set.
  std::atomic<pid_t> thread = 0;
  SystemCall interrupted;
  PythonFrames python;
  std::array<void*, 256> frames{};
  std::atomic<int> depth = 0;

  [[nodiscard]] std::uintptr_t address(int frame) const {
    return reinterpret_cast<std::uintptr_t>(frames.at(frame));
  }
  [[nodiscard]] bool is_entering_python() const {
    return address(frames_of_handler) - python.loop < entry_bytes;
  }
};

Handover handover;

std::string thread_file(pid_t thread, std::string_view name) {
  return read_system_file(fmt::format("/proc/self/task/{}/{}", thread, name));
}

SystemCall system_call_of(pid_t thread) {
  std::istringstream fields(thread_file(thread, "syscall"));
  SystemCall call;
  if (!(fields >> call.number >> std::hex)) return {};
  for (std::uint64_t field = 0; fields >> field;) call.next_instruction = field;
  return call;
}

/// After any handler, sleep() ends early whatever SA_RESTART says, and a healthy program does not
/// expect that. So a call is made again, if that makes it end at the time when it would have.
void restart([[maybe_unused]] const SystemCall& call, [[maybe_unused]] ucontext_t& context) {
#if defined(__x86_64__)
  constexpr int instruction_bytes = 2;
  greg_t* const registers = context.uc_mcontext.gregs;
  const bool keeps_its_end =
      call.number == SYS_clock_nanosleep
          ? (registers[REG_RSI] & TIMER_ABSTIME) != 0 || registers[REG_RDX] == registers[REG_R10]
          : call.number == SYS_pause || call.number == SYS_pselect6 || call.number == SYS_select;
  if (keeps_its_end && registers[REG_RAX] == -EINTR &&
      static_cast<std::uint64_t>(registers[REG_RIP]) == call.next_instruction) {
    registers[REG_RAX] = call.number;
    registers[REG_RIP] -= instruction_bytes;
  }
#endif
}

/// faulthandler may crash on a thread that was interrupted at a bad moment. So it runs in a process
/// that shares our memory, while this thread waits, and whose end sends no signal.
void write_python_frames() {
  alignas(64) static std::array<std::byte, std::size_t{256} << 10U> stack;
  const auto write = [](void* /*argument*/) {
    for (const int crash : {SIGSEGV, SIGBUS}) std::signal(crash, [](int /*signal*/) { _exit(1); });
    handover.python.write(capture_signal);
    return 0;
  };
  const pid_t child = clone(write, std::to_address(stack.end()), CLONE_VM | CLONE_VFORK, nullptr);
  if (child > 0) waitpid(child, nullptr, __WCLONE);
}

void on_capture_signal(int /*signal*/, siginfo_t* /*info*/, void* context) {
  pid_t own = gettid();
  if (!handover.thread.compare_exchange_strong(own, 0)) return;
  const int error = errno;
  const int depth = backtrace(handover.frames.data(), static_cast<int>(handover.frames.size()));
  if (handover.python.pipe >= 0 && !handover.is_entering_python()) write_python_frames();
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
bool interrupt(pid_t thread) {
  struct sigaction ours{};
  ours.sa_sigaction = on_capture_signal;
  ours.sa_flags = SA_SIGINFO | SA_RESTART;
  struct sigaction earlier{};
  sigaction(capture_signal, &ours, &earlier);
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
  handover.python = immortal<Guarded<PythonFrames>>().load();
  static_cast<void>(read_all(handover.python.pipe));

  bool is_done = interrupt(thread);
  for (int tries = 1; is_done && handover.is_entering_python() && tries < most_tries; ++tries)
    is_done = interrupt(thread);
  if (!is_done) {
    return {
        .problem = fmt::format(
            "its thread takes no signal: it blocks SIGURG, or waits for a disk or a driver. The "
            "kernel has it in {}",
            in_quotes(trimmed(thread_file(thread, "wchan"))))};
  }
  Capture capture{.python = read_all(handover.python.pipe)};
  for (int frame = frames_of_handler; frame < handover.depth; ++frame) {
    // The outer ones are return addresses, which may be past the end of their function.
    capture.addresses.push_back(handover.address(frame) - (frame > frames_of_handler ? 1 : 0));
  }
  return capture;
}

void prepare_captures() { backtrace(handover.frames.data(), 1); }

void read_python_frames_from(int pipe) {
  // It is kept, since some frameworks reset every signal's handler.
  struct sigaction current{};
  sigaction(capture_signal, nullptr, &current);
  const void* const loop = dlsym(RTLD_DEFAULT, "_PyEval_EvalFrameDefault");
  immortal<Guarded<PythonFrames>>().store(
      {pipe, current.sa_handler, reinterpret_cast<std::uintptr_t>(loop)});
}

}  // namespace distinit::detail
