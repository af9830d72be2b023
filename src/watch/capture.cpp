// Copies the registers and the stack of another thread, to show where a stuck rank is. It must not
// interrupt a system call. So a sleeping thread is read through /proc, and a running thread copies
// its own stack into a `Sample`, from a hook or from the signal handler of a CPU-time timer.

#include "watch/capture.hpp"

#include <fmt/format.h>
#include <sys/uio.h>
#include <sys/utsname.h>
#include <ucontext.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <bit>
#include <cerrno>
#include <csignal>
#include <ctime>
#include <optional>
#include <span>
#include <sstream>
#include <thread>

#include "collective/activity.hpp"
#include "facts/files.hpp"
#include "support/clock.hpp"
#include "support/immortal.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

using namespace std::chrono_literals;

constexpr auto time_to_capture = 1s;
constexpr std::size_t most_stack_bytes = std::size_t{1} << 20U;
/// SIGURG is ignored by default, so a signal that arrives late does no harm.
constexpr int capture_signal = SIGURG;

// Older kernels raise the signal of a CPU timer in the clock's interrupt, which may come during a
// system call. Newer ones have POSIX_CPU_TIMERS_TASK_WORK.
#if defined(__x86_64__)
constexpr std::pair first_kernel_with_safe_timers{5, 10};
/// A function may keep data this far below the stack pointer.
constexpr std::uint64_t red_zone_bytes = 128;

std::uint64_t stack_pointer_in(const mcontext_t& context) { return context.gregs[REG_RSP]; }

Capture registers_in(const mcontext_t& context) {
  Capture capture{.program_counter = static_cast<std::uint64_t>(context.gregs[REG_RIP])};
  for (int number = 0;
       const int index : {REG_RAX, REG_RDX, REG_RCX, REG_RBX, REG_RSI, REG_RDI, REG_RBP, REG_RSP,
                          REG_R8, REG_R9, REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15}) {
    capture.registers[number++] = context.gregs[index];
  }
  return capture;
}
#else
constexpr std::pair first_kernel_with_safe_timers{5, 16};
constexpr std::uint64_t red_zone_bytes = 0;

std::uint64_t stack_pointer_in(const mcontext_t& context) { return context.sp; }

Capture registers_in(const mcontext_t& context) {
  Capture capture{.program_counter = context.pc,
                  .registers = {{stack_pointer_register, context.sp}}};
  for (int number = 0; const std::uint64_t value : context.regs)
    capture.registers[number++] = value;
  return capture;
}
#endif

std::string thread_file(pid_t thread, std::string_view name) {
  return read_system_file(fmt::format("/proc/self/task/{}/{}", thread, name));
}

/// Returns the number of bytes copied. The kernel stops at the end of the stack, where `memcpy`
/// would crash.
std::size_t copy_stack(std::uint64_t address, std::span<std::byte> copy) {
  const iovec to{copy.data(), copy.size()};
  const iovec from{std::bit_cast<void*>(address), copy.size()};
  return std::max<ssize_t>(0, process_vm_readv(getpid(), &to, 1, &from, 1, 0));
}

/// Returns nothing if the thread is running, or has moved on during the copy.
std::optional<Capture> capture_if_asleep(pid_t thread) {
  // The file holds "running", or else the system call, its arguments, the stack pointer and the
  // program counter.
  const std::string state = thread_file(thread, "syscall");
  const std::vector<std::string_view> fields = split(state, ' ');
  if (fields.size() < 3) return std::nullopt;
  const auto from_end = [&](int place) {
    return std::stoull(std::string(fields.end()[-place]), nullptr, 16);
  };
  Capture capture{.program_counter = from_end(1),
                  .registers = {{stack_pointer_register, from_end(2)}},
                  .stack = std::vector<std::byte>(most_stack_bytes),
                  .stack_address = from_end(2) - red_zone_bytes};
  capture.stack.resize(copy_stack(capture.stack_address, capture.stack));
  if (thread_file(thread, "syscall") != state) return std::nullopt;
  return capture;
}

/// The context and stack that a running thread copies of itself. There is one static instance,
/// since the thread may still be writing after the requester has given up.
struct Sample {
  /// The thread that should take the sample. It claims the request by setting this to 0.
  std::atomic<pid_t> wanted_thread = 0;
  std::atomic<bool> is_complete = true;
  mcontext_t context{};
  std::size_t stack_bytes = 0;
  std::array<std::byte, most_stack_bytes> stack{};
};

Sample& latest_sample() { return immortal<Sample>(); }

/// This function is safe to call in a signal handler.
void take_sample_if_wanted(const ucontext_t& context) {
  Sample& sample = latest_sample();
  pid_t own_thread = gettid();
  if (!sample.wanted_thread.compare_exchange_strong(own_thread, 0)) return;
  const int error = errno;
  sample.context = context.uc_mcontext;
  sample.stack_bytes = copy_stack(stack_pointer_in(sample.context) - red_zone_bytes, sample.stack);
  errno = error;
  sample.is_complete = true;
}

