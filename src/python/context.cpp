// The Python bindings of start-up and of `Context`.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <distinit/collectives.hpp>
#include <distinit/context.hpp>

#include "bootstrap/socket.hpp"
#include "collective/job.hpp"
#include "facts/emulator.hpp"
#include "facts/gpus.hpp"
#include "facts/launcher.hpp"
#include "options/table.hpp"
#include "python/work.hpp"
#include "runtime/children.hpp"
#include "runtime/portable.hpp"
#include "runtime/rendezvous.hpp"
#include "runtime/startup.hpp"
#include "runtime/stop_signals.hpp"
#include "runtime/teardown.hpp"
#include "support/fail.hpp"
#include "transport/mpi.hpp"

namespace distinit::python {
namespace {

std::string text_of(nb::handle bytes) {
  const auto text = nb::cast<nb::bytes>(bytes);
  return {text.c_str(), text.size()};
}

nb::dict dict_of(const detail::Environment& environment) {
  nb::dict variables;
  for (const auto& [name, value] : environment)
    variables[nb::bytes(name.c_str())] = nb::bytes(value.data(), value.size());
  return variables;
}

/// Converts Python's options. Their values are bytes, since a path need not be UTF-8.
detail::OptionSources sources_of(const nb::dict& options) {
  detail::OptionSources sources{.origin_of_flags = detail::Origin::code};
  for (const auto [name, value] : options)
    sources.flags.set(nb::cast<std::string>(name), text_of(value));
  return sources;
}

/// Whether this rank's own options and variables turn the switch `name` on. It works before MPI has
/// started, so it cannot see rank 0's value, which overrides this one later.
bool asks_for(const std::string& name, const nb::dict& options) {
  detail::Findings findings;
  const auto settings =
      detail::read_settings(sources_of(options), detail::read_environment(), findings);
  return detail::find_option(name)->field.print(detail::options_of(settings)) == "on";
}

/// Runs Python's signal handlers during a long wait. It does so at most every 50 ms, since taking
/// the GIL can be slow.
void check_signals() {
  using namespace std::chrono_literals;
  thread_local detail::Clock::time_point last;
  const detail::Clock::time_point now = detail::Clock::now();
  if (now - last < 50ms) return;
  last = now;
  // Python runs its handlers on the main thread alone.
  if (gettid() != getpid()) return;
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

Context start(const nb::dict& options, const nb::dict& defaults, std::optional<MPI_Fint> comm,
              bool is_worker) {
  detail::StartRequest request{
      .sources = sources_of(options), .is_worker = is_worker, .check_interrupt = check_signals};
  const Flags default_flags = sources_of(defaults).flags;
  for (const auto& [name, text] : default_flags.entries())
    detail::find_option(name)->field.parse(text, request.sources.defaults);
  if (comm) request.comm = detail::comm_from_handle(*comm);
  const GilReleased released;
  const Context& dist = detail::start_once(request);
  if (detail::is_child_process()) return dist;
  static std::once_flag once;
  std::call_once(once, [&] {
    detail::channel_of(dist).progress().set_interrupt_check(check_signals);
    // So that mpi4py can raise MPI's errors, as it does on its own communicators.
    dist.job().connection->return_errors();
    dist.job().teardown_steps.emplace_back([](bool /*together*/) { log_errors_of_dropped(); });
  });
  return dist;
}

/// The current values of the environment variables that start-up may have set.
nb::dict planned_variables(const Context& dist) {
  detail::Environment planned =
      detail::variables_for(dist.job().plan, dist.options(), {}, detail::Target::own_process);
  planned.emplace(detail::visible_devices_variable, "");
  planned.emplace(detail::parent_variable, "");
  detail::Findings reported_already;
  if (*dist.options().portable) planned.merge(detail::portable_variables({}, reported_already));
  detail::Environment variables = detail::read_environment();
  std::erase_if(variables, [&](const auto& entry) { return !planned.contains(entry.first); });
  return dict_of(variables);
}

/// The variables that the option `portable` needs in addition to `inherited`. The result is empty
/// if start-up is going to refuse the option.
nb::dict portable_variables(const nb::dict& inherited) {
  detail::Environment environment;
  for (const auto [name, value] : inherited) environment[text_of(name)] = text_of(value);
  detail::Findings findings;
  const detail::Environment variables = detail::portable_variables(environment, findings);
  return findings.errors.empty() ? dict_of(variables) : nb::dict();
}

void make_process_portable() {
  detail::Findings findings;
  detail::make_process_portable(findings);
  if (!findings.errors.empty()) detail::fail_input("{}", fmt::join(findings.errors, "; "));
}

nb::dict options_in_force(const Context& dist) {
  nb::dict options;
  for (const auto& [name, text] : detail::option_texts(dist.options())) {
    options[name.c_str()] = nb::steal(PyUnicode_DecodeFSDefault(text.c_str()));
  }
  return options;
}

void set_collective_timeout(const Context& dist, double seconds) {
  dist.job().options.collective_timeout = Seconds(seconds);
  const GilReleased released;
  detail::channel_of(dist).progress().set_timeout(Seconds(seconds));
}

auto rendezvous_of(const Context& dist) {
  const detail::Rendezvous found = detail::find_rendezvous(dist);
  return std::tuple(found.address, found.gloo_interface, found.has_usable_name);
}

template <auto Accessor>
nb::object comm_of(const Context& dist) {
  detail::refuse_in_child("Context.comm");
  return for_mpi4py(std::invoke(Accessor, dist));
}

void bind_classes(nb::module_& module) {
  nb::class_<Gpu>(module, "Gpu")
      .def_ro("uuid", &Gpu::uuid)
      .def_ro("pci_bus_id", &Gpu::pci_bus_id)
      .def_ro("name", &Gpu::name)
      .def_ro("memory_bytes", &Gpu::memory_bytes)
      .def_ro("memory_limit_bytes", &Gpu::memory_limit_bytes)
      .def_ro("ordinal", &Gpu::ordinal)
      .def("__repr__", [](const Gpu& gpu) { return fmt::format("<distinit.Gpu {}>", gpu.uuid); });

  nb::class_<Context, Group>(module, "Context",
                             "What init() settled for this rank. It never changes.")
      .def_prop_ro("world", &Context::world)
      .def_prop_ro("local", &Context::local)
      .def_prop_ro("cross", &Context::cross)
      .def_prop_ro("local_rank", &Context::local_rank)
      .def_prop_ro("local_size", &Context::local_size)
      .def_prop_ro("node_rank", &Context::node_rank)
      .def_prop_ro("node_count", &Context::node_count)
      .def_prop_ro("cross_rank", &Context::cross_rank)
      .def_prop_ro("cross_size", &Context::cross_size)
      .def_prop_ro("host", &Context::host)
      .def_prop_ro("master_seed", &Context::master_seed)
      .def_prop_ro("seed", &Context::seed)
      .def_prop_ro("gpus", &Context::gpus, nb::rv_policy::copy)
      .def_prop_ro("cpus", &Context::cpus)
      .def_prop_ro("intra_op_threads", &Context::intra_op_threads)
      .def_prop_ro("inter_op_threads", &Context::inter_op_threads)
      .def_prop_ro("deterministic",
                   [](const Context& dist) { return dist.options().deterministic == true; })
      .def_prop_ro("options", options_in_force)
      .def_prop_ro("warnings", &Context::warnings)
      .def_prop_ro("local_comm", comm_of<&Context::local_comm>)
      .def_prop_ro("cross_comm", comm_of<&Context::cross_comm>)
      .def("__repr__", [](const Context& dist) {
        return fmt::format("<distinit.Context: rank {} of {} on {}, seed {}>", dist.rank(),
                           dist.size(), dist.host(), dist.seed());
      });
}

}  // namespace

void bind_context(nb::module_& module) {
  bind_classes(module);
  module.def("asks_for", asks_for);
  module.def("is_mpi_running", detail::is_mpi_running);
  module.def("has_mpi_started", detail::has_mpi_started);
  module.def("start", start, nb::arg("options"), nb::arg("defaults"), nb::arg("comm").none(),
             nb::arg("is_worker"));
  module.def("would_pass_for_parent", detail::would_pass_for_parent);
  module.def("is_child_process", detail::is_child_process);
  module.def("refuse_in_child", detail::refuse_in_child);
  module.def("context_of", [](const Group& group) { return Context(group.job()); });
  module.def("has_launcher",
             [] { return !detail::detect_launcher(detail::read_environment()).name.empty(); });
  module.def("has_exec_ended_mpi",
             [] { return detail::exec_finalized_mpi(detail::read_environment()); });
  module.def("has_torch_launcher",
             [] { return is_torch_launcher(detail::detect_launcher(detail::read_environment())); });
  module.attr("UNFINISHED_STATUS") = detail::unfinished_status;
  module.def("set_collective_timeout", set_collective_timeout);
  module.def("planned_variables", planned_variables);
  module.def("portable_variables", portable_variables);
  module.def("make_process_portable", make_process_portable);
  module.def("emulator_command", detail::emulator_command);
  module.def("is_loopback", detail::is_loopback);
  module.def("find_rendezvous", rendezvous_of, WithoutGil());
  module.def(
      "should_stop",
      [](const Group& group, const std::string& name) { return should_stop(group, name); },
      WithoutGil());
  module.def("has_caught_stop_signal", detail::has_caught_stop_signal);
  nb::class_<detail::StopSignals>(module, "StopSignals").def(nb::init<const std::string&, pid_t>());
  module.def("end_job_at_exit", detail::end_job_at_exit, WithoutGil());
  module.def("finalize", dist_finalize, WithoutGil());
}

}  // namespace distinit::python
