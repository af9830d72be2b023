#include "launch/launcher_parent.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <distinit/log.hpp>
#include <future>
#include <utility>

#include "facts/processes.hpp"
#include "launch/banner_filter.hpp"
#include "support/fail.hpp"

namespace distinit::cli {
namespace {

/// A healthy launcher collects a rank at once, and ends a job within a few seconds.
constexpr int seconds_to_collect_ranks = 10;
constexpr int seconds_to_end_job = 20;

/// Signals each rank's process group, which includes its workers. Returns whether there was a rank.
bool signal_local_ranks(pid_t launcher, int signal) {
  bool any = false;
  for (const pid_t child : detail::children_of_process(launcher)) {
    const std::string variables = detail::read_system_file(fmt::format("/proc/{}/environ", child));
    if (variables.find("OMPI_COMM_WORLD_RANK=") == std::string::npos) continue;
    any = kill(-child, signal) == 0 || any;
  }
  return any;
}

bool would_block(int descriptor) {
  pollfd output{.fd = descriptor, .events = POLLOUT, .revents = 0};
  return poll(&output, 1, 0) == 0;
}

bool is_running_child(const detail::ProcessStatus& status, pid_t launcher) {
  return status.parent == launcher && !status.is_zombie && !status.is_stopped;
}

/// Whether the launcher has nothing left to wait for, and yet does not collect its ended children.
/// `running_child` is kept between calls, which spares a healthy job the search through /proc.
bool neglects_ended_ranks(pid_t launcher, pid_t& running_child) {
  if (is_running_child(detail::status_of_process(running_child), launcher)) return false;
  // It may be waiting for a pager to take the job's output.
  if (would_block(STDOUT_FILENO) || would_block(STDERR_FILENO)) return false;
  if (detail::status_of_process(launcher).is_stopped) return false;
  bool has_zombie = false;
  for (const pid_t child : detail::children_of_process(launcher)) {
    const detail::ProcessStatus status = detail::status_of_process(child);
    if (is_running_child(status, launcher)) {
      running_child = child;
      return false;
    }
    has_zombie = has_zombie || status.is_zombie;
  }
  return has_zombie;
}

[[noreturn]] void kill_stuck_launcher(pid_t launcher, std::string_view symptom) {
  signal_local_ranks(launcher, SIGKILL);
  kill(launcher, SIGKILL);
  if (!would_block(STDERR_FILENO)) {
    log(LogLevel::error,
        fmt::format("MPI's launcher was killed, since it {}. Check that TMPDIR has free space, and "
                    "that no rank is left on other hosts",
                    symptom));
  }
  std::_Exit(1);
}

/// Passes signals on, and remembers whether one has told the launcher to end the job.
class SignalRelay {
 public:
  explicit SignalRelay(pid_t launcher) : launcher_(launcher) {}

  void pass_on(const siginfo_t& info) {
    const int signal = info.si_signo;
    // The launcher passes SIGUSR1 and SIGUSR2 on by itself. The first other signal goes straight to
    // the ranks, so that they can save. A second one goes to the launcher, which then kills them.
    const bool ends_job = signal != SIGUSR1 && signal != SIGUSR2;
    // Ctrl-C has reached the launcher too, but a hang-up goes to the session's leader alone.
    const bool is_from_terminal =
        info.si_code == SI_KERNEL && signal != SIGHUP && getpgid(launcher_) == getpgrp();
    if (!is_from_terminal) {
      const bool is_for_ranks = ends_job && !std::exchange(has_asked_ranks_, true);
      if (is_for_ranks && signal_local_ranks(launcher_, signal)) return;
      kill(launcher_, signal);
    }
    is_ending_job_ = is_ending_job_ || ends_job;
  }

  [[nodiscard]] bool is_ending_job() const { return is_ending_job_; }

 private:
  pid_t launcher_;
  bool has_asked_ranks_ = false;
  bool is_ending_job_ = false;
};

/// Copies the launcher's stderr to ours, without its banners. A thread does that, since a pager may
/// block the writes while signals arrive.
class StderrRelay {
 public:
  explicit StderrRelay(int source)
      : copying_(std::async(std::launch::async, [this, source] { copy_from(source); })) {}

