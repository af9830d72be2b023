#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <distinit/group.hpp>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "step/dealing.hpp"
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
///
/// On a GPU, the host does not wait for a micro-batch's hashes. It queues every copy that may be
/// needed, and the kernel compares the hashes. The host reads them all in `end_micro_batches`.
class WriteTracker {
 public:
  /// `model`, `table` and `values` must outlive it.
  WriteTracker(const Group& group, const Dealing& dealing, bool is_sharded, StepModel& model,
               const StepTable& table, TensorValues& values);

  void begin_step();
  /// Returns the model to its state at the start of the step. If this rank has no other
  /// micro-batch, values that were written in place stay.
  void end_micro_batch(int index);
  /// Call this after the rank's last micro-batch, and before the members below. Returns an error
  /// message if an untracked tensor was written, or else "".
  [[nodiscard]] std::string end_micro_batches(std::int64_t step);

  /// For each micro-batch that this rank has run, the tensors that it has written or assigned.
  [[nodiscard]] const std::vector<std::vector<std::size_t>>& changed() const { return changed_; }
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
    ValueBuffer at_start;
    /// The hash of the values in `at_start`, if the host knows it.
    std::optional<std::uint64_t> hash;
    /// Whether the program has changed the tensor between two steps.
    bool keeps_changing = false;
    ValueBuffer after_first_micro_batch;
  };
  /// Tensors and their places in one of the `Copies`, for one call of `TensorValues`.
  struct CopyList {
    std::vector<std::size_t> tensors;
    std::vector<ValuePlace> places;
  };

  void choose_tracked();
  [[nodiscard]] std::vector<bool> choose_permanent() const;
  [[nodiscard]] std::vector<std::size_t> own_share_of_untracked() const;
  [[nodiscard]] Residence residence_of_copy(std::size_t index, bool is_used_often) const;
  void copy_start_values();
  void undo_writes(const TensorHashes& now, bool is_first);
  void note_start_hashes();
  /// The tracked tensors whose hashes `now` differ from those at the start.
  [[nodiscard]] std::vector<std::size_t> written_by(const TensorHashes& now);
  [[nodiscard]] std::vector<ValuePlace> places_of(TensorIndices tensors,
                                                  ValueBuffer Copies::* copy);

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

  // These last until the table changes, or a tensor is written for the first time.
  std::uint64_t chosen_generation_ = 0;
  /// By index in the table, whether a tensor is tracked in every step and not only in its first.
  std::vector<bool> is_permanent_;
  std::vector<std::size_t> tracked_;
  /// By position in `tracked_`. It is null for a tensor that needs no copy.
  std::vector<Copies*> copies_of_tracked_;
  std::vector<std::size_t> untracked_;
  /// The untracked tensors whose hashes this rank takes at the start too.
  std::vector<std::size_t> own_share_;
  std::vector<std::size_t> sharded_;

  // These describe the current step.
  TensorHashes tracked_at_start_;
  /// Whether the host has yet to store `tracked_at_start_` in the copies.
  bool has_unread_start_hashes_ = false;
  /// One for each entry of `changed_`. Any further ones only keep their memory.
  std::deque<TensorHashes> tracked_after_micro_batch_{1};
  TensorHashes own_share_at_start_;
  TensorHashes untracked_at_end_;
  TensorHashes sharded_at_start_;
  TensorHashes sharded_at_end_;

  std::vector<std::vector<std::size_t>> changed_;
  std::vector<std::uint64_t> hashes_;
  std::vector<bool> is_written_;
  bool has_kept_first_ = false;
  std::vector<std::size_t> written_by_first_;
  std::string assignments_;
};

}  // namespace distinit::detail
