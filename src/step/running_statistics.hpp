#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "step/dealing.hpp"
#include "step/report.hpp"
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
///
/// If the step runs on GPUs, the values stay there, and the host reads only the layers' batch
/// counts.
class RunningStatistics {
 public:
  /// `model`, `table` and `values` must outlive it.
  RunningStatistics(const Dealing& dealing, StepModel& model, const StepTable& table,
                    TensorValues& values)
      : dealing_(dealing), model_(model), table_(table), values_(values) {}

  void begin_step();
  /// Records the values that micro-batch `index` has left, and restores the earlier ones.
  void end_micro_batch(int index);
  /// Fills in the statistics' part of the rank's report. For each micro-batch, `changed` lists the
  /// other tensors that it has changed.
  void end_micro_batches(std::span<const std::vector<std::size_t>> changed, StepReport& report);

  /// Collective on GPUs, where the records travel in `gpu_group`. Applies the updates of all ranks.
  void apply(std::span<const StepReport> reports, const Group* gpu_group);
  /// Restores the values at the start of the step.
  void restore();

 private:
  /// One of this rank's micro-batches.
  struct Turn {
    int micro_batch;
    std::vector<LayerActivity> activity;
  };
  /// One micro-batch of any rank.
  struct Record {
    std::int64_t micro_batch;
    /// Where its values lie among those of all ranks.
    std::size_t offset;
    /// How often it has called each layer.
    std::span<const std::int64_t> calls;
  };
  /// A tensor's position in `statistics_`, and the index of its first `UpdateTerm`.
  struct PlannedUpdate {
    std::size_t position;
    std::size_t first_term;
  };

  [[nodiscard]] std::vector<bool> layers_among_changed_parameters(TensorIndices changed) const;
  /// A layer's batch count after this many of the rank's micro-batches, each of which was undone.
  [[nodiscard]] std::int64_t batch_count(std::size_t layer, std::size_t turns) const;
  [[nodiscard]] std::vector<Record> records_in(std::span<const StepReport> reports) const;
  /// Collective on GPUs. Returns the recorded values of all ranks, in the order of the ranks.
  [[nodiscard]] const ValueBuffer& gather_values(std::span<const StepReport> reports,
                                                 const Group* gpu_group);
  void run_updates(std::span<const PlannedUpdate> planned,
                   std::span<const device::UpdateTerm> terms, std::size_t term_count,
                   Address recorded);

  Dealing dealing_;
  StepModel& model_;
  const StepTable& table_;
  TensorValues& values_;

  std::uint64_t packed_generation_ = 0;
  /// The mean, the variance and the batch count of each layer in turn.
  PackedTensors statistics_;
  /// The batch counts alone.
  PackedTensors counts_;

  /// `apply` turns these values into the result.
  ValueBuffer at_start_;
  /// The values after each of this rank's micro-batches, and after those of all ranks.
  ValueBuffer own_records_;
  ValueBuffer all_records_;
  /// The counts at the start and after each of this rank's micro-batches, where the host can read
  /// them.
  ValueBuffer recorded_counts_;
  /// The terms of the updates, on their way to the GPU and there.
  ValueBuffer pinned_terms_;
  ValueBuffer terms_on_gpu_;
  std::vector<Turn> turns_;
};

}  // namespace distinit::detail
