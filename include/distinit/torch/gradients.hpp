#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <distinit/error.hpp>
#include <distinit/sum.hpp>
#include <distinit/torch/init.hpp>
#include <distinit/torch/tensors.hpp>
#include <span>
#include <utility>
#include <variant>
#include <vector>

namespace distinit::torch {

namespace detail {

/// The gradients of the parameters of one type, summed as one list.
template <Summable T>
class GradientGroup {
 public:
  GradientGroup(const Context& dist, std::vector<at::Tensor> parameters, int leaves, Label label)
      : parameters_(std::move(parameters)), sum_(dist, leaves, sizes_of(parameters_), label) {
    for (const at::Tensor& parameter : parameters_) {
      totals_.push_back(at::empty(parameter.sizes(), parameter.scalar_type()));
    }
  }

  void begin() {
    sum_.reset();
    for (const at::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
  }

  /// Leaves the gradients undefined, so that autograd moves the next in and adds nothing.
  void add(int leaf) {
    std::vector<at::Tensor> hosts(parameters_.size());
    std::vector<std::span<const T>> gradients(parameters_.size());
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      if (!parameters_[i].grad().defined()) continue;
      hosts[i] = on_host(parameters_[i].grad()).to(totals_[i].scalar_type());
      gradients[i] = elements_of<const T>(hosts[i]);
    }
    sum_.add(leaf, std::span<const std::span<const T>>(gradients));
    for (const at::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
  }

  void finish() {
    std::vector<std::span<T>> totals(totals_.size());
    for (std::size_t i = 0; i < totals_.size(); ++i) totals[i] = elements_of<T>(totals_[i]);
    sum_.finish(std::span<const std::span<T>>(totals));
    for (std::size_t i = 0; i < totals_.size(); ++i) {
      const at::Tensor& parameter = parameters_[i];
      parameter.mutable_grad() = totals_[i].to(parameter.device(), parameter.scalar_type());
    }
  }

 private:
  static std::vector<std::size_t> sizes_of(const std::vector<at::Tensor>& tensors) {
    std::vector<std::size_t> sizes(tensors.size());
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      sizes[i] = static_cast<std::size_t>(tensors[i].numel());
    }
    return sizes;
  }

  std::vector<at::Tensor> parameters_;
  TreeSum<T> sum_;
  /// On the CPU these become the gradients themselves, step after step.
  std::vector<at::Tensor> totals_;
};

}  // namespace detail

/// Sums a model's gradients over a fixed number of leaves (micro-batches) in the tree of `TreeSum`,
/// so that they have the same bits on any number of ranks. Those on a GPU go through host memory.
class GradientSum {
 public:
  /// For those of `parameters` that now require a gradient. Does not communicate. Throws if one is
  /// not of a floating-point type of 16, 32 or 64 bits.
  GradientSum(const Context& dist, const NamedTensors& parameters, int leaves, Label label = {})
      : dist_(dist), my_leaves_(leaves_of(dist, leaves)) {
    for (const auto& [name, tensor] : parameters) {
      if (tensor.requires_grad() && !detail::dtype_for(tensor.scalar_type())) {
        throw Error(ErrorKind::input,
                    c10::str("cannot sum the gradient of '", name, "', which is ",
                             tensor.scalar_type(), "; use Float, Double, Half or BFloat16"));
      }
    }
    add_group<float>(parameters, leaves, label);
    add_group<double>(parameters, leaves, label);
    add_group<Float16>(parameters, leaves, label);
    add_group<BFloat16>(parameters, leaves, label);
  }

  GradientSum(const Context& dist, const Module auto& module, int leaves, Label label = {})
      : GradientSum(dist, parameters_of(module), leaves, label) {}

  [[nodiscard]] LeafRange my_leaves() const noexcept { return my_leaves_; }

  /// Collective. Drops the old gradients; for each of `my_leaves()` calls `seed_leaf` and then
  /// `backward(leaf)`; and sets every `grad()` to the sum over all leaves, until the next call.
  /// A leaf that gives a parameter no gradient counts as zeros. Nothing is divided: for a mean,
  /// divide each leaf's loss by the count over all leaves.
  void compute(std::int64_t step, std::invocable<int> auto&& backward) {
    for_each_group([](auto& group) { group.begin(); });
    for (const int leaf : my_leaves_) {
      seed_leaf(dist_, step, leaf);
      backward(leaf);
      for_each_group([leaf](auto& group) { group.add(leaf); });
    }
    for_each_group([](auto& group) { group.finish(); });
  }

 private:
  using Group = std::variant<detail::GradientGroup<float>, detail::GradientGroup<double>,
                             detail::GradientGroup<Float16>, detail::GradientGroup<BFloat16>>;

  template <Summable T>
  void add_group(const NamedTensors& parameters, int leaves, Label label) {
    std::vector<at::Tensor> members;
    for (const auto& [name, tensor] : parameters) {
      if (tensor.requires_grad() && detail::dtype_for(tensor.scalar_type()) == dtype_of<T>()) {
        members.push_back(tensor);
      }
    }
    if (members.empty()) return;
    groups_.emplace_back(detail::GradientGroup<T>(dist_, std::move(members), leaves, label));
  }

  void for_each_group(const auto& action) {
    for (Group& group : groups_) std::visit(action, group);
  }

  Context dist_;
  LeafRange my_leaves_;
  std::vector<Group> groups_;
};

}  // namespace distinit::torch
