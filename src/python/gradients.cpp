// What distinit.torch needs of the library.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <distinit/detail/gradient_check.hpp>

#include "collective/same_value.hpp"
#include "python/bindings.hpp"

namespace distinit::python {
namespace {

using detail::GradientCheck;

/// The fields of a `ParameterReport`.
using ParameterRow =
    std::tuple<std::string, std::string, double, bool, std::uint64_t, bool, bool, bool, bool, bool>;

std::vector<bool> settle(GradientCheck& check, std::int64_t step, bool names_stream,
                         bool has_worked, const std::string& changed,
                         const std::vector<ParameterRow>& rows) {
  detail::StepReport report{step, names_stream, has_worked, changed};
  for (const ParameterRow& row : rows)
    report.parameters.push_back(
        std::apply([](const auto&... fields) { return detail::ParameterReport{fields...}; }, row));
  return check.settle(report);
}

}  // namespace

void bind_gradients(nb::module_& module) {
  nb::class_<GradientCheck>(module, "GradientCheck")
      .def(nb::init<const Group&, int, std::optional<bool>, const std::string&>(), nb::arg("group"),
           nb::arg("leaves"), nb::arg("unused_get_zeros").none(), nb::arg("name"))
      .def("settle", settle, WithoutGil());
  module.def("note_seeding", detail::note_seeding, WithoutGil());
  module.def(
      "require_same_value",
      [](const Group& group, const std::string& value, const std::string& name,
         const std::string& problem) { detail::require_same_value(group, value, name, problem); },
      WithoutGil());
}

}  // namespace distinit::python
