// Runs a `GradientReducer`'s work in host memory. The layout has one float32 and one float64 bucket
// at most, and the sum reads each gradient as soon as it is released, so the network stays busy.

#include <algorithm>
#include <distinit/fingerprint.hpp>

#include "gradients/executor.hpp"
#include "reduce/add_on_host.hpp"
#include "reduce/reducer.hpp"
#include "support/cache_line.hpp"

namespace distinit::detail {
namespace {

/// Moves the data of a collective that is already open.
Task sum_ranges(Reducer& reducer, std::span<const SumLayout::Range> ranges,
                std::span<const std::byte* const> partials, std::byte* totals,
                const Reducer::IsReady* is_ready = nullptr) {
  for (const SumLayout::Range& range : ranges) {
    co_await reducer.run(Reduction(range.dtype, Op::sum), partials,
                         range.total_offset / size_of(range.dtype), totals + range.total_offset,
                         range.elements, is_ready);
  }
}

/// Everything that an early sum uses. Its task owns these, since it may outlive the executor.
struct EarlySumInput {
  std::shared_ptr<Reducer> reducer;
  std::vector<SumLayout::Range> buckets;
  std::vector<const std::byte*> partials;
  std::byte* totals;
  std::shared_ptr<Buffer> stack_memory;
  std::shared_ptr<Buffer> totals_memory;
};

Task sum_released_bytes(Channel& channel, const Call& call, EarlySumInput input,
                        std::shared_ptr<EarlySum::Released> released) {
  co_await channel.open(call);
  co_await released->sleep_until(/*wanted=*/1, channel);
  // From here on the task polls, because its earlier transfers need MPI's progress.
  const Reducer::IsReady is_ready = [&](std::size_t bytes) {
    return released->covers(bytes, channel);
  };
  co_await sum_ranges(*input.reducer, input.buckets, input.partials, input.totals, &is_ready);
}

/// An empty tensor needs an address too.
std::byte* room_in(Buffer& buffer, std::size_t bytes) {
  return buffer.room_for<std::byte>(std::max<std::size_t>(bytes, 1));
}

class HostExecutor final : public GradientExecutor {
 public:
  explicit HostExecutor(const GradientSumInfo& info)
      : info_(info),
        layout_(info.layout),
        // Within one host, the cores do all the work of a sum, and there is no waiting to hide.
        overlaps_(info.overlap && channel_of(info.group).host_map().host_names.size() > 1),
        stack_(layout_, info.leaves, info.own_leaves,
               overlaps_ ? LeafStack::InTotals::last : LeafStack::InTotals::first),
        reducer_(channel_of(info.group), info.leaves) {}

  /// Each gradient starts on a cache line, as a tensor of its own does. Some of PyTorch's kernels
  /// round differently at other addresses.
  [[nodiscard]] Packing packing() const override {
    return {.alignment = cache_line_bytes / sizeof(float)};
  }
  [[nodiscard]] bool overlaps() const override { return overlaps_; }

  [[nodiscard]] std::size_t stack_bytes() const override { return stack_.bytes(); }

  void prepare(bool /*has_new_layout*/, const Allocate& /*allocate*/) override {
    // Reusing the last step's totals saves page faults, but the program may still hold them.
    program_keeps_totals_ |= totals_memory_.use_count() > 1;
    if (totals_memory_.use_count() != 1) totals_memory_ = std::make_shared<Buffer>();
    totals_ = room_in(*totals_memory_, layout_.total_bytes());
    stack_.place(address_of(room_in(*stack_memory_, stack_.bytes())), address_of(totals_));
    sent_hashes_.resize(overlaps_ ? layout_.size() : 0);
    hash_differences_.assign(sent_hashes_.size(), 0);
  }

  void begin_step(bool /*are_layouts_equal*/, void* /*stream*/) override {
    float_mode_ = FloatMode();
  }

  void add(int leaf, std::size_t index, const void* values, void* /*stream*/) override {
    const ScopedFloatMode mode(float_mode_);
    add_on_host(stack_, Reduction(layout_.forms()[index].dtype, Op::sum), leaf, index, values);
  }

  void sum(std::span<const SumLayout::Range> ranges, void* /*stream*/) override {
    const ScopedFloatMode mode(float_mode_);
    const std::string arguments = info_.describe();
    Channel::start(
        info_.group, info_.call(arguments), Mode::blocking,
        [&](Channel& channel, const Call& call) { return open_and_sum(channel, call, ranges); })
        .wait();
  }

