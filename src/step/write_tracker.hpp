#pragma once

#include <cstddef>
#include <cstdint>
#include <distinit/detail/step_driver.hpp>
#include <distinit/group.hpp>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "step/table.hpp"
#include "step/values.hpp"

namespace distinit::detail {

/// Notices by their values which tensors this rank's micro-batches write, and undoes the writes.
///
/// A copy of the whole model in every step would cost too much, so only some tensors are tracked. A
/// tracked tensor has a copy, and is hashed after each micro-batch. Any other tensor is hashed only
/// at the start and the end of a step, and a write to it is an error. All ranks track the same
/// tensors:
///
/// - every tensor in its first step, and from then on each one that a micro-batch has written;
/// - buffers and frozen parameters, smallest first, up to a budget that an EMA teacher fits into;
/// - the trained parameters of a small model.
///
/// A sharded tensor is never tracked, since other ranks read it while a micro-batch runs.
class WriteTracker {
 public:
  /// `model`, `table` and `values` must outlive it.
  WriteTracker(const Group& group, const StepOptions& options, StepModel& model,
               const StepTable& table, TensorValues& values);

  void begin_step();
  /// Returns the model to its state at the start of the step. If this rank has no other
  /// micro-batch, values that were written in place stay. Returns the tensors that the micro-batch
  /// has changed.
  [[nodiscard]] std::vector<std::size_t> end_micro_batch(int index);
  /// Call this after the rank's last micro-batch. Returns an error message if an untracked tensor
  /// was written, or else "".
  [[nodiscard]] std::string end_micro_batches(std::int64_t step);

  /// The hashes for the ranks to compare, by index in the table. A tracked tensor's hash is of its
  /// values at the start of the step. Any other tensor's is of its values at the end, except that a
  /// sharded one has 0.
  [[nodiscard]] const std::vector<std::uint64_t>& hashes() const { return hashes_; }
  /// The keys of the tensors that this rank's micro-batches have written in place.
  [[nodiscard]] std::vector<std::uint64_t> written_keys() const;
  /// What micro-batch 0 has assigned, on the rank that ran it.
  [[nodiscard]] const std::string& assignments() const { return assignments_; }

  /// Gives the written tensors the values that this rank's first micro-batch left.
  /// `written_anywhere` are the keys that any rank has written, which are tracked from now on.
  void keep_first_writes(std::span<const std::uint64_t> written_anywhere);
  /// Undoes the writes of a step that is left early.
  void abandon();

 private:
  struct Copies {
    ValueCopy at_start;
    std::optional<std::uint64_t> hash_at_start;
    ValueCopy after_first_micro_batch;
  };

  [[nodiscard]] std::vector<bool> choose_permanent() const;
  [[nodiscard]] std::vector<std::size_t> own_share_of_untracked() const;
  void copy_start_values(TensorIndices tensors, const std::vector<bool>& is_permanent);
  void take_hashes(TensorIndices tensors);
  [[nodiscard]] std::vector<std::size_t> changed_among(TensorIndices tensors);
  [[nodiscard]] std::vector<TensorAddress> places_of(TensorIndices tensors,
                                                     ValueCopy Copies::* copy);

  StepModel& model_;
  const StepTable& table_;
  TensorValues& values_;
  // This rank's first micro-batch, and whether this rank or any rank has more than one.
  int first_micro_batch_;
  bool this_rank_has_several_;
  bool any_rank_has_several_;
  int rank_;
  int ranks_;

  /// The copies by key. They last from step to step, so that an unchanged tensor is copied only
  /// once.
  std::unordered_map<std::uint64_t, Copies> copies_;
  std::unordered_set<std::uint64_t> ever_written_;

  // These describe the current step.
  std::vector<std::size_t> tracked_;
  std::vector<std::size_t> untracked_;
  /// The untracked tensors whose hashes this rank took at the start.
  std::vector<std::size_t> own_share_;
  std::vector<std::uint64_t> hashes_;
  /// The sharded tensors, and by position the hashes of this rank's shards at the start.
  std::vector<std::size_t> sharded_;
  std::vector<std::uint64_t> shard_hashes_;
  std::vector<bool> is_written_;
  std::vector<std::size_t> written_by_first_;
  std::string assignments_;
};

}  // namespace distinit::detail
