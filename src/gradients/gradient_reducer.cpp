#include <fmt/format.h>

#include <array>
#include <distinit/detail/gradient_reducer.hpp>
#include <mutex>
#include <optional>

#include "gradients/arrivals.hpp"
#include "gradients/early_sum.hpp"
#include "gradients/layout.hpp"
#include "gradients/totals.hpp"
#include "reduce/leaf_stack.hpp"
#include "support/fail.hpp"
#include "support/mix.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

class HostGradientReducer final : public GradientReducer {
 public:
  HostGradientReducer(const Group& group, int leaves, bool overlap, Label label)
      : group_(group),
        own_(leaves_of(group, leaves)),
        // Within a host a sum is work for the cores, and there is no waiting to hide.
        overlaps_(overlap && channel_of(group).roster().host_names.size() > 1),
        stack_(std::make_shared<LeafStack>(leaves)),
        reducer_(channel_of(group), leaves) {
    label_.assign(label);
  }

  void prepare(std::span<const GradientForm> forms) override {
    abandon();
    if (early_) early_->wait();
    if (!layout_.has_forms(forms)) {
      layout_ = GradientLayout(forms);
      arrivals_ = Arrivals(forms.size());
    }
    totals_.begin(layout_);
  }

  void begin() override {
    float_mode_ = FloatMode();
    sends_early_ = overlaps_ && start_early_sum();
    // The early sum writes the totals, and a second one needs the partials as they were.
    stack_->reset(layout_.bytes(), sends_early_ ? nullptr : totals_.data());
    next_leaf_ = *own_.begin();
  }

  bool begin_leaf(int leaf) override {
    const std::scoped_lock lock(mutex_);
    require_turn(leaf, /*has_begun=*/false);
    takes_offers_ = sends_early_ && leaf == own_.back();
    stack_->push(leaf, takes_offers_ ? totals_.data() : nullptr);
    if (takes_offers_) early_->set_partials(stack_->partials());
    is_in_leaf_ = true;
    return takes_offers_;
  }

  void offer(std::size_t index, const void* values) override {
    const std::scoped_lock lock(mutex_);
    if (!takes_offers_ || !arrivals_.arrive(index)) return;
    add(index, values);
    while (released_ < layout_.size() && arrivals_.was_sent(layout_.order()[released_]))
      release_next();
    arrivals_.remember(index, bytes_of(index, values));
  }

  void end_leaf(int leaf, std::span<const void* const> gradients) override {
    const std::scoped_lock lock(mutex_);
    require_turn(leaf, /*has_begun=*/true);
    if (std::exchange(takes_offers_, false)) {
      end_overlapped_leaf(gradients);
    } else {
      for (const std::size_t index : layout_.order()) add(index, gradients[index]);
    }
    is_in_leaf_ = false;
    next_leaf_ = leaf + 1;
  }

  std::vector<std::shared_ptr<void>> finish() override {
    const ScopedFloatMode mode(float_mode_);
    if (next_leaf_ != *own_.end()) fail_input("{}", interleaved);
    if (!sends_early_) {
      sum(layout_.runs());
      return totals_.lend(layout_);
    }
    std::vector<std::uint32_t> turns = arrivals_.turns();
    distinit::allreduce(group_, turns, Op::max, label_.get());
    early_->wait();
    sum_changed_again(turns);
    std::vector<std::shared_ptr<void>> totals = totals_.lend(layout_);
    layout_.sort_by(turns);
    return totals;
  }

  void abandon() noexcept override {
    const std::scoped_lock lock(mutex_);
    takes_offers_ = is_in_leaf_ = false;
    next_leaf_.reset();
    if (early_) early_->release_all();
  }

 private:
  static constexpr std::string_view interleaved =
      "another step of this GradientSum has begun; run one loop over its leaves at a time";

  [[nodiscard]] Call call(std::string_view arguments) const {
    return {.kind = "GradientSum",
            .label = label_.get(),
            .same_site = true,
            .elements = std::nullopt,
            .arguments = arguments};
  }

  void require_turn(int leaf, bool has_begun) const {
    if (leaf != next_leaf_ || has_begun != is_in_leaf_) fail_input("{}", interleaved);
  }

  /// Returns false, on all ranks, if their layouts differ. The end of the step then says why.
  bool start_early_sum() {
    const Call start = call("the start of a step with overlap");
    // An "or" of these changes them if any two ranks' hashes differ.
    const std::uint64_t hash = mixed(layout_.hash() + stack_->leaves());
    const std::array own{hash, ~hash};
    std::array all = own;
    channel_of(group_).agree(start, std::as_writable_bytes(std::span(all)), combine_or);
    if (all != own) {
      layout_.forget_order();
      return false;
    }

    if (!early_) early_.emplace(group_, stack_->leaves());
    arrivals_.begin_step();
    released_ = 0;
    early_->start(start, layout_, totals_.data(), {stack_, totals_.owner()});
    if (own_.empty()) early_->release_all();
    return true;
  }

  [[nodiscard]] std::span<const std::byte> bytes_of(std::size_t index, const void* values) const {
    const auto [dtype, elements] = layout_[index].form;
    return {static_cast<const std::byte*>(values),
            values != nullptr ? elements * size_of(dtype) : 0};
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
    for (std::size_t index = 0; index < layout_.size(); ++index)
      arrivals_.check(index, bytes_of(index, gradients[index]));
  }

  void sum_changed_again(std::span<const std::uint32_t> turns) {
    std::vector<bool> has_changed(turns.size());
    for (std::size_t index = 0; index < turns.size(); ++index) {
      has_changed[index] = turns[index] == Arrivals::changed;
      // The first sum has written its total over this rank's last partial.
      if (has_changed[index] && !own_.empty()) add(index, last_leaf_[index]);
    }
    if (const auto runs = layout_.runs_of(has_changed); !runs.empty()) sum(runs);
  }

  void sum(std::span<const GradientLayout::Run> runs) {
    const std::string arguments = fmt::format("{} leaves of {} (layout #{:016x})", stack_->leaves(),
                                              counted(layout_.size(), "gradient"), layout_.hash());
    Channel::start(
        group_, call(arguments), Mode::blocking,
        [&](Channel& channel, const Call& kept) { return open_and_sum(channel, kept, runs); })
        .wait();
  }

  Task open_and_sum(Channel& channel, const Call& own, std::span<const GradientLayout::Run> runs) {
    co_await channel.open(own);
    co_await sum_runs(reducer_, runs, stack_->partials(), totals_.data());
  }

  Group group_;
  LeafRange own_;
  bool overlaps_;
  StoredLabel label_;
  GradientLayout layout_;
  GradientTotals totals_;
  /// Shared with the early sum, which may outlive this.
  std::shared_ptr<LeafStack> stack_;
  Reducer reducer_;
  /// As the step began. A leaf may have another while its gradients arrive.
  FloatMode float_mode_;

  /// Guards a leaf against autograd's threads.
  std::mutex mutex_;
  /// Unset once the step has been left.
  std::optional<int> next_leaf_;
  bool is_in_leaf_ = false;

  // With overlap.
  std::optional<EarlySum> early_;
  Arrivals arrivals_;
  bool sends_early_ = false;
  bool takes_offers_ = false;
  /// How many gradients, in the layout's order, the early sum may read.
  std::size_t released_ = 0;
  std::vector<const void*> last_leaf_;
};

}  // namespace

std::unique_ptr<GradientReducer> make_gradient_reducer(const Group& group, int leaves, bool overlap,
                                                       Label label) {
  return std::make_unique<HostGradientReducer>(group, leaves, overlap, label);
}

}  // namespace distinit::detail
