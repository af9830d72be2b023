// `dist_init()`. The first call starts the job, and later calls return the same context.

#include <fmt/format.h>

#include <distinit/context.hpp>
#include <mutex>

#include "audit/job_audit.hpp"
#include "options/table.hpp"
#include "runtime/children.hpp"
#include "runtime/startup.hpp"
#include "runtime/stop_signals.hpp"
#include "support/fail.hpp"
#include "support/immortal.hpp"
#include "support/text.hpp"
#include "watch/diagnostics_thread.hpp"

namespace distinit {
namespace detail {
namespace {

struct InitState {
  /// The mutex is recursive, so that a log handler which calls dist_init() gets an error, not a
  /// deadlock.
  std::recursive_mutex mutex;
  bool is_starting = false;
  std::optional<Context> context;
  Settings first_request;
};

Settings explicit_settings(const OptionSources& sources, Findings& findings) {
  return read_settings(
      {.code = sources.code, .flags = sources.flags, .origin_of_flags = sources.origin_of_flags},
      {}, findings);
}

/// Warns when a repeated `dist_init()` asks for other options than those `in_force`.
void warn_of_other_options(const OptionSources& sources, const Options& in_force,
                           const Settings& first_request) {
  Findings findings;
  for (const auto& [name, setting] : explicit_settings(sources, findings)) {
    // Rank 0's value may have replaced what this rank asked for at first.
    if (first_request.contains(name) && first_request.at(name).text == setting.text) continue;
    const auto holds = find_option(name)->field.print(in_force);
    if (holds == setting.text) continue;
    if (name == "portable" && setting.text == "on") {
      fail_input(
          "portable comes too late, since dist_init() has run already without it; give it to the "
          "first call, or set DISTINIT_PORTABLE=1");
    }
    log(LogLevel::warn,
        fmt::format("dist_init() has run already, so {} stays {} and {} is ignored", name,
                    holds ? in_quotes(*holds) : "unset", in_quotes(setting.text)));
  }
  for (const std::string& error : findings.errors) {
    log(LogLevel::warn, "dist_init() has run already and ignores its options. Also, " + error);
  }
}

/// Fills in the job's rank numbers, and gives its communicators their parent's error handler, as
/// MPI does for any derived communicator.
void finish_connecting(Job& job) {
  const Connection& connection = *job.connection;
  job.ranks = {connection.world().rank, connection.world().size, connection.local().rank,
               connection.local().size, connection.node_rank(),  connection.node_count(),
               connection.cross().rank, connection.cross().size};
  connection.inherit_error_handler();
}

/// Starts what a running program needs. `distinit exec` skips this, since another program replaces
/// it.
void start_services(Job& job) {
  export_parent_context(job);
  if (job.options.stop_signals) job.attachments.get<StopSignals>(*job.options.stop_signals);
  start_diagnostics_thread(job);
}

}  // namespace

Job& the_job() { return immortal<Job>(); }

Context& start_once(const StartRequest& request) {
  InitState& state = immortal<InitState>();
  const std::scoped_lock lock(state.mutex);
  if (state.context) {
    if (is_child_process() && state.context->size() == 1 && is_named_as_torch_rank()) {
      fail_input(
          "RANK and WORLD_SIZE make this process one of several ranks, but distinit has started in "
          "it already, as a copy of its parent; start distinit only in the function that each rank "
          "runs, and not at the top of the script");
    }
    warn_of_other_options(request.sources, state.context->options(), state.first_request);
    if (request.comm && !is_child_process() && *request.comm != the_job().connection->parent()) {
      log(LogLevel::warn,
          "dist_init() has run already, so its communicator stays and this one is ignored");
    }
    return *state.context;
  }

  if (std::exchange(state.is_starting, true))
    fail_input("dist_init() was called from inside dist_init()");
  try {
    if (start_as_child(request.is_worker, the_job())) {
      warn_of_other_options(request.sources, the_job().options, {});
    } else {
      start_job(request, the_job());
      finish_connecting(the_job());
      if (request.target == Target::own_process) start_services(the_job());
      finish_trace_at_teardown(Context(the_job()));
    }
  } catch (...) {
    state.is_starting = false;
    throw;
  }
  Findings none;
  state.first_request = explicit_settings(request.sources, none);
  return state.context.emplace(the_job());
}

}  // namespace detail

Context& dist_init(const Options& options) {
  return detail::start_once({.sources = {.code = options}});
}

Context& dist_init(const Options& options, MPI_Comm comm) {
  return detail::start_once({.sources = {.code = options}, .comm = comm});
}

Context& dist_init(const Flags& flags, const Options& defaults) {
  return detail::start_once({.sources = {.flags = flags, .defaults = defaults}});
}

}  // namespace distinit
