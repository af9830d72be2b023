#pragma once

#include <concepts>
#include <cstdint>
#include <distinit/detail/gradient_check.hpp>
#include <distinit/log.hpp>
#include <distinit/sum.hpp>
#include <distinit/torch/init.hpp>
#include <distinit/torch/parameters.hpp>
#include <distinit/torch/tensors.hpp>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace distinit::torch {

/// What a parameter gets that no leaf of a step has used.
enum class Unused {
  zeros,  ///< A gradient of zeros, so that weight decay and momentum still move it.
  none,   ///< No gradient, as in plain LibTorch.
};

namespace detail {

/// What a `GradientSum` sums.
struct Model {
  std::function<NamedTensors()> parameters;
  /// The name of a layer that is training and keeps running statistics, or nothing.
  std::function<std::string()> layer_with_statistics = [] { return std::string(); };
};

inline Model model_of(const NamedTensors& parameters) {
  return {[parameters] { return parameters; }};
}

/// A module is read again at each step only if it can be kept alive: one that is held by value may
/// be moved or destroyed.
Model model_of(const Module auto& module) {
  if constexpr (requires { module.weak_from_this().lock()->named_modules(); }) {
    if (const auto held = module.weak_from_this().lock()) {
      return {[held] { return parameters_of(*held); },
              [held] {
                for (const auto& layer : held->named_modules()) {
                  if (layer.value()->is_training() &&
                      layer.value()->named_buffers(/*recurse=*/false).contains("running_mean"))
                    return layer.key().empty() ? layer.value()->name() : layer.key();
                }
                return std::string();
              }};
    }
  }
  return model_of(parameters_of(module));
}

}  // namespace detail

/// Sums a model's gradients over a fixed number of leaves (micro-batches) in the tree of `TreeSum`,
/// so that they have the same bits on any number of ranks. If every rank's parameters are on its
/// GPU, the sum runs there.
///
/// It follows parameters that are frozen, unfrozen, converted or moved between steps. It also
/// follows those that are added or replaced, in a module that a holder or `std::shared_ptr` owns.
class GradientSum {
 public:
  struct Options {
    /// If unset, they get zeros, with one warning.
    std::optional<Unused> unused{};
    /// Gradients travel between hosts or GPUs while the backward pass of a rank's last leaf is
    /// still running. The bits are the same.
    bool overlap = false;
  };

  /// Does not communicate. Throws if a parameter that requires a gradient is not of a
  /// floating-point type of 16, 32 or 64 bits. Unused parameters get zeros, with one warning.
  GradientSum(const Group& group, const NamedTensors& parameters, int leaves, Label label = {})
      : GradientSum(detail::model_of(parameters), group, leaves, Options(), label) {}

  GradientSum(const Group& group, const Module auto& module, int leaves, Label label = {})
      : GradientSum(detail::model_of(module), group, leaves, Options(), label) {}

  /// The same with a choice for unused parameters, and no warning.
  GradientSum(const Group& group, const NamedTensors& parameters, int leaves, Unused unused,
              Label label = {})
      : GradientSum(detail::model_of(parameters), group, leaves, {.unused = unused}, label) {}

  GradientSum(const Group& group, const Module auto& module, int leaves, Unused unused,
              Label label = {})
      : GradientSum(detail::model_of(module), group, leaves, {.unused = unused}, label) {}

  /// The same with options, such as `{.overlap = true}`.
  GradientSum(const Group& group, const NamedTensors& parameters, int leaves, Options options,
              Label label = {})
      : GradientSum(detail::model_of(parameters), group, leaves, options, label) {}

  GradientSum(const Group& group, const Module auto& module, int leaves, Options options,
              Label label = {})
      : GradientSum(detail::model_of(module), group, leaves, options, label) {}

  [[nodiscard]] LeafRange my_leaves() const noexcept { return my_leaves_; }

  /// Collective. Drops the old gradients; for each of `my_leaves()` calls `seed_leaf` and then
  /// `backward(leaf)`; and sets every `grad()` to the sum over all leaves, until the next call.
  /// A leaf that gives a parameter no gradient counts as zeros. Nothing is divided: for a mean,
  /// divide each leaf's loss by the count over all leaves. The generators end as they began.
  void compute(std::int64_t step, std::invocable<int> auto&& backward) {
    run(step, std::nullopt, backward);
  }

  /// The same for one of several passes of a step, whose draws differ by the name of `stream`.
  void compute(std::int64_t step, const std::convertible_to<std::string_view> auto& stream,
               std::invocable<int> auto&& backward) {
    run(step, std::string_view(stream), backward);
  }

 private:
  GradientSum(detail::Model model, const Group& group, int leaves, Options options, Label label)
      : group_(group),
        dist_(group.job()),
        my_leaves_(leaves_of(group, leaves)),
        model_(std::move(model)),
        parameters_(group, leaves, options.overlap, label),
        check_(group, leaves,
               options.unused ? std::optional(options.unused == Unused::zeros) : std::nullopt,
               label) {
    parameters_.read(model_.parameters());
    parameters_.drop_gradients_of_frozen();
  }

  void run(std::int64_t step, std::optional<std::string_view> stream, auto& backward) {
    warn_of_layers();
    detail::before_collective(group_, [&] { parameters_.read(model_.parameters()); });
    parameters_.choose_place();
    detail::before_collective(group_, [&] { parameters_.prepare(); });
    parameters_.begin();
    try {
      // Else later draws would go on from this rank's last leaf.
      const detail::GeneratorsKept kept(dist_);
      for (const int leaf : my_leaves_) {
        detail::before_collective(group_, [&] { parameters_.begin_leaf(leaf); });
        seed_leaf_in_stream(dist_, step, leaf, stream.value_or(""));
        backward(leaf);
        detail::before_collective(group_, [&] { parameters_.end_leaf(leaf); });
      }
    } catch (...) {
      parameters_.abandon();
      throw;
    }
    distinit::detail::StepReport report{
        .step = step, .names_stream = stream.has_value(), .has_worked = !my_leaves_.empty()};
    parameters_.describe(model_.parameters(), /*with_values=*/group_.size() > 1, report);
    parameters_.finish(check_.settle(report));
  }

  void warn_of_layers() {
    if (group_.rank() != 0 || has_warned_of_layers_) return;
    const std::string layer = model_.layer_with_statistics();
    if (layer.empty()) return;
    has_warned_of_layers_ = true;
    log(LogLevel::warn,
        "the bits will depend on the number of ranks: '" + layer +
            "': running statistics see only this rank's leaves; use GroupNorm, "
            "LayerNorm or track_running_stats(false), or freeze the layer with eval()");
  }

  Group group_;
  Context dist_;
  LeafRange my_leaves_;
  detail::Model model_;
  detail::Parameters parameters_;
  distinit::detail::GradientCheck check_;
  bool has_warned_of_layers_ = false;
};

}  // namespace distinit::torch
