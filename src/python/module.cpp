// The entry point of the extension module `distinit._core`. It also passes the library's errors and
// log messages to Python.

#include <array>
#include <distinit/context.hpp>
#include <distinit/detail/strict.hpp>

#include "python/bindings.hpp"
#include "support/fail.hpp"
#include "support/job_events.hpp"
#include "support/log.hpp"

namespace distinit::python {
namespace {

/// Escapes invalid bytes, since a message may quote a path or a variable that is not UTF-8.
nb::object decoded(std::string_view text) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size goes along.
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

nb::object error_for_python(const Error& error) {
  const nb::object type = nb::module_::import_("distinit._errors").attr("Error");
  nb::object raised = type(decoded(error.what()), error.kind());
  if (const auto* const shared = dynamic_cast<const detail::SharedError*>(&error))
    raised.attr("_is_reporter") = shared->is_reporter();
  if (dynamic_cast<const detail::RefusedCall*>(&error) != nullptr)
    raised.attr("_is_refusal") = true;
  return raised;
}

void raise_in_python(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    try {
      const nb::object raised = error_for_python(error);
      PyErr_SetObject(raised.type().ptr(), raised.ptr());
    } catch (nb::python_error& interruption) {
      // A signal handler that was pending has raised, as soon as Python code ran.
      interruption.restore();
    }
  }
}

/// A log handler that calls `function` of `distinit._log`. It looks the function up each time and
/// holds no Python object, since the library outlives the interpreter.
LogHandler handler_in_python(const char* function) {
  return [function](LogLevel level, std::string_view message) {
    // The numbers of Python's `logging`, from DEBUG to CRITICAL, in the order of `LogLevel`.
    constexpr std::array logging_levels{10, 20, 30, 40, 50};
    const nb::gil_scoped_acquire gil;
    nb::module_::import_("distinit._log")
        .attr(function)(logging_levels.at(static_cast<std::size_t>(level)), decoded(message));
  };
}

int report_uncaught(const std::string& message, ErrorKind kind, std::optional<bool> is_reporter) {
  if (is_reporter) return report_failure(detail::SharedError(kind, message, *is_reporter));
  return report_failure(Error(kind, message));
}

void bind_messages(nb::module_& module) {
  nb::enum_<ErrorKind>(module, "ErrorKind")
      .value("input", ErrorKind::input)
      .value("system", ErrorKind::system)
      .value("mismatch", ErrorKind::mismatch)
      .value("divergence", ErrorKind::divergence)
      .value("timeout", ErrorKind::timeout)
      .value("rank_left", ErrorKind::rank_left);
  nb::register_exception_translator(raise_in_python);

  module.def("report_failure", report_uncaught, nb::arg("message"), nb::arg("kind"),
             nb::arg("is_reporter").none(), WithoutGil());
  module.def("with_own_name", detail::with_own_name);
  module.def("notify", detail::log_notice);
  module.def("warn", [](const std::string& text) { log(LogLevel::warn, text); });
  module.def("alert",
             [](const std::string& text) { detail::log_alert(detail::with_own_name(text)); });
  module.def("report_faulty_rank", [](int rank, const std::string& gpu) {
    detail::report_event(detail::event::faulty, std::to_string(rank) + " " + gpu);
  });
  module.def("refuse_if_strict", [](const Group& group, const std::string& topic,
                                    const std::string& message, bool on_all_ranks) {
    detail::refuse_if_strict(
        group, topic, message,
        on_all_ranks ? detail::FoundBy::all_ranks : detail::FoundBy::this_rank);
  });
  module.def(
      "route_log",
      [](bool to_python) {
        set_log_handler(to_python ? handler_in_python("deliver") : LogHandler());
        detail::set_alert_handler(to_python ? handler_in_python("write") : LogHandler());
      },
      nb::arg("to_python"));
}

}  // namespace
}  // namespace distinit::python

NB_MODULE(_core, module) {
  using namespace distinit::python;
  // Scripts keep their context and sums in globals, which is no leak worth a message.
  nb::set_leak_warnings(false);
  module.def("version", distinit::version);
  bind_messages(module);
  bind_groups(module);
  bind_context(module);
  bind_work(module);
  bind_wakeups(module);
  bind_collectives(module);
  bind_random(module);
  bind_sums(module);
  bind_step(module);
  bind_dictionaries(module);
  bind_audit(module);
  bind_stacks(module);
}
