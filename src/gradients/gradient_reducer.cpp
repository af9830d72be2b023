#include "gradients/gradient_reducer.hpp"

#include <array>

#include "device/plan_runner.hpp"
#include "reduce/reduction.hpp"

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
  if (early_sum_) std::exchange(early_sum_, nullptr)->wait();
  const bool is_new =
      layout_owner_ != executor_ || !std::ranges::equal(forms, info_.layout.forms());
  if (is_new) {
    info_.layout = SumLayout(forms, executor_->packing());
    info_.layout.use_reverse_order();
    arrivals_ = ArrivalTracker(forms.size());
    layout_owner_ = executor_;
  }
  executor_->prepare(is_new, allocate);
}

void GradientReducer::begin(void* stream) {
  if (!executor_->begin_step(stream)) {
    // The ranks' layouts differ, perhaps only in the learned order. If the gradients themselves
    // differ, the step's sum will report it.
    info_.layout.use_reverse_order();
  } else if (executor_->overlaps()) {
    arrivals_.begin_step();
    sent_.clear();
    ready_ = 0;
    const std::string arguments = info_.describe();
    early_sum_ = executor_->start_early_sum(info_.call(arguments));
    if (info_.own_leaves.size() == 0) early_sum_->release_all();
  }
  next_leaf_ = info_.own_leaves.first;
}

bool GradientReducer::begin_leaf(int leaf) {
  const std::scoped_lock lock(mutex_);
  require_leaf(leaf, /*has_begun=*/false);
  is_in_leaf_ = true;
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
  require_leaf(leaf, /*has_begun=*/true);
  const bool is_overlapped = std::exchange(takes_offers_, false);
  executor_->require_accessible(gradients);
  if (is_overlapped) {
    end_overlapped_leaf(gradients, stream);
  } else {
    for (const std::size_t index : info_.layout.order())
      executor_->add(leaf, index, gradients[index], stream);
    executor_->flush();
  }
  is_in_leaf_ = false;
  next_leaf_ = leaf + 1;
}

void GradientReducer::end_overlapped_leaf(std::span<const void* const> gradients, void* stream) {
  last_gradients_.assign(gradients.begin(), gradients.end());
  last_stream_ = stream;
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

std::vector<std::shared_ptr<void>> GradientReducer::finish() {
  require_leaf(info_.own_leaves.last, /*has_begun=*/false);
  if (early_sum_) return finish_early_sum();
  executor_->sum(info_.layout.buckets());
  return executor_->lend_totals();
}

std::vector<std::shared_ptr<void>> GradientReducer::finish_early_sum() {
  const bool has_leaves = info_.own_leaves.size() > 0;
  if (has_leaves) {
    for (std::size_t index = 0; const std::uint64_t difference : executor_->hash_differences())
      arrivals_.learn(index++, /*has_changed=*/difference != 0);
  }
  std::vector<std::uint32_t> positions = arrivals_.positions();
  distinit::allreduce(info_.group, positions, Op::max, info_.label.get());
  std::exchange(early_sum_, nullptr)->wait();

  std::vector<bool> has_changed(positions.size());
  for (std::size_t index = 0; index < positions.size(); ++index) {
    has_changed[index] = positions[index] == ArrivalTracker::changed;
    // Every rank adds it again, since the first total has overwritten the last partial sum.
    if (has_changed[index] && has_leaves)
      executor_->add(info_.own_leaves.last - 1, index, last_gradients_[index], last_stream_);
  }
  executor_->flush();
  if (const auto ranges = info_.layout.ranges_of(has_changed); !ranges.empty())
    executor_->sum(ranges);

  std::vector<std::shared_ptr<void>> totals = executor_->lend_totals();
  info_.layout.sort_by(positions);
  return totals;
}

void GradientReducer::abandon() noexcept {
  const std::scoped_lock lock(mutex_);
  takes_offers_ = is_in_leaf_ = false;
  next_leaf_.reset();
  if (early_sum_) early_sum_->release_all();
}

void GradientReducer::require_leaf(int leaf, bool has_begun) const {
  if (leaf == next_leaf_ && has_begun == is_in_leaf_) return;
  fail_input("another step of this GradientSum has begun; run one loop over its leaves at a time");
}

}  // namespace distinit::detail
