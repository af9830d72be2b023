#pragma once

#include <concepts>
#include <cstdint>
#include <distinit/detail/step_driver.hpp>
#include <distinit/sum.hpp>
#include <distinit/torch/init.hpp>
#include <distinit/torch/model_source.hpp>
#include <distinit/torch/step_model.hpp>
#include <distinit/torch/tensors.hpp>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

namespace distinit::torch {

/// What a parameter gets that no leaf of a step has used.
enum class Unused {
  zeros,  ///< A gradient of zeros, so that weight decay and momentum still move it.
  none,   ///< No gradient, as in plain LibTorch.
};

/// Sums a model's gradients over a fixed number of leaves (micro-batches) in the tree of `TreeSum`,
/// so that they have the same bits on any number of ranks. If every rank's parameters are on its
/// GPU, the sum runs there.
///
/// A step computes what DDP would compute on `leaves` devices. Each leaf starts from the parameters
/// and buffers as they were when the step began, and afterwards every rank has what leaf 0 wrote to
/// them. The running statistics of BatchNorm and InstanceNorm take in all leaves, in order.
///
/// It follows parameters that are frozen, unfrozen, converted or moved between steps. It also
/// follows those that are added or replaced, in a module that a holder or `std::shared_ptr` owns.
class GradientSum {
 public:
  struct Options {
    /// What a parameter gets that no leaf has used. By default it gets no gradient.
    std::optional<Unused> unused{};
    /// Gradients travel between hosts or GPUs while the backward pass of a rank's last leaf is
    /// still running. The bits are the same.
    bool overlap = false;
    /// The most ranks that the run will ever have. The leaves are then divided into this many runs,
    /// each of which accumulates in place as plain LibTorch does, and the tree adds the runs. That
    /// saves memory and time, and gives other bits than the default.
    std::optional<int> max_ranks{};
  };

  /// Does not communicate. Throws if a parameter that requires a gradient is not of a
  /// floating-point type of 16, 32 or 64 bits. Unused parameters get no gradient.
  /// `model` is a module, or a list of `NamedTensors`.
  template <class Model = NamedTensors>
  GradientSum(const Group& group, const Model& model, int leaves, Label label = {})
      : GradientSum(group, model, leaves, Options(), label) {}

  /// The same with a choice for unused parameters.
  template <class Model = NamedTensors>
  GradientSum(const Group& group, const Model& model, int leaves, Unused unused, Label label = {})
      : GradientSum(group, model, leaves, Options{.unused = unused}, label) {}

  /// The same with options, such as `{.overlap = true}`.
  template <class Model = NamedTensors>
  GradientSum(const Group& group, const Model& model, int leaves, Options options, Label label = {})
      : group_(group),
        dist_(group.job()),
        model_(std::make_unique<detail::TorchModel>(dist_, detail::source_of(model))),
        driver_(distinit::detail::make_step_driver(
            group, *model_,
            {.micro_batches = leaves,
             .max_ranks = options.max_ranks,
             .overlap = options.overlap,
             .unused_get_zeros = options.unused == Unused::zeros},
            label)) {
    if (dist_.options().spot_check > 0) {
      throw Error(ErrorKind::input,
                  "spot_check is not supported for training in C++; turn the option off");
    }
  }

  [[nodiscard]] LeafRange my_leaves() const noexcept { return driver_->own_micro_batches(); }

  /// Collective. Drops the old gradients; for each of `my_leaves()` calls `seed_leaf` and then
  /// `backward(leaf)`; and sets every `grad()` to the sum over all leaves, until the next call.
  /// A leaf that gives a parameter no gradient counts as zeros. Nothing is divided: for a mean,
  /// divide each leaf's loss by the count over all leaves. The generators end as they began.
  /// Throws if `step` has been computed before, since its draws would repeat.
  void compute(std::int64_t step, std::invocable<int> auto&& backward) {
    run(step, std::nullopt, backward);
  }

  /// The same for one of several passes of a step, whose draws differ by the name of `stream`.
  void compute(std::int64_t step, const std::convertible_to<std::string_view> auto& stream,
               std::invocable<int> auto&& backward) {
    run(step, std::string_view(stream), backward);
  }

 private:
  void run(std::int64_t step, std::optional<std::string_view> stream, auto& backward) {
    distinit::detail::StepRequest request{.step = step};
    if (!stream) request.draws = {.index = step};
    try {
      detail::before_collective(group_, [&] { driver_->begin_step(request); });
      {
        // Restore the generators afterwards, or later draws would depend on this rank's last leaf.
        const detail::GeneratorStateGuard guard(dist_);
        for (const int leaf : my_leaves()) {
          seed_leaf_in_stream(dist_, step, leaf, stream.value_or(""));
          detail::before_collective(group_, [&] { driver_->begin_micro_batch(leaf); });
          backward(leaf);
          detail::before_collective(group_, [&] { driver_->end_micro_batch(leaf); });
        }
      }
      detail::before_collective(group_, [&] {
        driver_->end_micro_batches();
        driver_->finish("");
      });
    } catch (...) {
      driver_->abandon();
      throw;
    }
  }

  Group group_;
  Context dist_;
  std::unique_ptr<detail::TorchModel> model_;
  std::unique_ptr<distinit::detail::StepDriver> driver_;
};

}  // namespace distinit::torch
