// The Python bindings of `Group`.

#include <distinit/group.hpp>

#include "collective/channel.hpp"
#include "collective/job.hpp"
#include "collective/micro_batch.hpp"
#include "collective/subgroup.hpp"
#include "python/bindings.hpp"
#include "support/fail.hpp"
#include "support/fork.hpp"
#include "transport/mpi.hpp"

namespace distinit::python {
namespace {

std::optional<Group> split(const Group& group, std::optional<int> color, int key,
                           const std::string& name) {
  Group part = group.split(color.value_or(MPI_UNDEFINED), key, name);
  return part ? std::optional(std::move(part)) : std::nullopt;
}

nb::object group_comm(const Group& group) {
  detail::refuse_in_child("Group.comm");
  return for_mpi4py(group.comm());
}

std::string describe(const Group& group) {
  // In a worker process a group has its parent's rank and size, but no channel.
  const std::string name = group.channel() ? " '" + group.channel()->members().name + "'" : "";
  return fmt::format("<distinit.Group{}: rank {} of {}>", name, group.rank(), group.size());
}

}  // namespace

nb::object for_mpi4py(MPI_Comm comm) {
  if (!detail::is_mpi_running()) detail::fail_input("the job was finalized, and has no comm");
  const nb::object type = nb::module_::import_("mpi4py.MPI").attr("Intracomm");
  return type.attr("f2py")(detail::handle_of_comm({comm}));
}

void bind_groups(nb::module_& module) {
  nb::class_<Group>(module, "Group", "A subset of the job's ranks, numbered from 0.")
      .def_prop_ro("rank", &Group::rank)
      .def_prop_ro("size", &Group::size)
      .def_prop_ro("comm", group_comm, nb::for_getter(nb::keep_alive<0, 1>()))
      .def(
          "__eq__", [](const Group& a, const Group& b) { return a.channel() == b.channel(); },
          nb::is_operator())
      .def("__hash__",
           [](const Group& group) { return std::hash<const void*>()(group.channel().get()); })
      .def("__repr__", describe);
  module.def("split", split, nb::arg("group"), nb::arg("color").none(), nb::arg("key"),
             nb::arg("name"), WithoutGil());
  module.def(
      "subgroup",
      [](const Group& parent, const std::vector<int>& ranks, const std::string& name) {
        return detail::subgroup(parent, ranks, name);
      },
      WithoutGil());
  module.def("collective_count",
             [](const Group& group) { return detail::channel_of(group).sequence(); });
  module.def("job_ranks_of",
             [](const Group& group) { return detail::job_ranks_of(detail::channel_of(group)); });
  module.def("allows_concurrent_calls", detail::allows_concurrent_calls);
  module.def("uses_groups", [](const Group& group) { return group.job().uses_groups.load(); });
}

}  // namespace distinit::python