void on_timer(int /*signal*/, siginfo_t* /*info*/, void* context) {
  take_sample_if_wanted(*static_cast<const ucontext_t*>(context));
}

void on_waiting() {
  ucontext_t context{};
  getcontext(&context);
  take_sample_if_wanted(context);
}

/// Requests a sample from `thread` for a scope. A thread that waits in distinit answers through a
/// hook. It yields its CPU all the time, so on a crowded host a timer would seldom find it running.
class SampleRequest {
 public:
  explicit SampleRequest(pid_t thread) {
    latest_sample().is_complete = false;
    latest_sample().wanted_thread = thread;
    waiting_hook = on_waiting;
  }
  SampleRequest(const SampleRequest&) = delete;
  SampleRequest& operator=(const SampleRequest&) = delete;

  ~SampleRequest() {
    waiting_hook = nullptr;
    if (latest_sample().wanted_thread.exchange(0) != 0) latest_sample().is_complete = true;
  }
};

/// Arms a timer for a scope, which makes `thread` take the sample once it has run for a moment.
class SampleTimer {
 public:
  explicit SampleTimer(pid_t thread) {
    struct sigaction ours{};
    ours.sa_sigaction = on_timer;
    ours.sa_flags = SA_SIGINFO | SA_RESTART;
    sigaction(capture_signal, &ours, &earlier_);

    sigevent event{};
    event.sigev_notify = SIGEV_THREAD_ID;
    event.sigev_signo = capture_signal;
    event._sigev_un._tid = thread;
    // This is the clock id that pthread_getcpuclockid() returns. That function would crash if the
    // thread has ended.
    const auto cpu_clock = static_cast<clockid_t>((~static_cast<unsigned>(thread) << 3U) | 6U);
    const itimerspec once{.it_interval = {}, .it_value = {.tv_sec = 0, .tv_nsec = 100'000}};
    if (timer_t timer = nullptr; timer_create(cpu_clock, &event, &timer) == 0) {
      timer_ = timer;
      timer_settime(timer, 0, &once, nullptr);
    }
  }
  SampleTimer(const SampleTimer&) = delete;
  SampleTimer& operator=(const SampleTimer&) = delete;

  ~SampleTimer() {
    if (timer_) timer_delete(*timer_);
    // The program may have installed a handler of its own meanwhile.
    struct sigaction current{};
    sigaction(capture_signal, nullptr, &current);
    if (current.sa_sigaction == on_timer) sigaction(capture_signal, &earlier_, nullptr);
  }

 private:
  struct sigaction earlier_{};
  std::optional<timer_t> timer_;
};

Capture capture_from(const Sample& sample) {
  Capture capture = registers_in(sample.context);
  capture.stack_address = stack_pointer_in(sample.context) - red_zone_bytes;
  capture.stack.assign(sample.stack.begin(), sample.stack.begin() + sample.stack_bytes);
  return capture;
}

std::pair<int, int> kernel_version() {
  utsname system{};
  uname(&system);
  std::pair version{0, 0};
  char dot = 0;
  std::istringstream(system.release) >> version.first >> dot >> version.second;
  return version;
}

bool blocks_capture_signal(pid_t thread) {
  constexpr std::string_view key = "SigBlk:";
  const std::string status = thread_file(thread, "status");
  const std::size_t at = status.find(key);
  return at == std::string::npos ||
         ((std::stoull(status.substr(at + key.size()), nullptr, 16) >> (capture_signal - 1U)) &
          1U) != 0;
}

/// Returns "" if a timer can interrupt the thread without harm.
std::string why_timer_is_unsafe(pid_t thread) {
  if (kernel_version() < first_kernel_with_safe_timers) {
    return fmt::format("Linux before {}.{} cannot interrupt it safely",
                       first_kernel_with_safe_timers.first, first_kernel_with_safe_timers.second);
  }
  struct sigaction current{};
  sigaction(capture_signal, nullptr, &current);
  if (current.sa_handler != SIG_DFL || blocks_capture_signal(thread))
    return "it handles or blocks SIGURG";
  return "";
}

}  // namespace

Capture capture_thread(pid_t thread) {
  if (thread_file(thread, "stat").empty()) return {.problem = "its thread has ended"};
  const std::string no_timer_reason = why_timer_is_unsafe(thread);
  std::optional<SampleRequest> request;
  std::optional<SampleTimer> timer;
  for (const auto end = Clock::now() + time_to_capture; Clock::now() < end;) {
    if (std::optional<Capture> capture = capture_if_asleep(thread)) return *std::move(capture);
    if (!request && !latest_sample().is_complete) break;
    if (!request) request.emplace(thread);
    if (!timer && no_timer_reason.empty()) timer.emplace(thread);
    std::this_thread::sleep_for(1ms);
    if (latest_sample().is_complete) return capture_from(latest_sample());
  }
  return {.problem = fmt::format("no C++ frames: its thread is running, and {}",
                                 no_timer_reason.empty()
                                     ? "is busy in the kernel or gets too little CPU time"
                                     : no_timer_reason)};
}

}  // namespace distinit::detail
