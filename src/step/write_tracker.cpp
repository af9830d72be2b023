// Detects and undoes a micro-batch's writes to the model, so that every micro-batch starts from the
// same values. A "tracked" tensor is copied, and hashed after each micro-batch. The other tensors
// are hashed only at the start and the end of a step, and a write to one of them is an error.

#include "step/write_tracker.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tuple>
#include <utility>

namespace distinit::detail {
namespace {

/// Trained parameters are all tracked if they take at most this many bytes together.
constexpr std::size_t small_model_bytes = std::size_t{4} << 20U;
/// Buffers and frozen parameters are tracked up to the size of the trained ones, and this much
/// more.
constexpr std::size_t extra_budget_bytes = std::size_t{64} << 20U;
/// The copies of a tensor up to this size lie on its GPU from the start.
constexpr std::size_t small_tensor_bytes = std::size_t{256} << 10U;

std::size_t bytes_of_summed(const StepTable& table) {
  std::size_t bytes = 0;
  for (const std::size_t index : table.summed()) bytes += table[index].bytes;
  return bytes;
}

}  // namespace

WriteTracker::WriteTracker(const Group& group, const Dealing& dealing, bool is_sharded,
                           StepModel& model, const StepTable& table, TensorValues& values)
    : model_(model),
      table_(table),
      values_(values),
      first_micro_batch_(is_sharded ? group.rank() : dealing.own_micro_batches().first),
      // A rank has equally many micro-batches whether or not they are dealt in rounds.
      this_rank_has_several_(dealing.own_micro_batches().size() > 1),
      any_rank_has_several_(dealing.has_any_rank_several()),
      rank_(group.rank()),
      ranks_(group.size()) {}

void WriteTracker::begin_step() {
  // After a step that was left, nobody knows what the copies hold.
  if (std::exchange(has_unread_start_hashes_, true)) {
    for (auto& [key, copies] : copies_) copies.hash.reset();
  }
  if (chosen_generation_ != table_.generation()) choose_tracked();
  changed_.clear();
  has_kept_first_ = false;
  assignments_.clear();

  values_.hash(tracked_, tracked_at_start_);
  values_.hash(own_share_, own_share_at_start_);
  values_.hash(sharded_, sharded_at_start_);
  copy_start_values();
}

void WriteTracker::end_micro_batch(int index) {
  if (changed_.size() == tracked_after_micro_batch_.size())
    tracked_after_micro_batch_.emplace_back();
  TensorHashes& now = tracked_after_micro_batch_[changed_.size()];
  values_.hash(tracked_, now);
  const bool is_first = index == first_micro_batch_;
  auto [assignments, assigned] =
      model_.undo_assignments([&] { return written_by(now); }, /*keeps_values=*/is_first);
  if (index == 0) assignments_ = std::move(assignments);
  changed_.push_back(std::move(assigned));
  if (this_rank_has_several_) undo_writes(now, is_first);
}

std::string WriteTracker::end_micro_batches(std::int64_t step) {
  // A single rank with one micro-batch has nothing to undo, and no other rank to compare with.
  const bool checks_untracked = ranks_ > 1 || any_rank_has_several_;
  const TensorIndices untracked = checks_untracked ? TensorIndices(untracked_) : TensorIndices();
  values_.hash(untracked, untracked_at_end_);
  values_.hash(sharded_, sharded_at_end_);
  values_.wait();

  note_start_hashes();
  for (std::size_t position = 0; position < untracked.size(); ++position)
    hashes_[untracked[position]] = values_.hash_at(untracked_at_end_, position);
  is_written_.assign(table_.size(), false);
  written_by_first_.clear();
  for (std::size_t turn = 0; turn < changed_.size(); ++turn) {
    const std::vector<std::size_t> written = written_by(tracked_after_micro_batch_[turn]);
    for (const std::size_t index : written) is_written_[index] = true;
    changed_[turn].insert(changed_[turn].end(), written.begin(), written.end());
    if (turn == 0 && has_kept_first_) written_by_first_ = written;
  }

  for (std::size_t position = 0; position < sharded_.size(); ++position) {
    if (values_.hash_at(sharded_at_end_, position) != values_.hash_at(sharded_at_start_, position))
      return describe_write_to_shard(table_[sharded_[position]], step);
  }
  std::size_t position = 0;
  while (position < own_share_.size() &&
         hashes_[own_share_[position]] == values_.hash_at(own_share_at_start_, position))
    ++position;
  if (position == own_share_.size()) return "";
  return fmt::format(
      "{} was written inside a micro-batch of step {}, which cannot be undone: distinit keeps no "
      "copy of a large tensor that did not change in its first step. Write it between steps, on "
      "all ranks",
      table_[own_share_[position]].title(), step);
}

std::vector<std::uint64_t> WriteTracker::written_keys() const {
  std::vector<std::uint64_t> keys;
  for (const std::size_t index : tracked_) {
    if (is_written_[index]) keys.push_back(table_[index].key);
  }
  return keys;
}

void WriteTracker::keep_first_writes(std::span<const std::uint64_t> written_anywhere) {
  values_.write(written_by_first_, places_of(written_by_first_, &Copies::after_first_micro_batch));
  for (const std::uint64_t key : written_anywhere) {
    if (ever_written_.insert(key).second) chosen_generation_ = 0;
  }
}

void WriteTracker::abandon() {
  TensorHashes& now = tracked_after_micro_batch_.front();
  values_.hash(tracked_, now);
  std::vector<std::size_t> written = written_by(now);
  static_cast<void>(model_.undo_assignments([&] { return written; }, /*keeps_values=*/false));
  // A loop may be closed long after it was left, and the program may have loaded weights since.
  std::vector<std::size_t> restored;
  for (const std::size_t index : written) {
    const StepTable::Entry& entry = table_[index];
    if (copies_.contains(entry.key) && (!entry.is_summed || ever_written_.contains(entry.key)))
      restored.push_back(index);
  }
  values_.write(restored, places_of(restored, &Copies::at_start));
}

/// Sorts the table's tensors into the lists, and drops the copies that are no longer needed.
void WriteTracker::choose_tracked() {
  chosen_generation_ = table_.generation();
  is_permanent_ = choose_permanent();
  tracked_.clear();
  copies_of_tracked_.clear();
  untracked_.clear();
  sharded_.clear();
  std::unordered_map<std::uint64_t, Copies> earlier = std::exchange(copies_, {});
  for (std::size_t index = 0; index < table_.size(); ++index) {
    const StepTable::Entry& entry = table_[index];
    if (entry.bytes == 0) continue;
    if (entry.is_sharded) {
      sharded_.push_back(index);
    } else if (entry.is_running_statistic || !(is_permanent_[index] || entry.is_new)) {
      untracked_.push_back(index);
    } else {
      tracked_.push_back(index);
      const bool needs_copy = is_permanent_[index] || this_rank_has_several_;
      copies_of_tracked_.push_back(
          needs_copy ? &(copies_[entry.key] = std::move(earlier[entry.key])) : nullptr);
    }
  }
  // If no rank has a second micro-batch, a write needs no undoing. It only has to be the same on
  // all ranks, which the hashes at the end show.
  own_share_ = any_rank_has_several_ ? own_share_of_untracked() : std::vector<std::size_t>();
}

std::vector<bool> WriteTracker::choose_permanent() const {
  const std::size_t trained_bytes = bytes_of_summed(table_);
  std::vector<bool> is_permanent(table_.size());
  std::vector<std::size_t> candidates;
  for (std::size_t index = 0; index < table_.size(); ++index) {
    const StepTable::Entry& entry = table_[index];
    is_permanent[index] = ever_written_.contains(entry.key) ||
                          (entry.is_summed && trained_bytes <= small_model_bytes);
    if (!is_permanent[index] && !entry.is_summed && !entry.is_sharded) candidates.push_back(index);
  }
  std::ranges::sort(candidates, {},
                    [this](std::size_t index) { return std::tuple(table_[index].bytes, index); });
  std::size_t budget = trained_bytes + extra_budget_bytes;
  for (const std::size_t index : candidates) {
    if (table_[index].bytes > budget) break;
    budget -= table_[index].bytes;
    is_permanent[index] = true;
  }
  return is_permanent;
}

/// Returns the untracked tensors that this rank hashes at the start of a step. One rank for each
/// tensor is enough, because all ranks compare their hashes at the end.
std::vector<std::size_t> WriteTracker::own_share_of_untracked() const {
  std::vector<std::size_t> share;
  // Only the summed parameters are sure to be the same list on all ranks.
  const std::size_t bytes_of_a_rank = bytes_of_summed(table_) / ranks_ + 1;
  std::size_t bytes_before = 0;
  for (const std::size_t index : untracked_) {
    const StepTable::Entry& entry = table_[index];
    std::size_t owner = entry.key % ranks_;
    if (entry.is_summed) {
      owner = (bytes_before + entry.bytes / 2) / bytes_of_a_rank;
      bytes_before += entry.bytes;
    }
    if (std::cmp_equal(owner, rank_)) share.push_back(index);
  }
  return share;
}

/// A copy that is made only once can wait in host memory. If that lasts for more than a step, it is
/// pinned, so that a kernel can use it.
Residence WriteTracker::residence_of_copy(std::size_t index, bool is_used_often) const {
  const StepTable::Entry& entry = table_[index];
  if (!entry.is_on_gpu || !is_permanent_[index]) return Residence::host;
  return is_used_often || ever_written_.contains(entry.key) || entry.bytes <= small_tensor_bytes
             ? Residence::gpu
             : Residence::pinned;
}

/// Copies the tracked tensors that have changed since their last copy.
void WriteTracker::copy_start_values() {
  CopyList outdated;
  for (std::size_t position = 0; position < tracked_.size(); ++position) {
    Copies* const copies = copies_of_tracked_[position];
    if (copies == nullptr) continue;
    const std::size_t index = tracked_[position];
    if (values_.reserve(copies->at_start, table_[index].bytes,
                        residence_of_copy(index, copies->keeps_changing)))
      copies->hash.reset();
    ValuePlace place = copies->at_start.at(0);
    if (const std::optional<std::uint64_t> earlier = copies->hash) {
      const Address hash = tracked_at_start_.address_on_gpu(position);
      if (hash != 0 && place.residence != Residence::host) {
        place.condition = {.hash = hash, .earlier_hash = *earlier};
      } else if (values_.hash_at(tracked_at_start_, position) == *earlier) {
        continue;
      }
    }
    outdated.tensors.push_back(index);
    outdated.places.push_back(place);
  }
  values_.read(outdated.tensors, outdated.places);
}

/// Restores the tensors whose hashes `now` have changed. What the first micro-batch wrote is kept.
void WriteTracker::undo_writes(const TensorHashes& now, bool is_first) {
  CopyList restored;
  std::vector<ValuePlace> kept;
  for (std::size_t position = 0; position < tracked_.size(); ++position) {
    Copies& copies = *copies_of_tracked_[position];
    const Residence residence = copies.at_start.residence;
    device::IfChanged condition{now.address_on_gpu(position),
                                tracked_at_start_.address_on_gpu(position)};
    if (condition.hash == 0 || condition.earlier == 0 || residence == Residence::host) {
      if (values_.hash_at(now, position) == values_.hash_at(tracked_at_start_, position)) continue;
      condition = {};
    }
    restored.tensors.push_back(tracked_[position]);
    restored.places.push_back({copies.at_start.at(0).data, residence, condition});
    if (!is_first) continue;
    // This copy is needed only if a micro-batch writes the tensor.
    const Residence second = residence == Residence::host
                                 ? residence
                                 : residence_of_copy(tracked_[position], /*is_used_often=*/false);
    values_.reserve(copies.after_first_micro_batch, copies.at_start.bytes, second);
    kept.push_back({copies.after_first_micro_batch.at(0).data, second, condition});
  }
  if (is_first) values_.read(restored.tensors, kept);
  has_kept_first_ |= is_first;
  values_.write(restored.tensors, restored.places);
}

/// Stores the tracked tensors' hashes at the start, for the other ranks and for the next step's
/// copies.
void WriteTracker::note_start_hashes() {
  hashes_.assign(table_.size(), 0);
  for (std::size_t position = 0; position < tracked_.size(); ++position) {
    const std::uint64_t hash = hashes_[tracked_[position]] =
        values_.hash_at(tracked_at_start_, position);
    if (Copies* const copies = copies_of_tracked_[position]) {
      copies->keeps_changing |= copies->hash.value_or(hash) != hash;
      copies->hash = hash;
    }
  }
  has_unread_start_hashes_ = false;
}

std::vector<std::size_t> WriteTracker::written_by(const TensorHashes& now) {
  std::vector<std::size_t> written;
  for (std::size_t position = 0; position < tracked_.size(); ++position) {
    if (values_.hash_at(now, position) != values_.hash_at(tracked_at_start_, position))
      written.push_back(tracked_[position]);
  }
  return written;
}

std::vector<ValuePlace> WriteTracker::places_of(TensorIndices tensors, ValueBuffer Copies::* copy) {
  std::vector<ValuePlace> places;
  places.reserve(tensors.size());
  for (const std::size_t index : tensors)
    places.push_back((copies_.at(table_[index].key).*copy).at(0));
  return places;
}

}  // namespace distinit::detail
