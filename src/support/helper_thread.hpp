#pragma once

#include <pthread.h>

#include <csignal>
#include <functional>
#include <future>
#include <semaphore>
#include <thread>
#include <utility>

namespace distinit::detail {

/// First in each thread of ours: the program's signal handlers expect its own threads.
inline void begin_helper_thread() {
  sigset_t all_signals;
  sigfillset(&all_signals);
  pthread_sigmask(SIG_BLOCK, &all_signals, nullptr);
  pthread_setname_np(pthread_self(), "distinit");
}

/// Starts a call that may never return, such as one that needs a lock of a stuck thread. The caller
/// can give up on the future, so `call` must own whatever it uses.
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

/// Makes calls for a library that keeps its state by thread. It serves one caller at a time, and is
/// never destroyed: that state must last as long as the library does.
class ProxyThread {
 public:
  ProxyThread() { std::thread(&ProxyThread::serve, this).detach(); }
  ~ProxyThread() = delete;

  /// Returns when `call` has, and throws what it threw.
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