  /// Call it once the launcher has exited. Returns whether all its output has been written.
  bool finish_within(std::chrono::milliseconds time) {
    has_launcher_exited_ = true;
    return copying_.wait_for(time) == std::future_status::ready;
  }

 private:
  void copy_from(int source) const {
    constexpr int patience_milliseconds = 100;
    BannerFilter banners;
    const auto show = [](const std::string& text) {
      std::fwrite(text.data(), 1, text.size(), stderr);
    };
    std::array<char, 65536> piece{};
    while (true) {
      // A process that the launcher has left behind may keep the pipe open.
      const bool is_last_look = has_launcher_exited_;
      pollfd input{.fd = source, .events = POLLIN, .revents = 0};
      if (poll(&input, 1, is_last_look ? 0 : patience_milliseconds) <= 0) {
        if (is_last_look) break;
        continue;
      }
      const ssize_t bytes = read(source, piece.data(), piece.size());
      if (bytes <= 0) break;
      show(banners.filter({piece.data(), static_cast<std::size_t>(bytes)}));
    }
    show(banners.flush());
  }

  std::atomic<bool> has_launcher_exited_ = false;
  std::future<void> copying_;
};

[[noreturn]] void exit_after_output(StderrRelay& output, const sigset_t& watched, int status) {
  // A signal ends the wait for a reader that does not take the output.
  constexpr timespec no_time{};
  while (!output.finish_within(std::chrono::seconds(1))) {
    const int signal = sigtimedwait(&watched, nullptr, &no_time);
    if (signal > 0 && signal != SIGCHLD) break;
  }
  std::_Exit(status);
}

[[noreturn]] void watch_until_exit(pid_t launcher, int its_stderr, const sigset_t& watched) {
  StderrRelay output(its_stderr);
  SignalRelay relay(launcher);
  // Counting the waits leaves out the time in which the whole job was suspended.
  constexpr timespec one_second{.tv_sec = 1, .tv_nsec = 0};
  int seconds_neglected = 0;
  int seconds_ending = 0;
  pid_t running_child = 0;
  for (int status = 0;;) {
    if (waitpid(launcher, &status, WNOHANG) == launcher)
      exit_after_output(output, watched, detail::exit_status_of(status));
    if (seconds_neglected >= seconds_to_collect_ranks)
      kill_stuck_launcher(launcher, "did not notice that its ranks had ended");
    if (seconds_ending >= seconds_to_end_job)
      kill_stuck_launcher(launcher, "did not end the job at a signal");

    siginfo_t info{};
    if (const int signal = sigtimedwait(&watched, &info, &one_second); signal > 0) {
      if (signal != SIGCHLD) relay.pass_on(info);
      continue;
    }
    seconds_neglected = neglects_ended_ranks(launcher, running_child) ? seconds_neglected + 1 : 0;
    if (relay.is_ending_job()) ++seconds_ending;
  }
}

}  // namespace

void fork_launcher_parent() {
  sigset_t watched;
  sigemptyset(&watched);
  std::signal(SIGCHLD, SIG_DFL);
  for (const int signal : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2}) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (signal != SIGHUP || action.sa_handler != SIG_IGN) sigaddset(&watched, signal);  // nohup
  }
  sigprocmask(SIG_BLOCK, &watched, nullptr);
  std::array<int, 2> pipe_ends{};
  const pid_t child = pipe2(pipe_ends.data(), O_CLOEXEC) == 0 ? fork() : -1;
  if (child < 0)
    detail::fail(ErrorKind::system, "cannot start the launcher: {}", detail::system_message(errno));
  if (child > 0) {
    close(pipe_ends[1]);
    // A reader such as `tee` may end at the same signal at which the ranks begin to save.
    std::signal(SIGPIPE, SIG_IGN);
    watch_until_exit(child, pipe_ends[0], watched);
  }
  dup2(pipe_ends[1], STDERR_FILENO);
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  // The launcher gets its own process group, so that a signal to ours does not reach it. It must
  // stay in ours if it reads from the terminal.
  if (isatty(STDIN_FILENO) == 0) setpgid(0, 0);
}

}  // namespace distinit::cli
