#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "step/table.hpp"
#include "step/values.hpp"

namespace distinit::detail {

/// Updates the running statistics of BatchNorm and InstanceNorm as if one rank had seen every
/// micro-batch.
///
/// Each micro-batch starts from the values at the start of the step, so its update does not depend
/// on its rank. All ranks then apply all updates in the order of the micro-batches, in float64.
///
/// That rule covers only a layer's own updates. If the program overwrites the statistics, as it
/// does for an EMA teacher, they take micro-batch 0's values like any other buffer.
class RunningStatistics {
 public:
  /// `model`, `table` and `values` must outlive it.
  RunningStatistics(StepModel& model, const StepTable& table, TensorValues& values)
      : model_(model), table_(table), values_(values) {}

  void begin_step();
  /// Records the update of micro-batch `index`, and undoes it. `changed` lists the other tensors
  /// that the micro-batch has changed.
  void end_micro_batch(int index, TensorIndices changed);
  /// The records of this rank's micro-batches. Every rank needs them for `apply`.
  [[nodiscard]] const std::string& records() const { return records_; }

  /// Applies the updates. `records` are those of all ranks, concatenated in any order.
  void apply(std::string_view records);
  /// Restores the values at the start of the step.
  void restore();

 private:
  [[nodiscard]] std::vector<bool> layers_among_changed_parameters(TensorIndices changed) const;
  /// Reads a layer's batch count from `values`, which are laid out like `at_start_`.
  [[nodiscard]] std::int64_t batch_count(std::size_t layer, const std::byte* values) const;

  StepModel& model_;
  const StepTable& table_;
  TensorValues& values_;

  /// The table indices of the mean, the variance and the batch count of each layer in turn.
  std::vector<std::size_t> tensors_;
  std::vector<std::byte> at_start_;
  /// Where each of `tensors_` lies in `at_start_`.
  std::vector<std::size_t> offsets_;
  /// One record for each micro-batch. It holds the values of `tensors_`, each layer's calls, and
  /// the micro-batch's index.
  std::string records_;
};

}  // namespace distinit::detail
