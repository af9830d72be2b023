#include "step/step_gradients.hpp"

#include <algorithm>
#include <new>

#include "support/fail.hpp"

namespace distinit::detail {

StepGradients::StepGradients(const Group& group, const StepOptions& options, const Dealing& dealing,
                             StepModel& model, const StepTable& table, Label label)
    : dealing_(dealing),
      is_sharded_(options.is_sharded),
      uses_reducer_(!is_sharded_ && (group.size() > 1 || dealing.leaves() > 1)),
      unused_get_zeros_(options.unused_get_zeros),
      model_(model),
      table_(table),
      reducer_(std::make_shared<GradientReducer>(group, dealing.leaves(),
                                                 options.overlap && uses_reducer_, label)) {}

void StepGradients::prepare() {
  if (!uses_reducer_) return;
  reducer_->prepare(table_.gradient_forms(), [this](std::size_t bytes, bool for_totals) {
    std::shared_ptr<void> memory = model_.allocate(bytes, for_totals);
    if (!memory) throw std::bad_alloc();
    return memory;
  });
}

void StepGradients::begin_step(bool are_layouts_equal) {
  if (uses_reducer_) reducer_->begin(are_layouts_equal, model_.cuda_stream());
  next_micro_batch_ = dealing_.own_micro_batches().first;
  is_in_micro_batch_ = false;
  leaf_ = dealing_.own_leaves().first;
  is_used_.assign(table_.summed().size(), false);
}

void StepGradients::begin_micro_batch(int index) {
  if (is_sharded_) return;
  require_position(index, /*has_begun=*/false);
  is_in_micro_batch_ = true;
  if (!uses_reducer_) return;
  const LeafSpan micro_batches = dealing_.micro_batches_of(leaf_);
  // This frees the previous leaf's gradients, before the next backward pass makes its own.
  if (index == micro_batches.first) model_.drop_gradients({});
  // A gradient can be final only in the leaf's last micro-batch.
  if (index + 1 < micro_batches.last || !reducer_->begin_leaf(leaf_)) return;
  model_.hook_gradients(table_.summed(), [reducer = reducer_](std::size_t position,
                                                              const void* values, void* stream) {
    reducer->offer(position, values, stream);
  });
}

void StepGradients::end_micro_batch(int index) {
  if (is_sharded_) return;
  require_position(index, /*has_begun=*/true);
  if (uses_reducer_ && index + 1 == dealing_.micro_batches_of(leaf_).last) {
    const std::vector<std::optional<const void*>> taken = model_.take_gradients(table_.summed());
    std::vector<const void*> gradients(taken.size());
    for (std::size_t position = 0; position < taken.size(); ++position) {
      gradients[position] = taken[position].value_or(nullptr);
      if (taken[position]) is_used_[position] = true;
    }
    reducer_->end_leaf(leaf_++, gradients, model_.cuda_stream());
  }
  is_in_micro_batch_ = false;
  next_micro_batch_ = index + 1;
}

void StepGradients::end_micro_batches(StepReport& report) {
  if (is_sharded_) return;
  require_position(dealing_.own_micro_batches().last, /*has_begun=*/false);
  if (!uses_reducer_) return;
  report.has_overlap_surprise = reducer_->end_leaves();
  if (!report.has_run_micro_batch) return;
  for (std::uint32_t position = 0; position < is_used_.size(); ++position) {
    if (!is_used_[position]) report.unused.push_back(position);
  }
}

void StepGradients::finish(std::span<const StepReport> reports) {
  if (is_sharded_) return;
  const TensorIndices summed = table_.summed();
  if (!uses_reducer_) return model_.keep_gradients(summed, unused_get_zeros_);

  std::vector users(summed.size(),
                    std::ranges::count(reports, true, &StepReport::has_run_micro_batch));
  for (const StepReport& report : reports) {
    for (const std::uint32_t position : report.unused) --users[position];
  }
  std::vector<std::shared_ptr<void>> all_totals = reducer_->finish(
      std::ranges::any_of(reports, &StepReport::has_overlap_surprise), model_.cuda_stream());
  std::vector<std::size_t> parameters;
  std::vector<std::shared_ptr<void>> totals;
  for (std::size_t position = 0; position < summed.size(); ++position) {
    const bool gets_zeros = unused_get_zeros_ && table_[summed[position]].is_trainable;
    if (users[position] == 0 && !gets_zeros) continue;
    parameters.push_back(summed[position]);
    totals.push_back(std::move(all_totals[position]));
  }
  model_.set_gradients(parameters, totals);
}

void StepGradients::abandon() {
  next_micro_batch_.reset();
  reducer_->abandon();
}

void StepGradients::require_position(int micro_batch, bool has_begun) const {
  if (micro_batch == next_micro_batch_ && has_begun == is_in_micro_batch_) return;
  fail_input("another step of this GradientSum has begun; run one loop over its leaves at a time");
}

}  // namespace distinit::detail
