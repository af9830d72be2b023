#pragma once

#include <pthread.h>

#include <csignal>
#include <functional>
#include <future>
#include <semaphore>
#include <thread>
#include <utility>

namespace distinit::detail {

/// Call this first in a thread that distinit starts. It blocks all signals, because the program's
/// signal handlers expect to run on the program's own threads.
inline void begin_helper_thread() {
  sigset_t all_signals;
  sigfillset(&all_signals);
  pthread_sigmask(SIG_BLOCK, &all_signals, nullptr);
  pthread_setname_np(pthread_self(), "distinit");
}

/// Runs `call` on a detached thread. Use it for a call that may never return, such as one that
/// needs a lock which a stuck thread holds. The caller may abandon the future, so `call` must own
/// whatever it uses.
template <class Call>
[[nodiscard]] auto start_detached(Call call) {
  std::packaged_task<decltype(call())()> task(std::move(call));
  auto result = task.get_future();
  std::thread([task = std::move(task)]() mutable {
    begin_helper_thread();
    task();
  }).detach();
  return result;
}

/// One thread that makes all calls into a library which keeps thread-local state, as some versions
/// of NCCL do. It serves one caller at a time. It is never destroyed, because that state must last
/// as long as the library does.
class ProxyThread {
 public:
  ProxyThread() { std::thread(&ProxyThread::serve, this).detach(); }
  ~ProxyThread() = delete;

  /// Runs `call` on the thread, waits for it, and rethrows its exception.
  void run(const std::function<void()>& call) {
    next_ = std::packaged_task<void()>(call);
    std::future<void> done = next_.get_future();
    asked_.release();
    done.get();
  }

 private:
  [[noreturn]] void serve() {
    begin_helper_thread();
    for (;;) {
      asked_.acquire();
      std::exchange(next_, {})();
    }
  }

  std::packaged_task<void()> next_;
  std::binary_semaphore asked_{0};
};

}  // namespace distinit::detail
