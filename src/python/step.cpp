// Binds the step driver for distinit.torch, and lets it call back into a Python model.

#include <distinit/detail/step_driver.hpp>
#include <functional>

#include "collective/micro_batch.hpp"
#include "collective/same_value.hpp"
#include "python/array.hpp"
#include "step/dealing.hpp"
#include "step/manifest.hpp"

namespace distinit::python {
namespace {

using detail::TensorIndices;

/// The fields of a `TensorInfo`, without its `dtype`.
using TensorRow =
    std::tuple<std::uint64_t, std::string, std::string, std::vector<std::int64_t>, std::size_t,
               bool, bool, bool, bool, std::uint64_t, std::uint64_t, bool>;
/// The fields of a `NormalizationLayer`, and then those of a `TensorTable`.
using LayerRow = std::tuple<std::size_t, std::size_t, std::size_t, std::optional<double>>;
using TableRows = std::tuple<std::vector<TensorRow>, std::vector<LayerRow>, int, std::string>;

/// The `DType` for a name such as "torch.float32", if there is one.
std::optional<DType> dtype_of_torch(std::string_view type) {
  type.remove_prefix(type.find('.') + 1);
  for (int number = 0; number <= static_cast<int>(DType::float64); ++number) {
    if (name_of(static_cast<DType>(number)) == type) return static_cast<DType>(number);
  }
  return std::nullopt;
}

detail::TensorTable table_of(TableRows rows) {
  auto& [tensors, layers, threads, gpu_problem] = rows;
  detail::TensorTable table{.threads = threads, .gpu_problem = std::move(gpu_problem)};
  table.tensors.reserve(tensors.size());
  for (auto& [id, name, type, shape, bytes, is_on_gpu, is_on_host, is_parameter, is_trainable,
              version, gradient_version, is_sharded] : tensors) {
    const std::optional<DType> dtype = dtype_of_torch(type);
    table.tensors.push_back({id, std::move(name), std::move(type), dtype, std::move(shape), bytes,
                             is_on_gpu, is_on_host, is_parameter, is_trainable, version,
                             gradient_version, is_sharded});
  }
  for (const auto& [mean, variance, batch_count, momentum] : layers)
    table.normalization_layers.push_back({mean, variance, batch_count, momentum});
  return table;
}

std::vector<std::size_t> list_of(TensorIndices indices) { return {indices.begin(), indices.end()}; }

std::string string_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

/// Passes each of the driver's calls on to a `distinit.torch._model.Model`. The driver runs without
/// the GIL, so each call takes it.
class PythonModel final : public detail::StepModel {
 public:
  explicit PythonModel(nb::handle model) : model_(model) {}

  std::optional<detail::TensorTable> read_table() override {
    std::optional<detail::TensorTable> table = table_from("read_table");
    if (table) table_ = *table;
    return table;
  }

  std::optional<detail::TensorTable> peek_table() override { return table_from("peek_table"); }

  void release_memories() override { call<void>("release_memories"); }

  void check_settings() override { call<void>("check_settings"); }

  void use_gpu(bool uses_gpu) override {
    uses_gpu_ = uses_gpu;
    call<void>("use_gpu", uses_gpu);
  }

  void* cuda_stream() override {
    return uses_gpu_ ? handle_of(call<std::uintptr_t>("stream")) : nullptr;
  }

  std::shared_ptr<void> allocate(std::size_t bytes, bool for_sum) override {
    const nb::gil_scoped_acquire gil;
    const auto memory = call<nb::object>("allocate", bytes, for_sum);
    return memory.is_none() ? nullptr : memory_of_array(memory);
  }

  std::vector<detail::TensorAddress> borrow_values(TensorIndices tensors) override {
    const auto addresses = call<std::vector<std::uintptr_t>>("borrow_values", list_of(tensors));
    std::vector<detail::TensorAddress> values(tensors.size());
    for (std::size_t position = 0; position < tensors.size(); ++position) {
      values[position] = {std::bit_cast<void*>(addresses.at(position)),
                          uses_gpu_ && table_.tensors[tensors[position]].is_on_gpu};
    }
    return values;
  }

  void return_values(bool were_written) override { call<void>("return_values", were_written); }

  detail::UndoneAssignments undo_assignments(const FindTensors& find_written,
                                             bool keeps_values) override {
    const nb::gil_scoped_acquire gil;
    const auto [description, tensors] = call<std::pair<nb::bytes, std::vector<std::size_t>>>(
        "undo_assignments",
        nb::cpp_function([&find_written] { return find_written(); }, WithoutGil()), keeps_values);
    return {string_of(description), tensors};
  }

