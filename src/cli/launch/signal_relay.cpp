#include "cli/launch/signal_relay.hpp"

#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <utility>

#include "facts/processes.hpp"
#include "support/fail.hpp"

namespace distinit::cli {
namespace {

/// Each rank leads a process group, which has its workers too. Returns whether there was any.
bool signal_local_ranks(pid_t launcher, int signal) {
  bool any = false;
  for (const pid_t child : detail::children_of_process(launcher)) {
    const std::string variables = detail::read_system_file(fmt::format("/proc/{}/environ", child));
    if (variables.find("OMPI_COMM_WORLD_RANK=") == std::string::npos) continue;
    any = kill(-child, signal) == 0 || any;
  }
  return any;
}

[[noreturn]] void relay_until_exit(pid_t launcher, const sigset_t& watched) {
  bool has_asked_ranks = false;
  for (int status = 0;;) {
    if (waitpid(launcher, &status, WNOHANG) == launcher) std::_Exit(detail::exit_status_of(status));
    siginfo_t info{};
    const int signal = sigwaitinfo(&watched, &info);
    // Ctrl-C has reached the launcher too, but a hang-up goes to the session's leader alone.
    const bool is_from_terminal =
        info.si_code == SI_KERNEL && signal != SIGHUP && getpgid(launcher) == getpgrp();
    if (signal < 0 || signal == SIGCHLD || is_from_terminal) continue;
    // The launcher passes on the user's two itself. Only it can end ranks that ignore the others.
    const bool is_for_ranks =
        signal != SIGUSR1 && signal != SIGUSR2 && !std::exchange(has_asked_ranks, true);
    if (!is_for_ranks || !signal_local_ranks(launcher, signal)) kill(launcher, signal);
  }
}

}  // namespace

void fork_signal_relay() {
  sigset_t watched;
  sigemptyset(&watched);
  std::signal(SIGCHLD, SIG_DFL);
  for (const int signal : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2}) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (signal != SIGHUP || action.sa_handler != SIG_IGN) sigaddset(&watched, signal);  // nohup
  }
  sigprocmask(SIG_BLOCK, &watched, nullptr);
  const pid_t child = fork();
  if (child < 0)
    detail::fail(ErrorKind::system, "cannot start the launcher: {}", detail::system_message(errno));
  if (child > 0) relay_until_exit(child, watched);
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  // A signal to our whole process group must not reach it, unless it needs the terminal for input.
  if (isatty(STDIN_FILENO) == 0) setpgid(0, 0);
}

}  // namespace distinit::cli
