// What distinit.torch needs of the library.

#include <distinit/detail/gradient_check.hpp>
#include <distinit/detail/gradient_reducer.hpp>
#include <functional>
#include <numeric>

#include "collective/same_value.hpp"
#include "python/array.hpp"
#include "support/fail.hpp"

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

/// Takes and returns PyTorch's tensors. Call it with the GIL held.
class TensorReducer {
 public:
  TensorReducer(const Group& group, int leaves, bool overlap, const std::string& name)
      : reducer_(detail::make_gradient_reducer(group, leaves, overlap, name)) {}

  bool choose_gpus(const std::string& obstacle) {
    const bool uses_gpus = reducer_->choose_gpus(obstacle);
    memory_ = uses_gpus ? Memory::cuda : Memory::host;
    return uses_gpus;
  }

  /// `allocate` takes a number of bytes, and returns a tensor on the GPU.
  void prepare(const std::vector<std::pair<std::string, std::vector<std::size_t>>>& tensors,
               const nb::callable& allocate) {
    forms_.clear();
    shapes_.clear();
    for (const auto& [dtype, shape] : tensors) {
      const std::size_t elements =
          std::accumulate(shape.begin(), shape.end(), std::size_t{1}, std::multiplies());
      forms_.push_back({summable_named(dtype), elements});
      shapes_.push_back(shape);
    }
    const GilReleased released;
    reducer_->prepare(forms_, [&allocate](std::size_t bytes) {
      const nb::gil_scoped_acquire held;
      // It takes the GIL itself when it lets go of the tensor.
      const auto array = std::make_shared<nb::ndarray<>>(nb::cast<nb::ndarray<>>(allocate(bytes)));
      return std::shared_ptr<void>(array, array->data());
    });
  }

  void begin(std::uintptr_t stream) { reducer_->begin(handle_of(stream)); }

  bool begin_leaf(int leaf) {
    drop_gradients();
    return reducer_->begin_leaf(leaf);
  }

  void offer(std::size_t index, nb::handle gradient, std::uintptr_t stream) {
    const Array array = array_of(index, gradient);
    // A GPU reads it later.
    if (memory_ == Memory::cuda) offered_.push_back(nb::borrow(gradient));
    const GilReleased released;
    reducer_->offer(index, array.data(), handle_of(stream));
  }

  /// None stands for zeros.
  void end_leaf(int leaf, const nb::list& gradients, std::uintptr_t stream) {
    std::vector<const void*> values(forms_.size());
    for (std::size_t index = 0; index < values.size(); ++index) {
      if (!gradients[index].is_none())
        values[index] = gradients_.emplace_back(array_of(index, gradients[index])).data();
    }
    const GilReleased released;
    reducer_->end_leaf(leaf, values, handle_of(stream));
  }

  /// Returns tensors, or on a GPU their addresses.
  nb::list finish() {
    std::vector<std::shared_ptr<void>> totals;
    {
      const GilReleased released;
      totals = reducer_->finish();
    }
    drop_gradients();
    nb::list tensors;
    for (std::size_t index = 0; index < totals.size(); ++index) {
      tensors.append(memory_ == Memory::cuda
                         ? nb::cast(std::bit_cast<std::uintptr_t>(totals[index].get()))
                         : array_over(totals[index], shapes_[index],
                                      dlpack_float(forms_[index].dtype), /*as_tensor=*/true));
    }
    return tensors;
  }

  void abandon() {
    drop_gradients();
    const GilReleased released;
    reducer_->abandon();
  }

 private:
  void drop_gradients() {
    gradients_.clear();
    offered_.clear();
  }

  [[nodiscard]] Array array_of(std::size_t index, nb::handle gradient) const {
    Array array(gradient, "a gradient", Access::read, memory_);
    const auto [dtype, elements] = forms_.at(index);
    array.require(dtype);
    if (array.size() != elements) {
      detail::fail_input("a gradient has {} elements, and its parameter {}; give it the same shape",
                         array.size(), elements);
    }
    return array;
  }

  std::unique_ptr<detail::GradientReducer> reducer_;
  std::vector<detail::GradientForm> forms_;
  std::vector<std::vector<std::size_t>> shapes_;
  /// Those of the latest leaf.
  std::vector<Array> gradients_;
  std::vector<nb::object> offered_;
  Memory memory_ = Memory::host;
};

}  // namespace

void bind_gradients(nb::module_& module) {
  nb::class_<TensorReducer>(module, "GradientReducer")
      .def(nb::init<const Group&, int, bool, const std::string&>())
      .def("choose_gpus", &TensorReducer::choose_gpus, WithoutGil())
      .def("prepare", &TensorReducer::prepare)
      .def("begin", &TensorReducer::begin, WithoutGil())
      .def("begin_leaf", &TensorReducer::begin_leaf)
      .def("offer", &TensorReducer::offer)
      .def("end_leaf", &TensorReducer::end_leaf)
      .def("finish", &TensorReducer::finish)
      .def("abandon", &TensorReducer::abandon);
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
