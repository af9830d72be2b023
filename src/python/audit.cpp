#include <nanobind/stl/string.h>

#include <deque>
#include <distinit/audit.hpp>
#include <distinit/fingerprint.hpp>

#include "python/array.hpp"
#include "support/text.hpp"

namespace distinit::python {
namespace {

/// Views of a dictionary's arrays, which it keeps alive.
class NamedArrays {
 public:
  explicit NamedArrays(const nb::dict& tensors) {
    for (const auto [name, tensor] : tensors) {
      std::string text = nb::cast<std::string>(name);
      const std::string& role = roles_.emplace_back(
          text.empty() ? "a tensor to hash" : "the tensor " + detail::in_quotes(text));
      views_.push_back(arrays_.emplace_back(tensor, role, Access::read).view(std::move(text)));
    }
  }

  [[nodiscard]] std::span<const TensorView> views() const { return views_; }

 private:
  std::deque<std::string> roles_;
  std::vector<Array> arrays_;
  std::vector<TensorView> views_;
};

void replicated(Audit& audit, std::int64_t step, const std::string& name, const nb::dict& tensors) {
  const NamedArrays arrays(tensors);
  const nb::gil_scoped_release released;
  audit.replicated(step, name, arrays.views());
}

void record(Audit& audit, std::int64_t step, const std::string& name, int leaf,
            const nb::dict& tensors) {
  const NamedArrays arrays(tensors);
  const nb::gil_scoped_release released;
  audit.record(step, name, leaf, arrays.views());
}

std::string fingerprint_of(const nb::dict& tensors) {
  const NamedArrays arrays(tensors);
  const nb::gil_scoped_release released;
  return fingerprint(arrays.views()).hex();
}

}  // namespace

void bind_audit(nb::module_& module) {
  nb::class_<Audit>(module, "Audit")
      .def(nb::init<const Context&>())
      .def("replicated", replicated)
      .def("record", record);
  module.def("fingerprint", fingerprint_of);
}

}  // namespace distinit::python
