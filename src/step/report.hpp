#pragma once

#include <cstdint>
#include <distinit/group.hpp>
#include <string>
#include <vector>

#include "collective/call.hpp"

namespace distinit::detail {

/// All that one rank tells the others after its micro-batches of a step. It travels in one
/// exchange. In a plain step the lists are empty, so its size does not grow with the model.
struct StepReport {
  /// Hashes that must be equal on all ranks.
  std::uint64_t replica_hash = 0;
  std::uint64_t hardware_hash = 0;

  bool has_worked = false;
  /// The positions among the summed parameters of those that got no gradient, if it `has_worked`.
  std::vector<std::uint32_t> unused{};
  /// The keys of the tensors that were written in place.
  std::vector<std::uint64_t> written{};
  /// What micro-batch 0 has assigned.
  std::string assignments{};
  std::string running_statistics{};
  std::string results{};
};

/// The collective `call`. Returns the reports of all ranks, in order.
[[nodiscard]] std::vector<StepReport> exchange_reports(const Group& group, const Call& call,
                                                       const StepReport& own);

}  // namespace distinit::detail
