#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <cstddef>
#include <distinit/detail/gradient_check.hpp>
#include <distinit/error.hpp>
#include <distinit/sum.hpp>
#include <distinit/torch/tensors.hpp>
#include <optional>
#include <span>
#include <string>
#include <tuple>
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
};

/// The gradients of the parameters of one type, summed as one list.
template <Summable T>
class GradientGroup {
 public:
  void begin(const Group& group, std::span<const Entry> entries, int leaves, Label label) {
    members_.clear();
    std::vector<std::size_t> sizes;
    for (std::size_t i = 0; i < entries.size(); ++i) {
      if (!entries[i].report.is_summed || dtype_for(entries[i].type) != dtype_of<T>()) continue;
      members_.push_back(i);
      sizes.push_back(static_cast<std::size_t>(entries[i].elements));
    }
    if (sizes != sizes_) {
      sum_.emplace(group, leaves, sizes, label);
      totals_.clear();
      for (const std::size_t i : members_)
        totals_.push_back(at::empty({entries[i].elements}, entries[i].type));
      sizes_ = std::move(sizes);
    }
    if (sum_) sum_->reset();
  }

  /// Leaves the gradients undefined, so that autograd moves the next in and adds nothing.
  void add(int leaf, std::span<Entry> entries) {
    if (members_.empty()) return;
    std::vector<at::Tensor> hosts(members_.size());
    std::vector<std::span<const T>> gradients(members_.size());
    for (std::size_t i = 0; i < members_.size(); ++i) {
      Entry& entry = entries[members_[i]];
      const at::Tensor gradient = std::exchange(entry.tensor.mutable_grad(), {});
      if (!gradient.defined() || !entry.still_fits()) continue;
      entry.report.is_used = true;
      hosts[i] = on_host(entry.report.name, gradient).to(entry.type);
      gradients[i] = elements_of<const T>(hosts[i]);
    }
    sum_->add(leaf, std::span<const std::span<const T>>(gradients));
  }

  void finish(std::span<const Entry> entries, const std::vector<bool>& gets_total) {
    if (members_.empty()) return;
    std::vector<std::span<T>> totals(totals_.size());
    for (std::size_t i = 0; i < totals_.size(); ++i) totals[i] = elements_of<T>(totals_[i]);
    sum_->finish(std::span<const std::span<T>>(totals));
    for (std::size_t i = 0; i < totals_.size(); ++i) {
      if (!gets_total[members_[i]]) continue;
      const at::Tensor& parameter = entries[members_[i]].tensor;
      const at::Tensor& total = totals_[i].resize_(parameter.sizes());
      // Fused optimizers need a gradient to be laid out as its parameter is.
      parameter.mutable_grad() = parameter.is_contiguous() ? total.to(parameter.device())
                                                           : at::empty_like(parameter).copy_(total);
    }
  }

 private:
  std::vector<std::size_t> members_;
  std::vector<std::size_t> sizes_;
  std::optional<TreeSum<T>> sum_;
  /// On the CPU these become the gradients themselves, step after step.
  std::vector<at::Tensor> totals_;
};

class Parameters {
 public:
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
  }

  void begin(const Group& group, int leaves, Label label) {
    for_each_group([&](auto& of_type) { of_type.begin(group, entries_, leaves, label); });
    drop_gradients();
  }

  /// They may be left from an earlier sum, and an optimizer would apply them for ever.
  void drop_gradients_of_frozen() {
    for (const Entry& entry : entries_) {
      if (!entry.report.is_summed) entry.tensor.mutable_grad().reset();
    }
  }

  void drop_gradients() {
    for (const Entry& entry : entries_) {
      if (entry.report.is_summed) entry.tensor.mutable_grad().reset();
    }
  }

  void add(int leaf) {
    for_each_group([&](auto& group) { group.add(leaf, entries_); });
  }

  /// Fills in the parameters, which are `now` the module's. A job of one compares no values.
  void describe(const NamedTensors& now, bool with_values, distinit::detail::StepReport& report) {
    report.changed = first_change(now);
    for (Entry& entry : entries_) {
      entry.report.is_trainable = entry.tensor.requires_grad();
      ParameterReport& parameter = report.parameters.emplace_back(entry.report);
      if (with_values && is_plain(entry.tensor)) {
        parameter.sample = entry.tensor.detach().as_strided({}, {}).item<double>();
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
    for_each_group([&](auto& group) { group.finish(entries_, gets_total); });
    for (Entry& entry : entries_) entry.report.is_new = false;
  }

 private:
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

  void for_each_group(const auto& action) {
    std::apply([&](auto&... group) { (action(group), ...); }, groups_);
  }

  std::vector<Entry> entries_;
  std::tuple<GradientGroup<float>, GradientGroup<double>, GradientGroup<Float16>,
             GradientGroup<BFloat16>>
      groups_;
};

}  // namespace distinit::torch::detail
