// Lets a job stop cleanly when a scheduler preempts it. A signal handler records the signal, and
// the collective `should_stop` tells all ranks of it at the same step.

#include "runtime/stop_signals.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <distinit/collectives.hpp>

#include "collective/job.hpp"
#include "options/values.hpp"
#include "reduce/reduction.hpp"
#include "support/log.hpp"

namespace distinit {
namespace detail {
namespace {

std::atomic<int> caught_signal = 0;
std::atomic<pid_t> rank_process = 0;

/// Each signal's action before our handler replaced it.
std::array<struct sigaction, NSIG> earlier_actions{};

void on_stop_signal(int signal, siginfo_t* info, void* context) {
  caught_signal = signal;
  // Launchers also signal a rank's workers, which must survive until its last step ends. So a
  // worker takes the earlier action only if the signal came from the rank or from the worker's
  // parent.
  if (getpid() == rank_process || (info->si_pid != rank_process && info->si_pid != getppid()))
    return;
  const struct sigaction& earlier = earlier_actions.at(signal);
  if ((earlier.sa_flags & SA_SIGINFO) != 0) return earlier.sa_sigaction(signal, info, context);
  sigaction(signal, &earlier, nullptr);
  std::raise(signal);
}

bool is_caught(int signal) {
  struct sigaction current{};
  sigaction(signal, nullptr, &current);
  return current.sa_sigaction == on_stop_signal;
}

/// Returns why `should_stop` may miss a signal, or "" if it cannot.
std::string stop_problem(const Job& job) {
  if (!job.options.stop_signals) {
    if (is_caught(SIGTERM)) return "";
    return "should_stop() is always false, since the option stop_signals is unset; set it to "
           "TERM,USR1";
  }
  for (const int signal : parse_signals(*job.options.stop_signals).value_or(Signals()).numbers) {
    if (is_caught(signal)) continue;
    return fmt::format(
        "should_stop() cannot see SIG{}, since another handler has replaced distinit's; install "
        "that one before dist_init(), or leave the signal out of stop_signals",
        name_of_signal(signal));
  }
  return "";
}

struct StopState {
  std::atomic<bool> has_warned = false;
  std::atomic<bool> has_announced = false;
};

}  // namespace

StopSignals::StopSignals(std::string_view list, pid_t rank) {
  rank_process = rank;
  struct sigaction ours{};
  ours.sa_sigaction = on_stop_signal;
  ours.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int signal : parse_signals(list).value_or(Signals()).numbers) {
    if (is_caught(signal)) continue;
    sigaction(signal, &ours, &earlier_actions.at(signal));
    taken_.push_back(signal);
  }
}

StopSignals::~StopSignals() {
  // A job that is stopping is often signalled again, so it keeps the handlers.
  if (caught_signal != 0) return;
  for (const int signal : taken_) sigaction(signal, &earlier_actions.at(signal), nullptr);
}

bool has_caught_stop_signal() noexcept { return caught_signal != 0; }

}  // namespace detail

bool should_stop(const Group& group, Label label) {
  using namespace detail;
  Channel& channel = channel_of(group);
  auto& state = group.job().attachments.get<StopState>();
  if (group.rank() == 0 && !state.has_warned) {
    const std::string problem = stop_problem(group.job());
    if (!problem.empty() && !state.has_warned.exchange(true)) log_alert(problem);
  }

  // Each rank encodes its rank and its signal in one value. The minimum then gives the lowest
  // rank that has caught a signal, or the signal 0 if no rank has.
  constexpr std::int64_t signals = 256;
  const int own_signal = caught_signal;
  std::array first{(own_signal != 0 ? group.rank() : group.size()) * signals + own_signal};
  channel.agree({.kind = "should_stop", .label = label}, std::as_writable_bytes(std::span(first)),
                Reduction(DType::int64, Op::min).combine());
  const auto signal = static_cast<int>(first[0] % signals);
  if (signal == 0) return false;

  caught_signal = signal;
  if (!state.has_announced.exchange(true) && group.rank() == 0) {
    const std::array rank{static_cast<int>(first[0] / signals)};
    log_notice(fmt::format("{} got SIG{}, so the job stops", channel.host_map().describe(rank),
                           name_of_signal(signal)));
  }
  return true;
}

}  // namespace distinit
