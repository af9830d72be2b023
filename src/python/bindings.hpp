#pragma once

#include <mpi.h>
#include <nanobind/nanobind.h>
// Every file must see the same conversions. A missing one fails only when it is called.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

// What the files of the extension module `distinit._core` share. The package `distinit` gives its
// calls their public form.

namespace distinit::python {

namespace nb = nanobind;

/// Releases the GIL until the end of the scope.
class GilReleased {
 public:
  GilReleased() noexcept : state_(PyEval_SaveThread()) {}
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;

  /// Once the interpreter is ending, it ends a daemon thread that asks for the GIL, by unwinding
  /// its stack. That would abort the process here, so the thread sleeps for good instead.
  ~GilReleased() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_;
};

/// The log handler takes the GIL while the core's lock is held. So whatever takes that lock, as
/// starting, testing and waiting do, must release the GIL first.
using WithoutGil = nb::call_guard<GilReleased>;

/// One of the job's communicators, as mpi4py's object.
nb::object for_mpi4py(MPI_Comm comm);

void bind_groups(nb::module_& module);
void bind_context(nb::module_& module);
void bind_work(nb::module_& module);
void bind_wakeups(nb::module_& module);
void bind_collectives(nb::module_& module);
void bind_random(nb::module_& module);
void bind_sums(nb::module_& module);
void bind_step(nb::module_& module);
void bind_dictionaries(nb::module_& module);
void bind_audit(nb::module_& module);
void bind_stacks(nb::module_& module);

}  // namespace distinit::python
