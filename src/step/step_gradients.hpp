#pragma once

#include <distinit/detail/step_driver.hpp>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "gradients/gradient_reducer.hpp"
#include "step/dealing.hpp"
#include "step/report.hpp"
#include "step/table.hpp"
#include "step/values.hpp"

namespace distinit::detail {

/// Brings a step's gradients from the model to a `GradientReducer`, and the totals back.
///
/// Within a leaf, autograd accumulates the micro-batches in place. When the leaf ends, its
/// gradients are taken from the model. Two kinds of step need no reducer. The caller sums the
/// gradients of a sharded model. And if a single rank has a single leaf, autograd's gradients are
/// the sum.
class StepGradients {
 public:
  /// `model`, `table` and `values` must outlive it.
  StepGradients(const Group& group, const StepOptions& options, const Dealing& dealing,
                StepModel& model, const StepTable& table, TensorValues& values, Label label);

  /// The reducer also chooses where the rest of the step's work runs.
  [[nodiscard]] GradientReducer& reducer() const { return *reducer_; }

  /// These two are those of `GradientReducer`.
  void prepare();
  void begin_step(bool are_layouts_equal);

  /// Call both for each of the rank's micro-batches, even for one without samples.
  void begin_micro_batch(int index);
  void end_micro_batch(int index);
  /// Fills in the gradients' part of the rank's report.
  void end_micro_batches(StepReport& report);

  /// Collective. Sets the gradients. A parameter that no rank has used gets none, or zeros.
  void finish(std::span<const StepReport> reports);
  void abandon();

 private:
  void keep_own_gradients();
  /// Throws unless the step has reached this micro-batch, and has or has not begun it.
  void require_position(int micro_batch, bool has_begun) const;

  Dealing dealing_;
  bool is_sharded_;
  /// Whether the job has one rank and one leaf.
  bool has_nothing_to_add_;
  bool unused_get_zeros_;
  StepModel& model_;
  const StepTable& table_;
  TensorValues& values_;
  /// Autograd's hooks share the reducer, since a loop that was never closed may leave them
  /// installed.
  std::shared_ptr<GradientReducer> reducer_;

  // These describe the current step.
  bool uses_reducer_ = false;
  /// Unset outside a step.
  std::optional<int> next_micro_batch_;
  bool is_in_micro_batch_ = false;
  int leaf_ = 0;
  /// Whether one of this rank's leaves has given each summed parameter a gradient.
  std::vector<bool> is_used_;
};

}  // namespace distinit::detail
