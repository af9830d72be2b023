#pragma once

#include <cerrno>
#include <csignal>

namespace distinit::detail {

/// While it lives, a write of this thread that passes `ulimit -f` fails with EFBIG, which can be
/// reported, where SIGXFSZ would kill the process. The program's handling of that signal stays.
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
