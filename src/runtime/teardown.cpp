// Shuts a job down, whether a rank exits, calls MPI_Finalize or has an uncaught exception. Each
// path goes through `leave_job`, where the ranks meet for the last time. If they all arrive, MPI is
// finalized. Otherwise the rank exits without MPI_Finalize, which makes the launcher end the job.

#include "runtime/teardown.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <thread>

#include "runtime/deadline.hpp"
#include "runtime/startup.hpp"
#include "runtime/stop_signals.hpp"
#include "runtime/torch_launch.hpp"
#include "support/fail.hpp"
#include "support/helper_thread.hpp"
#include "support/job_events.hpp"
#include "support/log.hpp"
#include "transport/mpi.hpp"

namespace distinit {
namespace detail {
namespace {

using namespace std::chrono_literals;

std::atomic<bool> has_joined = false;
std::atomic<bool> has_begun_leaving = false;
std::atomic<bool> has_left_together = false;
std::atomic<bool> waits_for_interrupted_mpi = false;
std::terminate_handler earlier_terminate_handler = nullptr;

/// A forked child inherits the handlers below, and must leave the job alone.
bool is_in_job() { return has_joined && !is_child_process(); }

/// For a rank that exits from a signal handler which interrupted MPI. MPI often still works then,
/// so the rank tries to leave with the others. But MPI may also hold a lock, so this sets a time
/// limit.
void limit_wait_for_interrupted_mpi(const std::string& reason) {
  waits_for_interrupted_mpi = true;
  static_cast<void>(start_detached([reason] {
    constexpr auto patience = 10s;
    std::this_thread::sleep_for(patience);
    if (!waits_for_interrupted_mpi) return;
    end_stuck_process(with_own_name(
        fmt::format("{} in a signal handler that interrupted MPI, and the job has not ended within "
                    "{} s; have the handler set a flag, or use stop_signals",
                    reason, patience.count())));
  }));
}

/// Meets the other ranks for the last time. Returns false if there is no job to leave any more.
bool leave_job(const ExitInfo& exit) {
  if (!is_in_job() || has_begun_leaving.exchange(true)) return false;
  // Whatever happens to the job now, this rank's output should be seen.
  std::fflush(nullptr);
  if (InMpiCall::is_marked) limit_wait_for_interrupted_mpi(exit.reason);
  const bool follows_a_fault = the_job().progress->has_failed();
  const bool together = the_job().leave(exit);
  leave_torch_launch(together);
  if (const std::string error = exit.error + exit.shared_error; !error.empty())
    report_event(event::failed, error);
  if (!together) {
    report_event(event::broken);
    // The launcher kills all ranks when the first ends. Let the message reach it, and the other
    // ranks see the fault. PyTorch's launchers show only the error of the rank that ends first, so
    // there the rank that has caused the fault gets a head start.
    std::this_thread::sleep_for(follows_a_fault && is_torch_launch() ? 1500ms : 500ms);
    remove_mpi_segments();
  }
  has_left_together = together;
  return true;
}

/// MPI_Finalize waits for the launcher, and for every rank once more.
void finalize_mpi_within(Seconds timeout) {
  const DeadlineThread thread([timeout](DeadlineThread& deadline) {
    const Seconds limit = std::max<Seconds>(timeout, 10s);
    if (timeout == 0s || !deadline.sleep_until(limit)) return;
    end_stuck_process(with_own_name(fmt::format(
        "MPI_Finalize has not returned after {:g} s. Another rank or the launcher is stopped or "
        "stuck; if it is only slow to exit, raise collective_timeout",
        limit.count())));
  });
  finalize_mpi();
}

/// After a fault MPI_Finalize would wait for the missing rank for ever. Ending without it makes the
/// launcher stop the job.
void finalize_own_mpi() {
  if (is_in_job() && has_left_together && the_job().started_mpi && is_mpi_running())
    finalize_mpi_within(*the_job().options.collective_timeout);
  waits_for_interrupted_mpi = false;
}

void leave_at_exit(int status, void* /*unused*/) {
  leave_job({.reason = fmt::format("exited with status {}", status),
             .is_clean = status == 0 || status == unfinished_status});
}

/// mpirun fails if any rank does, but each of torchrun's agents sees only its own host's ranks.
bool must_exit_with_failure() {
  const bool has_job_failed = the_job().has_ended_in_failure || !has_left_together;
  return the_job().has_teardown_failed || (is_torch_launch() && has_job_failed);
}

void on_process_exit(int status, void* /*unused*/) {
  // glibc lets an exit handler call exit again: the remaining handlers run, with the new status.
  if (const int final_status = end_job_at_exit(status); final_status != status)
    std::exit(final_status);
}

void on_mpi_finalize() {
  if (leave_job({.reason = "called MPI_Finalize"})) waits_for_interrupted_mpi = false;
  if (is_in_job() && !has_left_together) _exit(1);
}

/// Bad input gives 2, as a usage error does in most commands.
int exit_status_for(const std::exception& error) {
  const auto* const ours = dynamic_cast<const Error*>(&error);
  return ours != nullptr && ours->kind() == ErrorKind::input ? 2 : 1;
}

/// Leaves the job because of `error`, and makes sure that the error is logged once.
void give_up(const std::exception& error, std::string_view prefix) {
  if (const auto* const shared = dynamic_cast<const SharedError*>(&error)) {
    if (shared->is_reporter()) log_verbatim(LogLevel::error, error.what());
    leave_job({.reason = "gave up",
               .shared_error = error.what(),
               .has_logged = shared->is_reporter(),
               .is_clean = false});
    return;
  }
  const std::string message = std::string(prefix) + without_own_name(error.what());
  const bool can_tell_others = is_in_job() && !the_job().progress->has_failed();
  if (!can_tell_others || has_begun_leaving) log(LogLevel::error, message);
  leave_job({.reason = "gave up", .error = message, .is_clean = false});
}

[[noreturn]] void on_terminate() {
  int status = 0;
  try {
    if (!is_child_process() && std::current_exception()) throw;
  } catch (const std::exception& error) {
    give_up(error, dynamic_cast<const Error*>(&error) != nullptr ? "" : "uncaught exception: ");
    status = exit_status_for(error);
  } catch (...) {
    give_up(std::runtime_error("not a std::exception"), "uncaught exception: ");
    status = 1;
  }

  // The standard handler would repeat the message and add a backtrace, on every rank.
  const bool is_standard = earlier_terminate_handler == __gnu_cxx::__verbose_terminate_handler;
  if (status != 0 && is_standard && the_job().options.log_level != LogLevel::debug) {
    finalize_own_mpi();
    // MPICH disconnects from its launcher in an exit handler. Without that, the launcher kills the
    // slower ranks, and reports the signal instead of our status.
    if (has_left_together && !mpi_name().starts_with("Open MPI")) std::exit(status);
    _exit(status);
  }
  if (earlier_terminate_handler != nullptr) earlier_terminate_handler();
  std::abort();
}

}  // namespace

int end_job_at_exit(int status) {
  leave_at_exit(status, nullptr);
  finalize_own_mpi();
  return status == 0 && is_in_job() && must_exit_with_failure() ? 1 : status;
}

void report_uncaught_exceptions() {
  if (earlier_terminate_handler == nullptr)
    earlier_terminate_handler = std::set_terminate(on_terminate);
}

void arrange_teardown() {
  has_joined = true;
  install_fork_handler();
  on_exit(on_process_exit, nullptr);
  report_uncaught_exceptions();
  before_mpi_finalize(on_mpi_finalize);
  the_job().tear_down_before_libraries = [] { on_exit(leave_at_exit, nullptr); };
}

}  // namespace detail

void dist_finalize() {
  const bool has_just_left = detail::leave_job({.reason = "called dist_finalize()"});
  detail::finalize_own_mpi();
  if (!has_just_left) return;
  if (const auto fault = detail::the_job().progress->fault()) {
    throw detail::SharedError(fault->kind, fault->message, /*is_reporter=*/false);
  }
}

int report_failure(const std::exception& error) noexcept {
  detail::give_up(error, "");
  return detail::exit_status_for(error);
}

}  // namespace distinit