  std::vector<std::string> redo_assignments(std::string_view description) override {
    const nb::gil_scoped_acquire gil;
    return call<std::vector<std::string>>("redo_assignments",
                                          nb::bytes(description.data(), description.size()));
  }

  std::vector<detail::LayerActivity> take_layer_activity() override {
    std::vector<detail::LayerActivity> activity;
    for (const auto& [is_training, calls] :
         call<std::vector<std::pair<bool, std::int64_t>>>("take_layer_activity"))
      activity.push_back({is_training, calls});
    return activity;
  }

  void hook_gradients(TensorIndices parameters, GradientHook hook) override {
    const nb::gil_scoped_acquire gil;
    const auto offer = [hook = std::move(hook)](std::size_t position, std::uintptr_t values,
                                                std::uintptr_t stream) {
      hook(position, std::bit_cast<const void*>(values), handle_of(stream));
    };
    call_gradients<void>("hook_gradients", list_of(parameters),
                         nb::cpp_function(offer, WithoutGil()));
  }

  std::vector<std::optional<const void*>> take_gradients(TensorIndices parameters) override {
    std::vector<std::optional<const void*>> gradients(parameters.size());
    const auto addresses = call_gradients<std::vector<std::optional<std::uintptr_t>>>(
        "take_gradients", list_of(parameters));
    for (std::size_t position = 0; position < gradients.size(); ++position) {
      if (const std::optional<std::uintptr_t> address = addresses.at(position))
        gradients[position] = std::bit_cast<const void*>(*address);
    }
    return gradients;
  }

  /// Python gets tensors, or on a GPU their addresses.
  void set_gradients(TensorIndices parameters,
                     std::span<const std::shared_ptr<void>> totals) override {
    const nb::gil_scoped_acquire gil;
    nb::list tensors;
    for (std::size_t position = 0; position < totals.size(); ++position) {
      const detail::TensorInfo& info = table_.tensors[parameters[position]];
      const std::vector<std::size_t> shape(info.shape.begin(), info.shape.end());
      tensors.append(uses_gpu_ ? nb::cast(std::bit_cast<std::uintptr_t>(totals[position].get()))
                               : array_over(totals[position], shape,
                                            dlpack_float(info.dtype.value_or(DType::float32)),
                                            /*as_tensor=*/true));
    }
    call_gradients<void>("set_gradients", list_of(parameters), tensors);
  }

  std::vector<void*> keep_gradients(TensorIndices parameters, bool unused_get_zeros) override {
    const auto addresses = call_gradients<std::vector<std::uintptr_t>>(
        "keep_gradients", list_of(parameters), unused_get_zeros);
    std::vector<void*> gradients(parameters.size());
    for (std::size_t position = 0; position < gradients.size(); ++position)
      gradients[position] = std::bit_cast<void*>(addresses.at(position));
    return gradients;
  }

  void drop_gradients(TensorIndices parameters) override {
    call_gradients<void>("drop_gradients", list_of(parameters));
  }

 private:
  std::optional<detail::TensorTable> table_from(const char* method) {
    auto rows = call<std::optional<TableRows>>(method);
    return rows ? std::optional(table_of(std::move(*rows))) : std::nullopt;
  }

  template <class Result>
  Result call(const char* method, const auto&... arguments) {
    const nb::gil_scoped_acquire gil;
    return call_on<Result>(model_(), method, arguments...);
  }

  template <class Result>
  Result call_gradients(const char* method, const auto&... arguments) {
    const nb::gil_scoped_acquire gil;
    return call_on<Result>(model_().attr("gradients"), method, arguments...);
  }

  template <class Result>
  static Result call_on(const nb::object& object, const char* method, const auto&... arguments) {
    const nb::object result = object.attr(method)(arguments...);
    if constexpr (!std::is_void_v<Result>) return nb::cast<Result>(result);
  }

  /// Python owns the model. Its garbage collector could not see a cycle that went through here.
  nb::weakref model_;
  detail::TensorTable table_;
  bool uses_gpu_ = false;
};

/// A driver, with the model that it refers to.
struct DriverWithModel {
  DriverWithModel(const Group& group, nb::handle python_model, int micro_batches,
                  std::optional<int> max_ranks, bool overlap, bool unused_get_zeros,
                  bool is_sharded, const std::string& name)
      : model(python_model),
        driver(detail::make_step_driver(
            group, model, {micro_batches, max_ranks, overlap, unused_get_zeros, is_sharded},
            name)) {}