  std::vector<std::shared_ptr<void>> lend_totals() override {
    const ScopedFloatMode mode(float_mode_);
    std::vector<std::shared_ptr<void>> totals(layout_.size());
    for (std::size_t index = 0; index < layout_.size(); ++index) {
      const auto [dtype, elements] = layout_.forms()[index];
      const Reduction reduction(dtype, Op::sum);
      std::byte* const wide = totals_ + layout_[index].total_offset;
      if (!reduction.widens() && !program_keeps_totals_) {
        totals[index] = {totals_memory_, wide};
        continue;
      }
      const auto memory = std::make_shared<Buffer>();
      std::byte* const copy = room_in(*memory, elements * size_of(dtype));
      reduction.narrow(wide, copy, elements);
      totals[index] = {memory, copy};
    }
    return totals;
  }

  std::unique_ptr<EarlySum> start_early_sum(const Call& call) override {
    if (!early_reducer_) {
      early_group_ = private_copy_of(info_.group);
      early_reducer_ = std::make_shared<Reducer>(channel_of(early_group_), info_.leaves);
    }
    const std::span partials = stack_.host_partials();
    EarlySumInput input{early_reducer_, layout_.buckets(), {partials.begin(), partials.end()},
                        totals_,        stack_memory_,     totals_memory_};
    return std::make_unique<EarlySum>(
        early_group_, call, [&](Channel& channel, const Call& kept, const auto& released) {
          return sum_released_bytes(channel, kept, std::move(input), released);
        });
  }

  void end_early_sum(EarlySum& sum, void* /*stream*/) override { sum.work().wait(); }

  void release(EarlySum& sum, std::size_t ready, void* /*stream*/) override {
    sum.release(ready < layout_.size() ? layout_[layout_.order()[ready]].total_offset
                                       : layout_.total_bytes());
  }

  void send(EarlySum& sum, std::size_t index, const void* values, std::size_t ready,
            void* stream) override {
    add(info_.own_leaves.last - 1, index, values, stream);
    release(sum, ready, stream);
    // The hash comes last, so that the network need not wait for it.
    sent_hashes_[index] = hash_gradient(index, values);
  }

  void hash_again(std::span<const std::size_t> sent, std::span<const void* const> gradients,
                  void* /*stream*/) override {
    for (const std::size_t index : sent)
      hash_differences_[index] = sent_hashes_[index] != hash_gradient(index, gradients[index]);
  }

  std::span<const std::uint64_t> hash_differences() override { return hash_differences_; }

 private:
  [[nodiscard]] Fingerprint hash_gradient(std::size_t index, const void* values) const {
    const auto [dtype, elements] = layout_.forms()[index];
    const std::size_t bytes = values != nullptr ? elements * size_of(dtype) : 0;
    return fingerprint(std::span(static_cast<const std::byte*>(values), bytes));
  }

  Task open_and_sum(Channel& channel, const Call& call, std::span<const SumLayout::Range> ranges) {
    co_await channel.open(call);
    co_await sum_ranges(reducer_, ranges, stack_.host_partials(), totals_);
  }

  const GradientSumInfo& info_;
  const SumLayout& layout_;
  bool overlaps_;
  LeafStack stack_;
  Reducer reducer_;
  /// The rounding and flush-to-zero mode when the step began. A micro-batch may switch to another.
  FloatMode float_mode_;

  std::shared_ptr<Buffer> stack_memory_ = std::make_shared<Buffer>();
  /// The framework's gradient tensors share this buffer, unless they are 16-bit.
  std::shared_ptr<Buffer> totals_memory_;
  std::byte* totals_ = nullptr;
  /// The program has kept a gradient beyond its step, and with it that step's whole buffer. From
  /// then on it gets a separate copy of each gradient.
  bool program_keeps_totals_ = false;

  // The remaining members serve overlap.
  Group early_group_;
  std::shared_ptr<Reducer> early_reducer_;
  std::vector<Fingerprint> sent_hashes_;
  std::vector<std::uint64_t> hash_differences_;
};

}  // namespace

std::unique_ptr<GradientExecutor> make_host_executor(const GradientSumInfo& info) {
  return std::make_unique<HostExecutor>(info);
}

}  // namespace distinit::detail
