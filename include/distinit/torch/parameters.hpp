#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <cstddef>
#include <distinit/detail/gradient_check.hpp>
#include <distinit/detail/gradient_reducer.hpp>
#include <distinit/error.hpp>
#include <distinit/torch/hooks.hpp>
#include <distinit/torch/sum_place.hpp>
#include <distinit/torch/tensors.hpp>
#include <list>
#include <memory>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

// A module's parameters as they are at each step, and the sums of their gradients. Not part of the
// public API.

namespace distinit::torch::detail {

using distinit::detail::ParameterReport;

inline std::string form_of(const at::Tensor& tensor) {
  return c10::str(tensor.scalar_type(), tensor.sizes());
}

/// One parameter during one step.
struct Entry {
  at::Tensor tensor;
  ParameterReport report;
  at::ScalarType type;
  std::int64_t elements;
  /// If it is not summed: the gradient that it had when the step began, and its version.
  at::Tensor old_gradient{};
  std::int64_t old_version = 0;

  [[nodiscard]] bool still_fits() const {
    return tensor.scalar_type() == type && tensor.numel() == elements;
  }

  /// As the sum reads them.
  [[nodiscard]] at::Tensor values_of(const at::Tensor& gradient, at::Device device) const {
    if (gradient.numel() != elements) {
      throw Error(ErrorKind::input,
                  c10::str("the gradient of '", report.name, "' has ", gradient.numel(),
                           " elements, and the parameter ", elements, "; give it the same shape"));
    }
    return dense_on(device, report.name, gradient).to(type);
  }

  void set_gradient(const at::Tensor& total) const {
    // Fused optimizers need a gradient to be laid out as its parameter is.
    tensor.mutable_grad() =
        tensor.is_contiguous() ? total.to(tensor.device()) : at::empty_like(tensor).copy_(total);
  }
};

class Parameters {
 public:
  Parameters(const Group& group, int leaves, bool overlap, Label label)
      : dist_(group.job()),
        reducer_(distinit::detail::make_gradient_reducer(group, leaves, overlap, label)) {}

  /// Throws if a parameter that requires a gradient cannot be summed.
  void read(const NamedTensors& parameters) {
    auto before = entries_by_tensor();
    std::vector<Entry> entries;
    for (const auto& [name, tensor] : distinct(parameters)) {
      const auto earlier = before.extract(tensor.unsafeGetTensorImpl());
      entries.push_back(entry_of(name, tensor, earlier ? earlier.mapped() : nullptr));
    }
    // An optimizer that still holds a removed parameter would apply its last gradient for ever.
    for (const auto& [key, entry] : before) {
      if (entry->report.is_summed) entry->tensor.mutable_grad().reset();
    }
    entries_ = std::move(entries);
    summed_.clear();
    for (Entry& entry : entries_) {
      if (entry.report.is_summed) summed_.push_back(&entry);
    }
  }

  /// Collective.
  void choose_place() {
    const at::Device own = device(dist_);
    const bool are_on_gpu = std::ranges::all_of(
        summed_, [&](const Entry* entry) { return entry->tensor.device() == own; });
    place_ = SumPlace(reducer_->choose_gpus(SumPlace::obstacle(own, are_on_gpu)) ? own : at::kCPU);
  }

  void prepare() {
    drop_gradients();
    std::vector<distinit::detail::GradientForm> forms;
    forms.reserve(summed_.size());
    for (const Entry* const entry : summed_)
      forms.push_back({dtype_for(entry->type).value(), static_cast<std::size_t>(entry->elements)});
    reducer_->prepare(forms, [this](std::size_t bytes) { return place_.allocate(bytes); });
  }

  /// Collective.
  void begin() { reducer_->begin(place_.stream()); }

  /// They may be left from an earlier sum, and an optimizer would apply them for ever.
  void drop_gradients_of_frozen() {
    for (const Entry& entry : entries_) {
      if (!entry.report.is_summed) entry.tensor.mutable_grad().reset();
    }
  }

  void begin_leaf(int leaf) {
    gradients_.clear();
    if (!reducer_->begin_leaf(leaf)) return;
    offered_.assign(summed_.size(), {});
    for (std::size_t index = 0; index < summed_.size(); ++index) {
      const at::Tensor& tensor = summed_[index]->tensor;
      if (tensor.requires_grad() && tensor.is_leaf() && tensor.device() == place_.device())
        hooks_.emplace_back(tensor, [this, index] { offer(index); });
    }
  }

  /// Leaves the gradients undefined, so that autograd moves the next in and adds nothing.
  void end_leaf(int leaf) {
    hooks_.clear();
    std::vector<const void*> values(summed_.size());
    for (std::size_t index = 0; index < summed_.size(); ++index) {
      Entry& entry = *summed_[index];
      const at::Tensor gradient = std::exchange(entry.tensor.mutable_grad(), {});
      if (!gradient.defined() || !entry.still_fits()) continue;
      entry.report.is_used = true;
      values[index] =
          gradients_.emplace_back(entry.values_of(gradient, place_.device())).data_ptr();
    }
    reducer_->end_leaf(leaf, values, place_.stream());
  }

  /// One leaf's gradients must not be mistaken for the sum.
  void abandon() {
    hooks_.clear();
    reducer_->abandon();
    gradients_.clear();
    offered_.clear();
    drop_gradients();
  }

