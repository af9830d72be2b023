// Sums gradients in host memory.

#include <optional>

#include "audit/hasher.hpp"
#include "gradients/arrivals.hpp"
#include "gradients/early_sum.hpp"
#include "gradients/path.hpp"
#include "gradients/totals.hpp"
#include "reduce/leaf_stack.hpp"

namespace distinit::detail {
namespace {

class HostPath final : public GradientPath {
 public:
  explicit HostPath(const GradientSumShape& shape)
      : shape_(shape),
        // Within a host a sum is work for the cores, and there is no waiting to hide.
        overlaps_(shape.overlap && channel_of(shape.group).host_map().host_names.size() > 1),
        stack_(std::make_shared<LeafStack>(shape.leaves)),
        reducer_(channel_of(shape.group), shape.leaves) {}

  void prepare(std::span<const GradientForm> forms,
               const GradientReducer::Allocate& /*allocate*/) override {
    if (early_) early_->wait();
    if (!layout_.has_forms(forms)) {
      layout_ = GradientLayout(forms);
      arrivals_ = Arrivals(forms.size());
      sent_.resize(forms.size());
    }
    totals_.begin(layout_);
  }

  void begin(void* /*stream*/) override {
    float_mode_ = FloatMode();
    sends_early_ = overlaps_ && start_early_sum();
    // The early sum writes the totals, and a second one needs the partials as they were.
    stack_->reset(layout_.bytes(), sends_early_ ? nullptr : totals_.data());
  }

  bool begin_leaf(int leaf) override {
    const bool overlaps = is_overlapped(leaf);
    stack_->push(leaf, overlaps ? totals_.data() : nullptr);
    if (overlaps) early_->set_partials(stack_->partials());
    return overlaps;
  }

  void offer(std::size_t index, const void* values, void* /*stream*/) override {
    if (!arrivals_.arrive(index)) return;
    add(index, values);
    while (released_ < layout_.size() && arrivals_.was_sent(layout_.order()[released_]))
      release_next();
    // Only now, so that the link need not wait for it.
    sent_[index] = fingerprint_of(index, values);
  }

  void end_leaf(int leaf, std::span<const void* const> gradients, void* /*stream*/) override {
    if (is_overlapped(leaf)) return end_overlapped_leaf(gradients);
    for (const std::size_t index : layout_.order()) add(index, gradients[index]);
  }

  std::vector<std::shared_ptr<void>> finish() override {
    const ScopedFloatMode mode(float_mode_);
    if (!sends_early_) {
      sum(layout_.runs());
      return totals_.lend(layout_);
    }
    std::vector<std::uint32_t> turns = arrivals_.turns();
    distinit::allreduce(shape_.group, turns, Op::max, shape_.label.get());
    early_->wait();
    sum_changed_again(turns);
    std::vector<std::shared_ptr<void>> totals = totals_.lend(layout_);
    layout_.sort_by(turns);
    return totals;
  }

  void abandon() noexcept override {
    if (early_) early_->release_all();
  }

 private:
  [[nodiscard]] bool is_overlapped(int leaf) const {
    return sends_early_ && leaf == shape_.own.back();
  }

  /// Returns false, on all ranks, if their layouts differ.
  bool start_early_sum() {
    const Call start = shape_.call("the start of a step with overlap");
    bool are_equal = false;
    Channel::start(shape_.group, start, Mode::blocking, [&](Channel& channel, const Call& kept) {
      return compare_layouts(channel, kept, shape_.leaves, layout_, are_equal);
    }).wait();
    if (!are_equal) return false;

    if (!early_) early_.emplace(shape_.group, shape_.leaves);
    arrivals_.begin_step();
    released_ = 0;
    early_->start(start, layout_, totals_.data(), {stack_, totals_.owner()});
    if (shape_.own.empty()) early_->release_all();
    return true;
  }

  [[nodiscard]] Fingerprint fingerprint_of(std::size_t index, const void* values) const {
    const auto [dtype, elements] = layout_[index].form;
    Hasher hasher;
    hasher.add(
        {static_cast<const std::byte*>(values), values != nullptr ? elements * size_of(dtype) : 0});
    return hasher.result();
  }

  void add(std::size_t index, const void* values) {
    const ScopedFloatMode mode(float_mode_);
    const GradientLayout::Slot& slot = layout_[index];
    const Reduction reduction(slot.form.dtype, Op::sum);
    const std::size_t bytes = slot.form.elements * reduction.wide_bytes();
    stack_->add(reduction, values, slot.form.elements, slot.offset);
    if (const std::size_t padding = (slot.bytes - bytes) / reduction.wide_bytes())
      stack_->add(reduction, nullptr, padding, slot.offset + bytes);
  }

  void release_next() {
    const GradientLayout::Slot& slot = layout_[layout_.order()[released_++]];
    early_->release(slot.offset + slot.bytes);
  }

  /// The checks come last, since the link can work meanwhile.
  void end_overlapped_leaf(std::span<const void* const> gradients) {
    last_leaf_.assign(gradients.begin(), gradients.end());
    while (released_ < layout_.size()) {
      const std::size_t index = layout_.order()[released_];
      if (!arrivals_.was_sent(index)) add(index, gradients[index]);
      release_next();
    }
    early_->release_all();
    for (std::size_t index = 0; index < layout_.size(); ++index) {
      arrivals_.check(index, arrivals_.was_sent(index) &&
                                 sent_[index] != fingerprint_of(index, gradients[index]));
    }
  }

  void sum_changed_again(std::span<const std::uint32_t> turns) {
    std::vector<bool> has_changed(turns.size());
    for (std::size_t index = 0; index < turns.size(); ++index) {
      has_changed[index] = turns[index] == Arrivals::changed;
      // The first sum has written its total over this rank's last partial.
      if (has_changed[index] && !shape_.own.empty()) add(index, last_leaf_[index]);
    }
    if (const auto runs = layout_.runs_of(has_changed); !runs.empty()) sum(runs);
  }

  void sum(std::span<const GradientLayout::Run> runs) {
    const std::string arguments = shape_.describe(layout_);
    Channel::start(
        shape_.group, shape_.call(arguments), Mode::blocking,
        [&](Channel& channel, const Call& kept) { return open_and_sum(channel, kept, runs); })
        .wait();
  }

  Task open_and_sum(Channel& channel, const Call& own, std::span<const GradientLayout::Run> runs) {
    co_await channel.open(own);
    co_await sum_runs(reducer_, runs, stack_->partials(), totals_.data());
  }

  const GradientSumShape& shape_;
  bool overlaps_;
  GradientLayout layout_;
  GradientTotals totals_;
  /// Shared with the early sum, which may outlive this.
  std::shared_ptr<LeafStack> stack_;
  Reducer reducer_;
  /// As the step began. A leaf may have another while its gradients arrive.
  FloatMode float_mode_;

  // With overlap.
  std::optional<EarlySum> early_;
  Arrivals arrivals_;
  bool sends_early_ = false;
  /// How many gradients, in the layout's order, the early sum may read.
  std::size_t released_ = 0;
  /// Of each gradient as it was sent.
  std::vector<Fingerprint> sent_;
  std::vector<const void*> last_leaf_;
};

}  // namespace

std::unique_ptr<GradientPath> make_host_path(const GradientSumShape& shape) {
  return std::make_unique<HostPath>(shape);
}

}  // namespace distinit::detail
