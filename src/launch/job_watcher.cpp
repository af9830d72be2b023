#include "launch/job_watcher.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <map>

#include "facts/processes.hpp"
#include "support/fail.hpp"

namespace distinit::cli {
namespace {

using WatchClock = std::chrono::steady_clock;

/// A launcher that has lost a host waits for it without end, even after all other ranks have gone.
constexpr std::chrono::seconds time_to_end_broken_job{8};
constexpr std::chrono::seconds time_for_expected_hosts{10};
constexpr std::chrono::seconds extra_time_for_other_hosts{1};
constexpr int poll_milliseconds = 50;

/// Runs `launch` in a new process, after `redirect` has set up its descriptors.
pid_t fork_launcher(const JobWatcher::Launch& launch, const std::function<void()>& redirect) {
  const pid_t child = fork();
  if (child < 0)
    detail::fail(ErrorKind::system, "cannot start the launcher: {}", detail::system_message(errno));
  if (child > 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  redirect();
  // A signal to our process group must reach it only once. It stays there if it reads the terminal.
  if (isatty(STDIN_FILENO) == 0) setpgid(0, 0);
  try {
    launch();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "distinit: error: %s\n", error.what());
  }
  _exit(2);
}

std::optional<int> status_if_ended(pid_t child) {
  int status = 0;
  if (waitpid(child, &status, WNOHANG) != child) return std::nullopt;
  return detail::exit_status_of(status);
}

/// Reads what is there without waiting for more.
std::string read_available(int descriptor) {
  std::array<char, 65536> piece{};
  const ssize_t bytes = read(descriptor, piece.data(), piece.size());
  return {piece.data(), static_cast<std::size_t>(std::max<ssize_t>(bytes, 0))};
}

void pass_on(const std::string& output) { std::fwrite(output.data(), 1, output.size(), stderr); }

}  // namespace

JobWatcher::JobWatcher() {
  sigset_t watched;
  sigemptyset(&watched);
  for (const int signal : {SIGCHLD, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2})
    sigaddset(&watched, signal);
  sigprocmask(SIG_BLOCK, &watched, nullptr);
  // The supervisor has blocked this one, unless it is ignored, as under nohup.
  sigaddset(&watched, SIGHUP);
  signals_ = signalfd(-1, &watched, SFD_NONBLOCK | SFD_CLOEXEC);
  if (signals_ < 0)
    detail::fail(ErrorKind::system, "cannot watch for signals: {}", detail::system_message(errno));
}

JobWatcher::~JobWatcher() { close(signals_); }

int JobWatcher::run(const Launch& launch, JobReport& report,
                    const std::function<void()>& on_first_step) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0)
    detail::fail(ErrorKind::system, "cannot make a pipe: {}", detail::system_message(errno));
  const int output = ends[0];
  fcntl(output, F_SETFL, O_NONBLOCK);
  const pid_t child = fork_launcher(launch, [&] { dup2(ends[1], STDERR_FILENO); });
  const auto relay_output = [&] {
    const bool has_trained = report.first_step.has_value();
    const std::string piece = read_available(output);
    pass_on(report.filter(piece));
    if (!has_trained && report.first_step) on_first_step();
    return !piece.empty();
  };

  std::optional<int> status;
  for (auto deadline = WatchClock::time_point::max(); !status && WatchClock::now() < deadline;) {
    std::array<pollfd, 2> sources{{{output, POLLIN, 0}, {signals_, POLLIN, 0}}};
    poll(sources.data(), sources.size(), poll_milliseconds);
    relay_output();
    take_signals(child);
    status = status_if_ended(child);
    if (report.is_broken) deadline = std::min(deadline, WatchClock::now() + time_to_end_broken_job);
  }
  supervisor_.kill_descendants();
  // What a launcher writes while it is killed says nothing about the job.
  while (status && relay_output()) {
  }
  pass_on(report.flush());
  for (const int end : ends) close(end);
  return status.value_or(1);
}

std::vector<bool> JobWatcher::probe(const std::vector<Probe>& probes) {
  const auto silence = [] {
    const int nowhere = open("/dev/null", O_RDWR);
    for (const int descriptor : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO})
      dup2(nowhere, descriptor);
  };
  std::map<pid_t, std::size_t> running;
  for (std::size_t index = 0; index < probes.size(); ++index)
    running[fork_launcher(probes[index].launch, silence)] = index;

  std::vector<bool> has_answered(probes.size());
  auto deadline = WatchClock::now() + time_for_expected_hosts;
  while (!running.empty() && WatchClock::now() < deadline && !was_interrupted_) {
    pollfd source{signals_, POLLIN, 0};
    poll(&source, 1, poll_milliseconds);
    take_signals(0);
    std::erase_if(running, [&](const auto& entry) {
      const std::optional<int> status = status_if_ended(entry.first);
      has_answered[entry.second] = status == 0;
      return status.has_value();
    });
    const auto is_expected = [&](const auto& entry) {
      return probes[entry.second].is_expected_to_answer;
    };
    if (std::ranges::none_of(running, is_expected))
      deadline = std::min(deadline, WatchClock::now() + extra_time_for_other_hosts);
  }
  supervisor_.kill_descendants();
  return has_answered;
}

void JobWatcher::take_signals(pid_t child) {
  for (signalfd_siginfo info{}; read(signals_, &info, sizeof info) == sizeof info;) {
    const int signal = static_cast<int>(info.ssi_signo);
    if (signal == SIGCHLD) continue;
    // Between two jobs, a request to save and stop has nothing to wait for.
    const bool is_for_ranks = (signal == SIGUSR1 || signal == SIGUSR2) && child != 0;
    (is_for_ranks ? has_user_signal_ : was_interrupted_) = true;
    // Ctrl-C has reached the child too, but a hang-up goes to the session's leader alone.
    const bool is_from_terminal = info.ssi_code == SI_KERNEL && signal != SIGHUP;
    const bool has_reached_child = is_from_terminal && getpgid(child) == getpgrp();
    if (child != 0 && !has_reached_child) kill(child, signal);
  }
}

}  // namespace distinit::cli
