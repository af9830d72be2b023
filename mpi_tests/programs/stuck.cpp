// stuck HOW RANK [distinit's flags]: a few steps, in which RANK, or all, is held up in some way.

#include <fmt/format.h>
#include <unistd.h>

#include <csignal>
#include <ctime>
#include <distinit/distinit.hpp>
#include <thread>

namespace {

using namespace std::chrono_literals;

constexpr int held_seconds = 7;

/// A signal handler would end this early.
void wait_for_disk() {
  if (sleep(held_seconds) != 0) fmt::print("woken early\n");
}

/// The loop stays out of ThreadSanitizer's runtime, from which no stack can be unwound.
[[gnu::no_sanitize("thread")]] void search_in_vain() {
  const std::time_t end = std::time(nullptr) + held_seconds + 1;
  while (std::time(nullptr) < end) {
    for (volatile int turn = 0; turn < 100'000'000;) turn = turn + 1;
  }
}

/// distinit asks a running thread for its stack with this signal.
void block_sigurg() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGURG);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

void hold_up(std::string_view how) {
  if (how == "blocking") block_sigurg();
  if (how == "stopped") std::raise(SIGSTOP);
  if (how == "spinning" || how == "blocking") return search_in_vain();
  wait_for_disk();
}

/// For longer than two periods of the straggler detection.
void straggle(const distinit::Context& dist, std::string_view how, bool is_slow) {
  // With "uneven", one rank has twice the others' leaves, and takes twice as long.
  const bool is_late = how == "uneven" ? leaves_of(dist, dist.size() + 1).size() == 2
                                       : is_slow && how == "straggling";
  for (int step = 0; step < 220; ++step) {
    std::this_thread::sleep_for(is_late ? 100ms : 50ms);
    if (is_slow && how == "saving" && step % 80 == 79) std::this_thread::sleep_for(6s);
    barrier(dist);
  }
}

void stop_at_signal(const distinit::Context& dist, bool is_signalled) {
  int step = 0;
  for (; step < 5 && !should_stop(dist); ++step) {
    if (step == 2 && is_signalled) std::raise(SIGUSR1);
  }
  fmt::print("{} steps, {}\n", step, should_stop(dist));
}

void run(const distinit::Context& dist, std::string_view how, bool is_victim) {
  if (how == "signalled") return stop_at_signal(dist, is_victim);
  if (how == "straggling" || how == "uneven" || how == "saving")
    return straggle(dist, how, is_victim);
#ifdef __SANITIZE_THREAD__
  // ThreadSanitizer delays a signal's handler, and by then the stack no longer fits the registers
  // that the handler gets. A rank that waits in distinit gives its stack without the signal too.
  if (!is_victim) block_sigurg();
#endif
  barrier(dist, "first");
  if (is_victim && how == "on-a-thread") {
    std::jthread([&] {
      barrier(dist, "second");
      wait_for_disk();
    }).join();
  } else {
    barrier(dist, "second");
    if (is_victim) hold_up(how);
  }
  if (how != "last") barrier(dist, "third");
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): distinit reports it.
  const distinit::Flags flags(argc, argv);
  if (argc != 3) return 2;
  const auto& dist = distinit::dist_init(flags, {.seed = 1});
  const std::string_view victim = argv[2];
  run(dist, argv[1], victim == "all" || victim == std::to_string(dist.rank()));
}
