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
class RunningStatistics {
 public:
  /// `model`, `table` and `values` must outlive it.
  RunningStatistics(StepModel& model, const StepTable& table, TensorValues& values)
      : model_(model), table_(table), values_(values) {}

  void begin_step();
  /// Records the micro-batch's update, and undoes it.
  void end_micro_batch();
  /// The records of this rank's micro-batches, for all ranks' `apply`.
  [[nodiscard]] const std::string& records() const { return records_; }

  /// `records` are those of all ranks, joined in order.
  void apply(std::string_view records);
  void restore();

 private:
  StepModel& model_;
  const StepTable& table_;
  TensorValues& values_;

  /// The mean, the variance and the batch count of each layer in turn.
  std::vector<std::size_t> tensors_;
  std::vector<std::byte> at_start_;
  /// A record holds the values of `tensors_`, and then each layer's uncounted calls.
  std::string records_;
};

}  // namespace distinit::detail
