// Detects and undoes a micro-batch's writes to the model, so that every micro-batch starts from the
// same values. A "tracked" tensor is copied, and hashed after each micro-batch. The other tensors
// are hashed only at the start and the end of a step, and a write to one of them is an error.

#include "step/write_tracker.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <distinit/sum.hpp>
#include <tuple>
#include <utility>

namespace distinit::detail {
namespace {

/// Trained parameters are all tracked if they take at most this many bytes together.
constexpr std::size_t small_model_bytes = std::size_t{4} << 20U;
/// Buffers and frozen parameters are tracked up to the size of the trained ones, and this much
/// more.
constexpr std::size_t extra_budget_bytes = std::size_t{64} << 20U;

}  // namespace

WriteTracker::WriteTracker(const Group& group, const StepOptions& options, StepModel& model,
                           const StepTable& table, TensorValues& values)
    : model_(model),
      table_(table),
      values_(values),
      first_micro_batch_(options.is_sharded ? group.rank()
                                            : *leaves_of(group, options.micro_batches).begin()),
      // A rank has equally many micro-batches in both ways of dealing them.
      this_rank_has_several_(leaves_of(group, options.micro_batches).size() > 1),
      any_rank_has_several_(options.micro_batches > group.size()),
      rank_(group.rank()),
      ranks_(group.size()) {}

void WriteTracker::begin_step() {
  const std::vector<bool> is_permanent = choose_permanent();
  tracked_.clear();
  untracked_.clear();
  sharded_.clear();
  std::vector<std::size_t> copied;
  for (std::size_t index = 0; index < table_.size(); ++index) {
    const StepTable::Entry& entry = table_[index];
    if (entry.bytes == 0) continue;
    if (entry.is_sharded) {
      sharded_.push_back(index);
      continue;
    }
    const bool is_tracked = !entry.is_running_statistic && (is_permanent[index] || entry.is_new);
    (is_tracked ? tracked_ : untracked_).push_back(index);
    if (is_tracked && (is_permanent[index] || this_rank_has_several_)) copied.push_back(index);
  }
  hashes_.assign(table_.size(), 0);
  is_written_.assign(table_.size(), false);
  written_by_first_.clear();
  assignments_.clear();

  take_hashes(tracked_);
  shard_hashes_ = values_.hashes_of(sharded_);
  // If no rank has a second micro-batch, a write needs no undoing. It only has to be the same on
  // all ranks, which the hashes at the end show.
  own_share_ = any_rank_has_several_ ? own_share_of_untracked() : std::vector<std::size_t>();
  take_hashes(own_share_);
  copy_start_values(copied, is_permanent);
}

std::vector<std::size_t> WriteTracker::end_micro_batch(int index) {
  const std::vector<std::size_t> written = changed_among(tracked_);
  for (const std::size_t tensor : written) is_written_[tensor] = true;
  const bool is_first = index == first_micro_batch_;
  auto [assignments, changed] = model_.undo_assignments(written, /*keeps_values=*/is_first);
  if (index == 0) assignments_ = std::move(assignments);
  changed.insert(changed.end(), written.begin(), written.end());
  if (!this_rank_has_several_) return changed;

  if (is_first) {
    written_by_first_ = written;
    for (const std::size_t tensor : written) {
      values_.reserve(copies_.at(table_[tensor].key).after_first_micro_batch, tensor,
                      /*stays_on_device=*/true);
    }
    values_.read(written, places_of(written, &Copies::after_first_micro_batch));
  }
  values_.write(written, places_of(written, &Copies::at_start));
  return changed;
}

std::string WriteTracker::end_micro_batches(std::int64_t step) {
  const std::vector<std::uint64_t> shard_hashes = values_.hashes_of(sharded_);
  const auto differing = std::ranges::mismatch(shard_hashes, shard_hashes_).in1;
  if (differing != shard_hashes.end())
    return describe_write_to_shard(table_[sharded_[differing - shard_hashes.begin()]], step);

  if (ranks_ == 1 && !any_rank_has_several_) return "";
  const std::vector<std::uint64_t> at_start = hashes_;
  take_hashes(untracked_);
  const auto written = std::ranges::find_if(
      own_share_, [&](std::size_t index) { return hashes_[index] != at_start[index]; });
  if (written == own_share_.end()) return "";
  return fmt::format(
      "{} was written inside a micro-batch of step {}, which cannot be undone: distinit keeps no "
      "copy of a large tensor that did not change in its first step. Write it between steps, on "
      "all ranks",
      table_[*written].title(), step);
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
  ever_written_.insert(written_anywhere.begin(), written_anywhere.end());
}

void WriteTracker::abandon() {
  const std::vector<std::size_t> written = changed_among(tracked_);
  static_cast<void>(model_.undo_assignments(written, /*keeps_values=*/false));
  // A loop may be closed long after it was left, and the program may have loaded weights since.
  std::vector<std::size_t> restored;
  for (const std::size_t index : written) {
    const StepTable::Entry& entry = table_[index];
    if (copies_.contains(entry.key) && (!entry.is_summed || ever_written_.contains(entry.key)))
      restored.push_back(index);
  }
  values_.write(restored, places_of(restored, &Copies::at_start));
}

/// Returns, by index in the table, whether a tensor is tracked in every step and not only in its
/// first.
std::vector<bool> WriteTracker::choose_permanent() const {
  const std::size_t trained_bytes = values_.packed_size(table_.summed());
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
  const std::size_t bytes_of_a_rank = values_.packed_size(table_.summed()) / ranks_ + 1;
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

/// Copies those of `tensors` that have changed since their last copy. It drops the copies of all
/// others.
void WriteTracker::copy_start_values(TensorIndices tensors, const std::vector<bool>& is_permanent) {
  std::unordered_map<std::uint64_t, Copies> earlier = std::exchange(copies_, {});
  std::vector<std::size_t> outdated;
  for (const std::size_t index : tensors) {
    const std::uint64_t key = table_[index].key;
    Copies& copies = copies_[key] = std::move(earlier[key]);
    if (copies.hash_at_start == hashes_[index] && copies.at_start.bytes == table_[index].bytes)
      continue;
    // A copy that is made only once can wait in host memory.
    const bool keeps_changing = is_permanent[index] && copies.at_start.memory != nullptr;
    copies.hash_at_start.reset();
    values_.reserve(copies.at_start, index, /*stays_on_device=*/keeps_changing);
    outdated.push_back(index);
  }
  values_.read(outdated, places_of(outdated, &Copies::at_start));
  for (const std::size_t index : outdated)
    copies_.at(table_[index].key).hash_at_start = hashes_[index];
}

void WriteTracker::take_hashes(TensorIndices tensors) {
  const std::vector<std::uint64_t> hashes = values_.hashes_of(tensors);
  for (std::size_t position = 0; position < tensors.size(); ++position)
    hashes_[tensors[position]] = hashes[position];
}

std::vector<std::size_t> WriteTracker::changed_among(TensorIndices tensors) {
  const std::vector<std::uint64_t> hashes = values_.hashes_of(tensors);
  std::vector<std::size_t> changed;
  for (std::size_t position = 0; position < tensors.size(); ++position) {
    if (hashes[position] != hashes_[tensors[position]]) changed.push_back(tensors[position]);
  }
  return changed;
}

std::vector<TensorAddress> WriteTracker::places_of(TensorIndices tensors,
                                                   ValueCopy Copies::* copy) {
  std::vector<TensorAddress> places;
  places.reserve(tensors.size());
  for (const std::size_t index : tensors)
    places.push_back((copies_.at(table_[index].key).*copy).address());
  return places;
}

}  // namespace distinit::detail
