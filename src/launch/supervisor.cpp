#include "launch/supervisor.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <optional>
#include <thread>

#include "facts/processes.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::cli {
namespace {

using SteadyClock = std::chrono::steady_clock;

/// How long a launcher gets to end its ranks. Only the launcher can reach those on other hosts.
constexpr Seconds shutdown_grace_period{10};

/// What ended a wait: the child's exit or a signal. Neither is set if the time ran out.
struct ChildEvent {
  std::optional<int> status{};
  int interruption = 0;
};

ChildEvent wait_for_child(pid_t child, const sigset_t& watched, Seconds limit) {
  const SteadyClock::time_point start = SteadyClock::now();
  for (;;) {
    if (int status = 0; waitpid(child, &status, WNOHANG) == child) {
      return {.status = detail::exit_status_of(status)};
    }
    if (limit > Seconds::zero() && SteadyClock::now() - start >= limit) return {};
    constexpr timespec poll_interval{.tv_sec = 0, .tv_nsec = 100'000'000};
    const int signal = sigtimedwait(&watched, nullptr, &poll_interval);
    if (signal > 0 && signal != SIGCHLD) return {.interruption = signal};
  }
}

}  // namespace

Supervisor::Supervisor() : inherited_children_(detail::children_of_process(getpid())) {
  // Launchers put ranks in sessions of their own. As a subreaper we inherit them when it dies.
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  std::signal(SIGCHLD, SIG_DFL);
  sigemptyset(&watched_);
  for (const int signal : {SIGCHLD, SIGINT, SIGTERM, SIGQUIT, SIGPIPE})
    sigaddset(&watched_, signal);
  struct sigaction on_hang_up{};
  sigaction(SIGHUP, nullptr, &on_hang_up);
  if (on_hang_up.sa_handler != SIG_IGN) sigaddset(&watched_, SIGHUP);  // Unless under nohup.
  sigprocmask(SIG_BLOCK, &watched_, &earlier_mask_);
}

Supervisor::~Supervisor() {
  prctl(PR_SET_CHILD_SUBREAPER, 0);
  sigprocmask(SIG_SETMASK, &earlier_mask_, nullptr);
}

ChildEnd Supervisor::run(const ChildCommand& command, const std::filesystem::path& log,
                         Seconds limit) {
  const SteadyClock::time_point begin = SteadyClock::now();
  const pid_t child = start(command, log);
  const ChildEvent event = wait_for_child(child, watched_, limit);
  int interruption = event.interruption;
  if (!event.status) {
    kill(child, SIGTERM);
    const ChildEvent next = wait_for_child(child, watched_, shutdown_grace_period);
    if (interruption == 0) interruption = next.interruption;
  }
  kill_descendants();
  if (interruption != 0) throw Interrupted(interruption);
  return {.status = event.status.value_or(128 + SIGTERM),
          .timed_out = !event.status,
          .took = SteadyClock::now() - begin};
}

pid_t Supervisor::start(ChildCommand command, const std::filesystem::path& log) const {
  std::vector<std::string> assignments;
  for (const auto& [name, value] : command.environment) {
    assignments.push_back(fmt::format("{}={}", name, value));
  }
  const int output = open(log.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  const pid_t child = output < 0 ? -1 : fork();
  if (child == 0) {
    // In its own session the launcher gets only one signal for Ctrl-C, from us. A second one makes
    // mpirun exit without killing its ranks.
    setsid();
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    sigprocmask(SIG_SETMASK, &earlier_mask_, nullptr);
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    const std::string& program = command.words.front();
    execvpe(program.c_str(), detail::pointers_to(command.words).data(),
            detail::pointers_to(assignments).data());
    dprintf(STDERR_FILENO, "cannot start %s: %s\n", program.c_str(),
            detail::system_message(errno).c_str());
    _exit(127);
  }
  const int error = errno;
  if (output >= 0) close(output);
  if (child < 0) {
    detail::fail(ErrorKind::system, "cannot start a run with the log {}: {}",
                 detail::in_quotes(log.string()), detail::system_message(error));
  }
  return child;
}

void Supervisor::kill_descendants() const {
  // When a child dies, its children are reparented to us. A child keeps its PID until we reap it,
  // so we cannot kill an unrelated process.
  // A child that waits for a dead disk or driver cannot be killed, and is left behind.
  const SteadyClock::time_point start = SteadyClock::now();
  for (bool any = true; any && SteadyClock::now() - start < shutdown_grace_period;) {
    any = false;
    for (const pid_t child : detail::children_of_process(getpid())) {
      if (inherited_children_.contains(child) || kill(child, SIGKILL) != 0) continue;
      waitpid(child, nullptr, WNOHANG);
      any = true;
    }
    if (any) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace distinit::cli
