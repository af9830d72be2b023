#pragma once

#include <mpi.h>
#include <nanobind/nanobind.h>

// distinit._core. The Python beside it gives these calls their public form.

namespace distinit::python {

namespace nb = nanobind;

/// The log handler takes the GIL while the core's lock is held. So whatever takes that lock, as
/// starting, testing and waiting do, must release the GIL first.
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

/// One of the job's communicators, as mpi4py's object.
nb::object for_mpi4py(MPI_Comm comm);

void bind_groups(nb::module_& module);
void bind_context(nb::module_& module);
void bind_work(nb::module_& module);
void bind_collectives(nb::module_& module);
void bind_rendezvous(nb::module_& module);
void bind_random(nb::module_& module);
void bind_sums(nb::module_& module);
void bind_gradients(nb::module_& module);
void bind_audit(nb::module_& module);

}  // namespace distinit::python