  /// Fills in the parameters, which are `now` the module's. A job of one compares no values.
  void describe(const NamedTensors& now, bool with_values, distinit::detail::StepReport& report) {
    report.changed = first_change(now);
    HostTransfers transfers;
    std::vector<at::Tensor> firsts;
    for (const Entry& entry : entries_) {
      const bool is_sampled = with_values && is_plain(entry.tensor);
      firsts.push_back(is_sampled ? transfers.start(entry.tensor.detach().as_strided({}, {}))
                                  : at::Tensor());
    }
    transfers.wait();
    for (Entry& entry : entries_) {
      entry.report.is_trainable = entry.tensor.requires_grad();
      ParameterReport& parameter = report.parameters.emplace_back(entry.report);
      if (const at::Tensor& first = firsts[&entry - entries_.data()]; first.defined()) {
        parameter.sample = first.item<double>();
        if (parameter.is_new) parameter.digest = fingerprint({{"", entry.tensor}}).low;
      }
      const at::Tensor& gradient = entry.tensor.grad();
      if (parameter.is_summed || !gradient.defined()) continue;
      parameter.is_used =
          !gradient.is_same(entry.old_gradient) || gradient._version() != entry.old_version;
    }
  }

  /// Collective.
  void finish(const std::vector<bool>& gets_total) {
    const std::vector<std::shared_ptr<void>> totals = reducer_->finish();
    gradients_.clear();
    offered_.clear();
    for (std::size_t index = 0; index < summed_.size(); ++index) {
      const Entry& entry = *summed_[index];
      if (gets_total[&entry - entries_.data()])
        entry.set_gradient(place_.total_at(totals[index], entry.tensor.sizes(), entry.type));
    }
    place_.forget_totals();
    for (Entry& entry : entries_) entry.report.is_new = false;
  }

 private:
  void drop_gradients() {
    for (const Entry* const entry : summed_) entry->tensor.mutable_grad().reset();
  }

  /// Leaves any odd gradient to the end of the leaf, where an error reaches all ranks.
  void offer(std::size_t index) {
    const Entry& entry = *summed_[index];
    const at::Tensor& gradient = entry.tensor.grad();
    if (!gradient.defined() || !is_plain(gradient) || gradient.numel() != entry.elements) return;
    const at::Tensor values = entry.values_of(gradient, place_.device());
    if (!values.is_cpu()) offered_[index].push_back(values);
    reducer_->offer(index, values.data_ptr(), place_.stream());
  }

  /// LibTorch lists a shared parameter under each of its names.
  static NamedTensors distinct(const NamedTensors& parameters) {
    NamedTensors tensors;
    std::unordered_set<const c10::TensorImpl*> seen;
    for (const NamedTensor& item : parameters) {
      if (item.tensor.defined() && seen.insert(item.tensor.unsafeGetTensorImpl()).second)
        tensors.push_back(item);
    }
    return tensors;
  }

  static bool is_summable(const at::Tensor& tensor) {
    return tensor.is_floating_point() && dtype_for(tensor.scalar_type());
  }

  /// The name of a trained parameter that is not as it was when the step began, if there is one.
  [[nodiscard]] std::string first_change(const NamedTensors& now) const {
    std::unordered_map<const c10::TensorImpl*, const Entry*> missing = entries_by_tensor();
    for (const auto& [name, tensor] : distinct(now)) {
      const auto found = missing.extract(tensor.unsafeGetTensorImpl());
      const Entry* const entry = found ? found.mapped() : nullptr;
      if (entry == nullptr ? tensor.requires_grad()
                           : entry->report.is_summed && form_of(tensor) != entry->report.form)
        return name;
    }
    for (const Entry& entry : entries_) {
      if (entry.report.is_summed && missing.contains(entry.tensor.unsafeGetTensorImpl()))
        return entry.report.name;
    }
    return "";
  }

  [[nodiscard]] std::unordered_map<const c10::TensorImpl*, const Entry*> entries_by_tensor() const {
    std::unordered_map<const c10::TensorImpl*, const Entry*> entries;
    for (const Entry& entry : entries_) entries[entry.tensor.unsafeGetTensorImpl()] = &entry;
    return entries;
  }

  static Entry entry_of(const std::string& name, const at::Tensor& tensor, const Entry* before) {
    const bool is_trainable = tensor.requires_grad();
    // One that is frozen later stays in the sum, since a leaf may unfreeze it.
    const bool is_summed = is_trainable || (before != nullptr && before->report.is_summed);
    if (is_summed && !is_summable(tensor)) {
      throw Error(ErrorKind::input,
                  c10::str("cannot sum the gradient of '", name, "', which is ",
                           tensor.scalar_type(), "; use Float, Double, Half or BFloat16"));
    }
    const ParameterReport report{
        .name = name,
        .form = form_of(tensor),
        .is_new = before == nullptr || before->report.is_new || before->elements != tensor.numel(),
        .is_summed = is_summed,
        .was_trainable = before != nullptr ? before->report.is_trainable : is_trainable,
        .began_trainable = is_trainable,
        .is_trainable = is_trainable};
    Entry entry{tensor, report, tensor.scalar_type(), tensor.numel()};
    if (!is_summed && tensor.grad().defined()) {
      entry.old_gradient = tensor.grad();
      entry.old_version = tensor.grad()._version();
    }
    return entry;
  }

  static bool is_plain(const at::Tensor& tensor) {
    return is_summable(tensor) && tensor.layout() == at::kStrided && tensor.numel() > 0 &&
           has_values(tensor);
  }

  Context dist_;
  std::vector<Entry> entries_;
  std::vector<Entry*> summed_;
  std::unique_ptr<distinit::detail::GradientReducer> reducer_;
  SumPlace place_;
  std::list<GradientHook> hooks_;
  /// Those of the latest leaf.
  std::vector<at::Tensor> gradients_;
  /// For each parameter, what a GPU may still have to read.
  std::vector<std::vector<at::Tensor>> offered_;
};

}  // namespace distinit::torch::detail
