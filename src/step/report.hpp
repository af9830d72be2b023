#pragma once

#include <cstdint>
#include <distinit/group.hpp>
#include <string>
#include <vector>

#include "collective/call.hpp"

namespace distinit::detail {

/// Everything that one rank tells the others before its micro-batches of a step.
struct StepOpening {
  bool can_use_gpu = false;
  /// That of the `GradientReducer`.
  std::uint64_t layout_hash = 0;
  /// The caller's own bytes.
  std::string announcement{};
};

/// Everything that one rank tells the others after its micro-batches of a step. All of it travels
/// in one exchange. In an ordinary step the lists are empty, so the size does not grow with the
/// model.
struct StepReport {
  /// Hashes that must be equal on all ranks.
  std::uint64_t replica_hash = 0;
  std::uint64_t hardware_hash = 0;

  bool has_run_micro_batch = false;
  /// The result of `GradientReducer::end_leaves`.
  bool has_overlap_surprise = false;
  /// The parameters that got no gradient, as positions among the summed ones. It is empty if the
  /// rank ran no micro-batch.
  std::vector<std::uint32_t> unused{};
  /// The keys of the tensors that were written in place.
  std::vector<std::uint64_t> written{};
  /// The framework's description of what micro-batch 0 has assigned, such as a new buffer.
  std::string assignments{};
  /// For each of the rank's micro-batches, its index and then its calls of each normalization
  /// layer.
  std::vector<std::int64_t> layer_calls{};
  /// The running statistics after each of those micro-batches, unless they stay on the GPU.
  std::string running_statistics{};
  /// The caller's own bytes, such as losses.
  std::string results{};
};

/// Collective. These return the messages of all ranks, in rank order. `call` describes the
/// collective.
[[nodiscard]] std::vector<StepOpening> exchange_openings(const Group& group, const Call& call,
                                                         StepOpening own);
[[nodiscard]] std::vector<StepReport> exchange_reports(const Group& group, const Call& call,
                                                       StepReport own);

}  // namespace distinit::detail
