#pragma once

#include <nanobind/nanobind.h>

// distinit._core. The Python beside it gives these calls their public form.

namespace distinit::python {

namespace nb = nanobind;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_job(nb::module_& module);
void bind_rendezvous(nb::module_& module);
void bind_random(nb::module_& module);
void bind_sums(nb::module_& module);
void bind_gradients(nb::module_& module);
void bind_audit(nb::module_& module);

}  // namespace distinit::python
