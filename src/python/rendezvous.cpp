// Binds `find_rendezvous`, which tells distinit.torch.init_process_group how the hosts can connect.

#include "runtime/rendezvous.hpp"

#include "python/bindings.hpp"

namespace distinit::python {

void bind_rendezvous(nb::module_& module) {
  module.def(
      "find_rendezvous",
      [](const Context& dist) {
        const detail::Rendezvous found = detail::find_rendezvous(dist);
        return std::tuple(found.address, found.gloo_interface, found.has_usable_name);
      },
      WithoutGil());
}

}  // namespace distinit::python
