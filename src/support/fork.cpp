#include "support/fork.hpp"

#include <pthread.h>

#include <atomic>

#include "support/fail.hpp"

namespace distinit::detail {
namespace {

/// Whether this process is a rank's child, such as a data loader's worker. Every collective checks
/// this flag, and comparing process ids would cost a system call.
std::atomic<bool> is_child = false;

}  // namespace

void install_fork_handler() { pthread_atfork(nullptr, nullptr, become_child_process); }

void become_child_process() noexcept { is_child = true; }

bool is_child_process() noexcept { return is_child; }

void refuse_in_child(std::string_view call) {
  if (!is_child) return;
  refuse_call(
      "{} was called in a child process, which is no part of the job; call it in the rank itself "
      "(in Python, under if __name__ == \"__main__\")",
      call);
}

}  // namespace distinit::detail
