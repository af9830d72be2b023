// The Python bindings of `Audit` and `fingerprint`. Each takes its tensors as a dictionary by name.

#include <distinit/audit.hpp>
#include <distinit/detail/gpu_audit.hpp>
#include <distinit/fingerprint.hpp>

#include "audit/hasher.hpp"
#include "python/array.hpp"

namespace distinit::python {
namespace {

/// Views of a dictionary's arrays. The dictionary must outlive this object.
class NamedArrays {
 public:
  explicit NamedArrays(const nb::dict& tensors, Memory memory = Memory::host) {
    for (const auto [name, tensor] : tensors) {
      const auto text = nb::cast<std::string_view>(name);
      const Role role(text.empty() ? "a tensor to hash" : "the tensor", text);
      views_.push_back(
          arrays_.emplace_back(tensor, role, Access::read, memory).view(std::string(text)));
    }
  }

  [[nodiscard]] std::span<const TensorView> views() const { return views_; }

 private:
  std::vector<Array> arrays_;
  std::vector<TensorView> views_;
};

void replicated(Audit& audit, std::int64_t step, const std::string& name, const nb::dict& tensors) {
  const NamedArrays arrays(tensors);
  const GilReleased released;
  audit.replicated(step, name, arrays.views());
}

bool audit_on_gpus(const Group& group, std::int64_t step, const std::string& name,
                   const nb::dict& on_gpu, const nb::dict& on_host, std::uintptr_t stream) {
  const NamedArrays gpu_arrays(on_gpu, Memory::cuda);
  const NamedArrays host_arrays(on_host);
  std::vector views(gpu_arrays.views().begin(), gpu_arrays.views().end());
  views.insert(views.end(), host_arrays.views().begin(), host_arrays.views().end());
  const GilReleased released;
  return detail::audit_on_gpus(group, step, name, views, handle_of(stream));
}

void record(Audit& audit, std::int64_t step, const std::string& name, int leaf,
            const nb::dict& tensors) {
  const NamedArrays arrays(tensors);
  const GilReleased released;
  audit.record(step, name, leaf, arrays.views());
}

/// Hashes the tensors of several dictionaries, and holds only one of them at a time.
std::string fingerprint_of(const nb::iterable& parts) {
  detail::Hasher hasher;
  for (const nb::handle part : parts) {
    const NamedArrays arrays(nb::cast<nb::dict>(part));
    const GilReleased released;
    for (const TensorView& tensor : arrays.views()) hasher.add(tensor.data);
  }
  return hasher.result().hex();
}

}  // namespace

void bind_audit(nb::module_& module) {
  nb::class_<Audit>(module, "Audit")
      .def(nb::init<const Group&>())
      .def("replicated", replicated)
      .def("record", record);
  module.def("audit_on_gpus", audit_on_gpus);
  module.def("fingerprint", fingerprint_of);
}

}  // namespace distinit::python
