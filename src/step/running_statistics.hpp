#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "step/table.hpp"
#include "step/values.hpp"

namespace distinit::detail {

/// The running statistics of BatchNorm and InstanceNorm, as if one rank had seen every micro-batch.
///
/// Each micro-batch starts from the values at the start of the step, so its update does not depend
/// on its rank. All ranks then apply all updates in the order of the micro-batches, in float64.
///
/// That rule is only for the layer's own updates. An EMA teacher's statistics are overwritten along
/// with its parameters, and are then micro-batch 0's, like any other buffer.
class RunningStatistics {
 public:
  /// `model`, `table` and `values` must outlive it.
  RunningStatistics(StepModel& model, const StepTable& table, TensorValues& values)
      : model_(model), table_(table), values_(values) {}

  void begin_step();
  /// Records the micro-batch's update, and undoes it. `changed` are the other tensors that it
  /// changed.
  void end_micro_batch(TensorIndices changed);
  /// The records of this rank's micro-batches, for all ranks' `apply`.
  [[nodiscard]] const std::string& records() const { return records_; }

  /// `records` are those of all ranks, joined in order.
  void apply(std::string_view records);
  void restore();

 private:
  [[nodiscard]] std::vector<bool> layers_among_changed_parameters(TensorIndices changed) const;
  /// From values that are laid out as `at_start_` is.
  [[nodiscard]] std::int64_t batch_count(std::size_t layer, const std::byte* values) const;

  StepModel& model_;
  const StepTable& table_;
  TensorValues& values_;

  /// The mean, the variance and the batch count of each layer in turn.
  std::vector<std::size_t> tensors_;
  std::vector<std::byte> at_start_;
  /// Where each of `tensors_` lies in `at_start_`.
  std::vector<std::size_t> offsets_;
  /// A record holds the values of `tensors_`, and then how often each layer has run.
  std::string records_;
};

}  // namespace distinit::detail
