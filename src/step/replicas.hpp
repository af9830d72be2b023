#pragma once

#include <cstdint>
#include <distinit/group.hpp>
#include <span>
#include <string>

#include "step/table.hpp"
#include "step/values.hpp"

// Checks that the ranks hold one model on one kind of hardware, and keeps it so.

namespace distinit::detail {

/// Equal on ranks whose tables and values are equal. `value_hashes` are by index in the table.
[[nodiscard]] std::uint64_t replica_hash(const StepTable& table,
                                         std::span<const std::uint64_t> value_hashes);

/// Collective, for ranks whose `replica_hash` differs. Finds the tensor, and refuses the step on
/// all ranks. A buffer or frozen parameter that only some ranks have, or in another shape, is let
/// pass. It is a cache that each rank has grown for itself.
void compare_replicas(const Group& group, const StepTable& table,
                      std::span<const std::uint64_t> value_hashes, std::int64_t step);

/// Collective, for ranks whose `RankHardware` differs. Refuses the step on all ranks.
void refuse_unlike_hardware(const Group& group, const std::string& own_hardware);

/// Collective. Gives the tensors with these keys rank 0's values. Only those that differ travel.
void copy_from_rank_zero(const Group& group, const StepTable& table, TensorValues& values,
                         std::span<const std::uint64_t> keys);

}  // namespace distinit::detail
