#include "step/step_gradients.hpp"

#include <algorithm>
#include <cmath>
#include <new>

#include "device/launches.hpp"
#include "reduce/summable.hpp"
#include "support/fail.hpp"

namespace distinit::detail {
namespace {

/// It only reads the values, unless there is a NaN among them.
template <Summable T>
void make_nans_canonical(std::span<T> values) {
  const auto is_nan = [](T value) { return std::isnan(widened(value)); };
  if (std::ranges::count_if(values, is_nan) == 0) return;
  for (T& value : values) {
    if (is_nan(value)) value = narrowed<T>(widened(value));
  }
}

}  // namespace

StepGradients::StepGradients(const Group& group, const StepOptions& options, const Dealing& dealing,
                             StepModel& model, const StepTable& table, TensorValues& values,
                             Label label)
    : dealing_(dealing),
      is_sharded_(options.is_sharded),
      has_nothing_to_add_(group.size() == 1 && dealing.leaves() == 1),
      unused_get_zeros_(options.unused_get_zeros),
      model_(model),
      table_(table),
      values_(values),
      reducer_(std::make_shared<GradientReducer>(group, dealing.leaves(),
                                                 options.overlap && !is_sharded_, label)) {}

void StepGradients::prepare() {
  const auto is_within_reach = [this](std::size_t index) {
    return values_.uses_gpu() ? table_[index].is_on_gpu : table_[index].is_on_host;
  };
  uses_reducer_ = !is_sharded_ &&
                  !(has_nothing_to_add_ && std::ranges::all_of(table_.summed(), is_within_reach));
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
  if (!uses_reducer_) return keep_own_gradients();

  const TensorIndices summed = table_.summed();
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

/// A sum of one leaf changes only its NaNs, which become canonical. That is done in place.
void StepGradients::keep_own_gradients() {
  const std::vector<void*> gradients = model_.keep_gradients(table_.summed(), unused_get_zeros_);
  std::vector<Merge> merges;
  for (std::size_t position = 0; position < gradients.size(); ++position) {
    if (gradients[position] == nullptr) continue;
    const GradientForm form = table_.gradient_forms()[position];
    if (values_.uses_gpu()) {
      const Partial whole{address_of(gradients[position])};
      merges.push_back({form.dtype, Op::sum, {whole}, whole, form.elements});
      continue;
    }
    with_summable(form.dtype, [&]<class T>(T /*type*/) {
      make_nans_canonical(std::span(static_cast<T*>(gradients[position]), form.elements));
    });
  }
  if (merges.empty()) return;
  // One launch serves only one type.
  std::ranges::sort(merges, {}, &Merge::dtype);
  values_.on_gpu(
      [&](device::Driver& driver, device::Stream stream) { launch(driver, merges, stream); });
}

void StepGradients::require_position(int micro_batch, bool has_begun) const {
  if (micro_batch == next_micro_batch_ && has_begun == is_in_micro_batch_) return;
  fail_input("another step of this GradientSum has begun; run one loop over its leaves at a time");
}

}  // namespace distinit::detail
