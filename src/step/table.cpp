// Keeps the step driver's list of a model's tensors, and detects changes that a step may not make.

#include "step/table.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <unordered_map>

#include "reduce/summable.hpp"
#include "support/fail.hpp"
#include "support/mix.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

std::string title_of(const TensorInfo& tensor) {
  return fmt::format("{} {}", tensor.is_parameter ? "parameter" : "buffer", in_quotes(tensor.name));
}

bool has_summable_type(const TensorInfo& tensor) {
  return tensor.dtype && is_summable(*tensor.dtype);
}

bool has_same_form(const TensorInfo& one, const TensorInfo& other) {
  return one.type == other.type && one.shape == other.shape;
}

std::string cannot_undo(const TensorInfo& tensor, std::string_view change, std::int64_t step) {
  return fmt::format(
      "{} was {} during step {}, which cannot be undone; change the module between steps, outside "
      "the loop over micro-batches",
      title_of(tensor), change, step);
}

}  // namespace

std::string describe_write_to_shard(const TensorInfo& tensor, std::int64_t step) {
  return fmt::format(
      "the sharded {} was written inside a micro-batch of step {}, so other ranks' micro-batches "
      "may have seen the write; write it between steps, on all ranks",
      title_of(tensor), step);
}

std::string StepTable::Entry::title() const { return title_of(*this); }

std::string StepTable::Entry::form() const {
  return fmt::format("{} [{}]", type, fmt::join(shape, ", "));
}

void StepTable::update(TensorTable table) {
  if (table == given_) return;
  std::unordered_map<std::uint64_t, const Entry*> earlier;
  for (const Entry& entry : entries_) earlier[entry.id] = &entry;

  std::vector<Entry> entries;
  entries.reserve(table.tensors.size());
  ++generation_;
  given_ = {};
  summed_.clear();
  gradient_forms_.clear();
  for (const TensorInfo& tensor : table.tensors) {
    Entry& entry = entries.emplace_back(Entry{tensor});
    entry.key = hash_of(entry.name);
    entry.form_hash = hash_of(entry.type);
    for (const std::int64_t extent : entry.shape)
      entry.form_hash = mixed(entry.form_hash + extent + 1);
    entry.is_summed = entry.is_trainable && sums_gradients_;
    if (const auto found = earlier.find(entry.id); found != earlier.end()) {
      entry.is_summed |= found->second->is_summed && has_summable_type(entry);
      entry.is_new = found->second->is_new;
    }
    if (entry.is_trainable && !has_summable_type(entry)) {
      summed_.clear();
      fail_input(
          "cannot sum the gradient of {}, which is {}; use a floating-point type of 16, 32 or 64 "
          "bits",
          in_quotes(entry.name), entry.type);
    }
    if (!entry.is_summed) continue;
    summed_.push_back(entries.size() - 1);
    gradient_forms_.push_back({entry.dtype.value_or(DType::float32),
                               std::accumulate(entry.shape.begin(), entry.shape.end(),
                                               std::size_t{1}, std::multiplies())});
  }
  entries_ = std::move(entries);
  given_ = std::move(table);
  for (const NormalizationLayer& layer : given_.normalization_layers) {
    for (const std::size_t index : {layer.mean, layer.variance, layer.batch_count})
      entries_[index].is_running_statistic = true;
  }
}

void StepTable::mark_all_as_old() {
  if (std::ranges::any_of(entries_, &Entry::is_new)) ++generation_;
  for (Entry& entry : entries_) entry.is_new = false;
}

std::string StepTable::irreversible_change(const TensorTable& now, std::int64_t step) const {
  std::unordered_map<std::uint64_t, const Entry*> missing;
  for (const Entry& entry : entries_) missing[entry.id] = &entry;

  for (const TensorInfo& tensor : now.tensors) {
    const auto found = missing.extract(tensor.id);
    if (!found) return cannot_undo(tensor, "added or replaced", step);
    const Entry& entry = *found.mapped();
    if (!has_same_form(entry, tensor)) return cannot_undo(tensor, "converted or resized", step);
    if (entry.version != tensor.version && entry.is_sharded)
      return describe_write_to_shard(entry, step);
    if (entry.version != tensor.version)
      return cannot_undo(tensor, "written without having plain memory", step);
    if (!entry.is_summed && tensor.gradient_version != 0 &&
        tensor.gradient_version != entry.gradient_version) {
      return fmt::format(
          "{} got a gradient, but was frozen when step {} began; unfreeze it before the loop over "
          "micro-batches",
          entry.title(), step);
    }
  }
  for (const Entry& entry : entries_) {
    if (missing.contains(entry.id)) return cannot_undo(entry, "removed", step);
  }
  return "";
}

}  // namespace distinit::detail
