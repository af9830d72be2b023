#include "gradients/gradient_reducer.hpp"

#include <algorithm>
#include <array>
#include <new>

#include "device/plan_runner.hpp"
#include "reduce/reduction.hpp"
#include "support/mix.hpp"

namespace distinit::detail {

GradientReducer::GradientReducer(const Group& group, int leaves, bool overlap, Label label)
    : info_(group, leaves, overlap, label),
      on_host_(make_host_executor(info_)),
      executor_(on_host_.get()) {}

bool GradientReducer::choose_gpus(std::string fallback_reason) {
  abandon();
  bool uses_gpus = may_use_gpus_ && all_can_use_gpus(std::move(fallback_reason));
  if (uses_gpus && !on_gpus_) {
    on_gpus_ = make_device_executor(info_);
    uses_gpus = may_use_gpus_ = on_gpus_ != nullptr;
  }
  const std::scoped_lock lock(mutex_);
  executor_ = uses_gpus ? on_gpus_.get() : on_host_.get();
  return uses_gpus;
}

bool GradientReducer::all_can_use_gpus(std::string fallback_reason) {
  const Group& group = info_.group;
  const Context dist(group.job());
  const bool has_gpu = !dist.gpus().empty();
  if (!has_gpu || fallback_reason.empty()) fallback_reason = device::gpu_fallback_reason(dist);

  // A minimum over the ranks finds the first with each property. The group's size means "none".
  std::array<std::int32_t, 2> firsts{has_gpu ? group.rank() : group.size(),
                                     fallback_reason.empty() ? group.size() : group.rank()};
  channel_of(group).agree(info_.call("the choice of a device"),
                          std::as_writable_bytes(std::span(firsts)),
                          Reduction(DType::int32, Op::min).combine());
  const auto [first_with_gpu, first_unable] = firsts;
  may_use_gpus_ = first_with_gpu < group.size();
  if (may_use_gpus_ && first_unable == group.rank())
    device::warn_of_host_route(group.job(), with_own_name(fallback_reason));
  return first_unable == group.size();
}

void GradientReducer::prepare(std::span<const GradientForm> forms,
                              const GradientExecutor::Allocate& allocate) {
  abandon();
  if (early_sum_) std::exchange(early_sum_, nullptr)->work().wait();
  const bool is_new =
      layout_owner_ != executor_ || !std::ranges::equal(forms, info_.layout.forms());
  if (is_new) {
    info_.layout = SumLayout(forms, executor_->packing());
    info_.layout.use_reverse_order();
    arrivals_ = ArrivalTracker(forms.size());
    sorted_positions_.clear();
    layout_owner_ = executor_;
  }
  try {
    executor_->prepare(is_new, allocate);
  } catch (const std::bad_alloc&) {
    refuse_memory();
  }
}

void GradientReducer::refuse_memory() const {
  const std::size_t stack_bytes = executor_->stack_bytes();
  const std::string need =
      fmt::format("there is no room in {} memory for the sum of the gradients, which takes {} MiB",
                  gpu_group() != nullptr ? "the GPU's" : "host",
                  (stack_bytes + info_.layout.total_bytes()) >> 20U);
  if (stack_bytes == 0) fail(ErrorKind::system, "{}; free some memory, or shard the model", need);
  fail(ErrorKind::system,
       "{}. Of that, {} MiB are partial sums of this rank's {} leaves. Pass max_ranks={}, with "
       "which each rank accumulates its micro-batches in place. That changes the bits, so choose "
       "the most ranks that the run will ever have",
       need, stack_bytes >> 20U, info_.own_leaves.size(), info_.group.size());
}

std::uint64_t GradientReducer::layout_hash() const {
  return mixed(info_.layout.hash() + info_.leaves);
}

void GradientReducer::begin(bool are_layouts_equal, void* stream) {
  executor_->begin_step(are_layouts_equal, stream);
  if (!are_layouts_equal) {
    // The layouts may differ only in the learned order. If the gradients themselves differ, the
    // step's sum will report it.
    info_.layout.use_reverse_order();
    sorted_positions_.clear();
  } else if (executor_->overlaps()) {
    arrivals_.begin_step();
    sent_.clear();
    ready_ = 0;
    const std::string arguments = info_.describe();
    early_sum_ = executor_->start_early_sum(info_.call(arguments));
    if (info_.own_leaves.size() == 0) early_sum_->release_all();
  }
}

bool GradientReducer::begin_leaf(int leaf) {
  const std::scoped_lock lock(mutex_);
  takes_offers_ = early_sum_ && leaf == info_.own_leaves.last - 1;
  return takes_offers_;
}

void GradientReducer::offer(std::size_t index, const void* values, void* stream) {
  const std::scoped_lock lock(mutex_);
  if (!takes_offers_ || !arrivals_.arrive(index)) return;
  sent_.push_back(index);
  const std::span order = info_.layout.order();
  while (ready_ < order.size() && arrivals_.was_sent(order[ready_])) ++ready_;
  executor_->send(*early_sum_, index, values, ready_, stream);
}

void GradientReducer::end_leaf(int leaf, std::span<const void* const> gradients, void* stream) {
  const std::scoped_lock lock(mutex_);
  const bool is_overlapped = std::exchange(takes_offers_, false);
  executor_->require_accessible(gradients);
  if (is_overlapped) {
    end_overlapped_leaf(gradients, stream);
  } else {
    for (const std::size_t index : info_.layout.order())
      executor_->add(leaf, index, gradients[index], stream);
    executor_->flush();
  }
}

void GradientReducer::end_overlapped_leaf(std::span<const void* const> gradients, void* stream) {
  last_gradients_.assign(gradients.begin(), gradients.end());
  for (const std::size_t index : info_.layout.order().subspan(ready_)) {
    if (!arrivals_.was_sent(index))
      executor_->add(info_.own_leaves.last - 1, index, gradients[index], stream);
    executor_->release(*early_sum_, ++ready_, stream);
  }
  early_sum_->release_all();
  // The second hash comes last, so that the network can work meanwhile. A framework's version
  // counter would be cheaper, but it misses writes through `.data`.
  executor_->hash_again(sent_, gradients, stream);
}

bool GradientReducer::end_leaves() {
  if (!early_sum_) return false;
  if (info_.own_leaves.size() > 0) {
    for (std::size_t index = 0; const std::uint64_t difference : executor_->hash_differences())
      arrivals_.learn(index++, /*has_changed=*/difference != 0);
  }
  const std::vector<std::uint32_t> positions = arrivals_.positions();
  return positions != sorted_positions_ ||
         std::ranges::count(positions, ArrivalTracker::changed) > 0;
}

std::vector<std::shared_ptr<void>> GradientReducer::finish(bool has_any_surprise, void* stream) {
  if (!early_sum_) {
    executor_->sum(info_.layout.buckets(), stream);
    return executor_->lend_totals();
  }
  executor_->end_early_sum(*std::exchange(early_sum_, nullptr), stream);
  return has_any_surprise ? finish_after_surprise(stream) : executor_->lend_totals();
}

/// Sums the gradients that have changed a second time, and sorts the layout for the next step.
std::vector<std::shared_ptr<void>> GradientReducer::finish_after_surprise(void* stream) {
  sorted_positions_ = arrivals_.positions();
  std::vector<std::uint32_t> positions = sorted_positions_;
  distinit::allreduce(info_.group, positions, Op::max, info_.label.get());

  std::vector<bool> has_changed(positions.size());
  for (std::size_t index = 0; index < positions.size(); ++index) {
    has_changed[index] = positions[index] == ArrivalTracker::changed;
    // Every rank adds it again, since the first total has overwritten the last partial sum.
    if (has_changed[index] && info_.own_leaves.size() > 0)
      executor_->add(info_.own_leaves.last - 1, index, last_gradients_[index], stream);
  }
  executor_->flush();
  if (const auto ranges = info_.layout.ranges_of(has_changed); !ranges.empty())
    executor_->sum(ranges, stream);

  std::vector<std::shared_ptr<void>> totals = executor_->lend_totals();
  info_.layout.sort_by(positions);
  return totals;
}

void GradientReducer::abandon() noexcept {
  const std::scoped_lock lock(mutex_);
  takes_offers_ = false;
  if (early_sum_) early_sum_->release_all();
}

}  // namespace distinit::detail
