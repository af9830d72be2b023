#pragma once

#include <cstdint>
#include <distinit/group.hpp>
#include <span>
#include <string>

#include "step/table.hpp"
#include "step/values.hpp"

// Each rank of a data-parallel job holds a replica of the model. These functions check that the
// replicas and the ranks' hardware are equal, and restore equality after a micro-batch's writes.

namespace distinit::detail {

/// Returns a hash that is equal on ranks with equal replicas. `value_hashes` are by index in the
/// table.
[[nodiscard]] std::uint64_t replica_hash(const StepTable& table,
                                         std::span<const std::uint64_t> value_hashes);

/// Collective; call it if `replica_hash` differs between ranks. It finds the differing tensor, and
/// refuses the step on all ranks. It accepts a buffer or frozen parameter that some ranks lack or
/// have in another shape, since that is a cache which each rank grows for itself.
void compare_replicas(const Group& group, const StepTable& table,
                      std::span<const std::uint64_t> value_hashes, std::int64_t step);

/// Collective; call it if `RankHardware` differs between ranks. It refuses the step on all ranks.
void refuse_different_hardware(const Group& group, const std::string& own_hardware);

/// Collective. Gives the tensors with these keys rank 0's values. Only the tensors that differ are
/// sent. They travel in `gpu_group`, unless that is null. `hashes` only lends its memory.
void copy_from_rank_zero(const Group& group, const Group* gpu_group, const StepTable& table,
                         TensorValues& values, TensorHashes& hashes,
                         std::span<const std::uint64_t> keys);

}  // namespace distinit::detail