  PythonModel model;
  std::unique_ptr<detail::StepDriver> driver;
};

template <auto Member, class... Arguments>
void call_driver(DriverWithModel& self, Arguments... arguments) {
  std::invoke(Member, *self.driver, arguments...);
}

/// Runs a collective of the driver without the GIL, and returns the ranks' messages as bytes.
nb::list messages_from(const auto& collective) {
  std::vector<std::string> all;
  {
    const GilReleased released;
    all = collective();
  }
  nb::list list;
  for (const std::string& bytes : all) list.append(nb::bytes(bytes.data(), bytes.size()));
  return list;
}

nb::list begin_step(DriverWithModel& self, std::int64_t step,
                    const std::optional<std::pair<std::string, std::int64_t>>& draws, bool is_full,
                    const std::optional<nb::bytes>& announcement) {
  detail::StepRequest request{.step = step, .is_full = is_full};
  if (draws) request.draws = {draws->first, draws->second};
  if (announcement) request.announcement = string_of(*announcement);
  return messages_from([&] { return self.driver->begin_step(request); });
}

nb::list finish_step(DriverWithModel& self, const nb::bytes& results) {
  const std::string own_results = string_of(results);
  return messages_from([&] { return self.driver->finish(own_results); });
}

std::pair<int, int> own_micro_batches(const Group& group, int micro_batches,
                                      std::optional<int> max_ranks) {
  const detail::LeafSpan own = detail::Dealing(group, micro_batches, max_ranks).own_micro_batches();
  return {own.first, own.last};
}

/// A `MicroBatchScope` that ends at `close`, since Python may destroy an object much later.
struct ClosableScope {
  ClosableScope(const Group& sharers, const std::string& refusal)
      : scope(std::in_place, sharers, refusal) {}

  std::optional<detail::MicroBatchScope> scope;
};

void bind_micro_batch_scope(nb::module_& module) {
  nb::class_<ClosableScope>(module, "MicroBatchScope")
      .def(nb::init<const Group&, const std::string&>())
      .def("close", [](ClosableScope& self) { self.scope.reset(); });
  module.def("call_exempt_from_micro_batch", [](const nb::callable& work) {
    const detail::MicroBatchExemption exemption;
    return work();
  });
  module.def("is_in_micro_batch", detail::is_in_micro_batch);
  module.def("leave_micro_batch", detail::leave_micro_batch);
  module.def(
      "check_collective_in_micro_batch",
      [](const std::vector<int>& ranks, const std::string& kind, bool is_in_backward) {
        return detail::check_collective_in_micro_batch(ranks, kind, is_in_backward);
      },
      nb::arg("ranks"), nb::arg("call"), nb::arg("is_in_backward"));
}

}  // namespace

void bind_step(nb::module_& module) {
  using detail::StepDriver;
  using nb::literals::operator""_a;
  nb::class_<DriverWithModel>(module, "StepDriver")
      .def(nb::init<const Group&, nb::handle, int, std::optional<int>, bool, bool, bool,
                    const std::string&>(),
           "group"_a, "model"_a, "micro_batches"_a, "max_ranks"_a.none(), "overlap"_a,
           "unused_get_zeros"_a, "is_sharded"_a, "name"_a)
      .def("connect", call_driver<&StepDriver::connect>, WithoutGil())
      .def("begin_step", begin_step, "step"_a, "draws"_a.none(), "is_full"_a,
           "announcement"_a.none())
      .def("begin_micro_batch", call_driver<&StepDriver::begin_micro_batch, int>, WithoutGil())
      .def("end_micro_batch", call_driver<&StepDriver::end_micro_batch, int>, WithoutGil())
      .def("skip_micro_batch", call_driver<&StepDriver::skip_micro_batch, int>, WithoutGil())
      .def("end_micro_batches", call_driver<&StepDriver::end_micro_batches>, WithoutGil())
      .def("finish", finish_step)
      .def("abandon", call_driver<&StepDriver::abandon>, WithoutGil());
  bind_micro_batch_scope(module);
  module.def("own_micro_batches", own_micro_batches, "group"_a, "micro_batches"_a,
             "max_ranks"_a.none());
  module.def("manifest_of_job", detail::manifest_of_job);
  module.def("require_same_settings", detail::require_same_settings, WithoutGil());
  module.def("note_seeding", detail::note_seeding, WithoutGil());
  module.def("require_same_value", detail::require_same_value, WithoutGil());
}

}  // namespace distinit::python
