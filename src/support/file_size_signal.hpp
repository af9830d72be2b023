#pragma once

#include <cerrno>
#include <csignal>

namespace distinit::detail {

/// Blocks SIGXFSZ on this thread for a scope. A write that exceeds `ulimit -f` then fails with
/// EFBIG, which can be reported, instead of killing the process. The destructor discards a pending
/// signal, and the program's own signal handlers are not touched.
class FileSizeSignalGuard {
 public:
  FileSizeSignalGuard() {
    sigemptyset(&signal_);
    sigaddset(&signal_, SIGXFSZ);
    sigset_t earlier;
    pthread_sigmask(SIG_BLOCK, &signal_, &earlier);
    was_blocked_ = sigismember(&earlier, SIGXFSZ) == 1;
  }
  FileSizeSignalGuard(const FileSizeSignalGuard&) = delete;
  FileSizeSignalGuard& operator=(const FileSizeSignalGuard&) = delete;

  ~FileSizeSignalGuard() {
    if (was_blocked_) return;
    const int error = errno;
    constexpr timespec at_once{};
    sigtimedwait(&signal_, nullptr, &at_once);
    pthread_sigmask(SIG_UNBLOCK, &signal_, nullptr);
    errno = error;
  }

 private:
  sigset_t signal_{};
  bool was_blocked_ = false;
};

}  // namespace distinit::detail
