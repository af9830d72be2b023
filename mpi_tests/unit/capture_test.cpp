#include "watch/capture.hpp"

#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <functional>
#include <thread>

#include "support/catch.hpp"
#include "support/clock.hpp"

namespace distinit::test {
namespace {

/// Counts the system calls that `look` cuts short, in a thread that keeps changing between
/// computing and waiting. A look that saw the thread run would often find it waiting a moment
/// later.
int interrupted_calls(const std::function<void(pid_t)>& look) {
  std::atomic<pid_t> worker_id = 0;
  std::atomic<int> interrupted = 0;
  std::jthread worker([&](const std::stop_token& stop) {
    worker_id = gettid();
    worker_id.notify_one();
    for (int round = 0; !stop.stop_requested(); ++round) {
      const auto end = detail::Clock::now() + std::chrono::microseconds(50 << (round % 8));
      while (detail::Clock::now() < end) {
      }
      const timespec moment{.tv_sec = 0, .tv_nsec = 20'000};
      if (ppoll(nullptr, 0, &moment, nullptr) != 0) ++interrupted;
    }
  });
  worker_id.wait(0);
  for (int looks = 0; looks < 300 && interrupted == 0; ++looks) look(worker_id);
  worker.request_stop();
  worker.join();
  return interrupted;
}

void capture(pid_t thread) { static_cast<void>(detail::capture_thread(thread)); }

void send_signals(pid_t thread) {
  for (int i = 0; i < 100; ++i) {
    tgkill(getpid(), thread, SIGUSR1);
    usleep(10);
  }
}

TEST_CASE("a capture never interrupts a system call, as a plain signal does") {
  CHECK(interrupted_calls(capture) == 0);

  std::signal(SIGUSR1, [](int /*signal*/) {});
  CHECK(interrupted_calls(send_signals) > 0);
  std::signal(SIGUSR1, SIG_DFL);
}

}  // namespace
}  // namespace distinit::test
