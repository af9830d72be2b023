// Runs a `GradientReducer`'s work on the rank's GPU, in memory from the framework's allocator.

#include <algorithm>
#include <deque>

#include "device/plan_runner.hpp"
#include "device/stream_order.hpp"
#include "gradients/executor.hpp"
#include "reduce/leaf_stack.hpp"

namespace distinit::detail {
namespace {

using device::DeviceGuard;
using device::Stream;

/// The events that tell an early sum when its input has been written on the GPU.
struct InputEvents {
  explicit InputEvents(const device::OwnGpu& gpu) : order(gpu) {}

  device::StreamOrder order;
  /// Each bucket has its own event. The host runs ahead of the GPU, so a shared event would soon
  /// stand for later buckets too, and delay this one.
  std::deque<device::Event> bucket_is_ready;
};

/// The ranks meet on the host before each bucket. So no NCCL kernel waits for a rank that is late,
/// which would occupy the GPU and have no deadline.
Task wait_for_bucket(Channel& channel, const Call& call, const InputEvents& events,
                     EarlySum::Released& released, std::size_t bucket, Stream stream) {
  co_await released.sleep_until(bucket + 1, channel);
  co_await channel.open(call);
  // An abandoned step has no event for its remaining buckets.
  const bool has_event = bucket < released.amount();
  (has_event ? events.bucket_is_ready[bucket] : events.order.last()).precede(stream);
}

Task sum_released_buckets(Channel& channel, const Call& call, device::Plan plan,
                          std::shared_ptr<const InputEvents> events,
                          std::shared_ptr<EarlySum::Released> released) {
  co_await channel.open(call);
  Task running = device::route_of(channel).runner->run(
      std::move(plan),
      [&](std::size_t bucket, Stream stream) {
        return wait_for_bucket(channel, call, *events, *released, bucket, stream);
      },
      channel.running_operation());
  co_await std::move(running);
}

class DeviceExecutor final : public GradientExecutor {
 public:
  /// The data travels in `sum_group`, which is a private copy of the program's group with overlap.
  DeviceExecutor(const GradientSumInfo& info, const Group& sum_group, const device::OwnGpu& gpu)
      : info_(info),
        layout_(info.layout),
        sum_group_(sum_group),
        gpu_(gpu),
        runner_(*device::route_of(channel_of(sum_group)).runner),
        stack_(layout_, info.leaves, info.own_leaves, LeafStack::InTotals::last),
        events_(std::make_shared<InputEvents>(gpu)) {}

  /// Without overlap, one bucket of each type is best.
  [[nodiscard]] Packing packing() const override {
    const auto& tuning = sum_group_.job().attachments.get<device::Tuning>();
    return {.alignment = device::tensor_alignment,
            .bucket_bytes = overlaps() ? tuning.bucket_bytes : SIZE_MAX,
            .widens = false};
  }
  [[nodiscard]] bool overlaps() const override { return info_.overlap && sum_group_.size() > 1; }
  [[nodiscard]] const Group* gpu_group() const override { return &sum_group_; }
  [[nodiscard]] std::size_t stack_bytes() const override { return stack_.bytes(); }

  void prepare(bool has_new_layout, const Allocate& allocate) override {
    totals_ = nullptr;
    if (has_new_layout || !stack_memory_) {
      const DeviceGuard current(gpu_.dist());
      stack_memory_ = hash_sums_ = nullptr;
      if (overlaps()) {
        hash_sums_ = allocate(std::max<std::size_t>(hash_bytes(), 1), /*for_totals=*/false);
        hash_differences_ = device::new_pinned_memory(gpu_, hash_bytes());
      }
      stack_memory_ = allocate(std::max<std::size_t>(stack_.bytes(), 1), /*for_totals=*/false);
    }
    totals_ = allocate(std::max<std::size_t>(layout_.total_bytes(), 1), /*for_totals=*/true);
    stack_.place(address_of(stack_memory_.get()), address_of(totals_.get()));
    pending_merges_.clear();
    pending_hashes_.clear();
  }

  void begin_step(bool are_layouts_equal, Stream stream) override {
    const DeviceGuard current(gpu_.dist());
    // Even without hashes, this orders the sum after the work of the memory's previous owner.
    events_->order.queue(stream, [&] {
      if (overlaps() && hash_bytes() > 0)
        gpu_.driver().zero(address_of(hash_sums_.get()), hash_bytes(), stream);
    });
    if (!are_layouts_equal || reserved_layout_ == layout_.hash()) return;
    if (!reserved_layout_) connect(stream);
    reserve_scratch();
    reserved_layout_ = layout_.hash();
  }

  void require_accessible(std::span<const void* const> gradients) const override {
    const DeviceGuard current(gpu_.dist());
    for (std::size_t index = 0; index < gradients.size(); ++index) {
      if (gradients[index] != nullptr)
        gpu_.require_accessible(gradients[index], layout_[index].elements, "a gradient");
    }
  }

  void add(int leaf, std::size_t index, const void* values, Stream stream) override {
    // One launch serves only gradients that were written on one stream.
    if (stream != stream_) flush();
    stream_ = stream;
    pending_merges_.push_back(stack_.merge_for(leaf, index, values));
  }

  void flush() override {
    if (pending_merges_.empty()) return;
    const DeviceGuard current(gpu_.dist());
    events_->order.queue(stream_, [this] {
      // The hashes come first, so that a write between the two launches counts as a change.
      launch(gpu_.driver(), pending_hashes_, /*subtracts=*/false, stream_);
      launch(gpu_.driver(), pending_merges_, stream_);
    });
    pending_hashes_.clear();
    pending_merges_.clear();
  }

  void sum(std::span<const SumLayout::Range> ranges, Stream stream) override {
    const std::string arguments = info_.describe();
    Work work = Channel::start(
        sum_group_, info_.call(arguments), Mode::async, [&](Channel& channel, const Call& call) {
          return device::guarded(sum_group_.job(), &gpu_, open_and_sum(channel, call, ranges));
        });
    wait_on(stream, work);
  }

  std::vector<std::shared_ptr<void>> lend_totals() override {
    std::vector<std::shared_ptr<void>> totals(layout_.size());
    for (std::size_t index = 0; index < totals.size(); ++index)
      totals[index] = {totals_,
                       static_cast<std::byte*>(totals_.get()) + layout_[index].total_offset};
    totals_ = nullptr;
    return totals;
  }

  std::unique_ptr<EarlySum> start_early_sum(const Call& call) override {
    const DeviceGuard current(gpu_.dist());
    while (events_->bucket_is_ready.size() < layout_.buckets().size())
      events_->bucket_is_ready.emplace_back(gpu_);
    make_plan(layout_.buckets());
    const auto make_task = [this](Channel& channel, const Call& kept, const auto& released) {
      return device::guarded(sum_group_.job(), &gpu_,
                             sum_released_buckets(channel, kept, plan_, events_, released));
    };
    return std::make_unique<EarlySum>(sum_group_, call, make_task,
                                      std::vector{stack_memory_, totals_});
  }

  void end_early_sum(EarlySum& sum, Stream stream) override { wait_on(stream, sum.work()); }

  /// Only whole buckets are released.
  void release(EarlySum& sum, std::size_t ready, Stream stream) override {
    const std::span ends = layout_.bucket_ends();
    for (std::size_t bucket = sum.released(); bucket < ends.size() && ends[bucket] <= ready;) {
      flush();
      const DeviceGuard current(gpu_.dist());
      // The latest addition was on this stream, and follows those on any other.
      events_->bucket_is_ready[bucket].record(stream);
      sum.release(++bucket);
    }
  }

  void send(EarlySum& sum, std::size_t index, const void* values, std::size_t ready,
            Stream stream) override {
    add(info_.own_leaves.last - 1, index, values, stream);
    pending_hashes_.push_back(hash_job_of(index, values));
    release(sum, ready, stream);
  }

  /// The kernel subtracts the second hash from the first, which leaves zero if they are equal.
  void hash_again(std::span<const std::size_t> sent, std::span<const void* const> gradients,
                  Stream stream) override {
    std::vector<device::Hashed> jobs;
    for (const std::size_t index : sent) jobs.push_back(hash_job_of(index, gradients[index]));
    const DeviceGuard current(gpu_.dist());
    events_->order.queue(stream, [&] {
      launch(gpu_.driver(), jobs, /*subtracts=*/true, stream);
      gpu_.driver().copy(address_of(hash_differences_.get()), address_of(hash_sums_.get()),
                         hash_bytes(), stream);
    });
  }

  std::span<const std::uint64_t> hash_differences() override {
    const DeviceGuard current(gpu_.dist());
    // Usually the step driver has just waited for the stream.
    if (!events_->order.last().is_done()) events_->order.last().wait();
    return {reinterpret_cast<const std::uint64_t*>(hash_differences_.get()), layout_.size()};
  }

 private:
  /// All that a plan depends on, and that may change between steps.
  struct PlanKey {
    std::vector<SumLayout::Range> ranges;
    const void* stack = nullptr;
    const void* totals = nullptr;
    Address scratch = 0;

    friend bool operator==(const PlanKey&, const PlanKey&) = default;
  };

  [[nodiscard]] std::size_t hash_bytes() const { return layout_.size() * sizeof(std::uint64_t); }

  [[nodiscard]] device::Hashed hash_job_of(std::size_t index, const void* values) const {
    const auto [dtype, elements] = layout_.forms()[index];
    return {.values = address_of(values),
            .bytes = values != nullptr ? elements * size_of(dtype) : 0,
            .sum = address_of(hash_sums_.get()) + index * sizeof(std::uint64_t)};
  }

  /// Makes `stream` wait for a sum, and with it all of this executor's later work.
  void wait_on(Stream stream, Work& sum) {
    sum.wait(static_cast<CUstream_st*>(stream));
    const DeviceGuard current(gpu_.dist());
    events_->order.queue(stream, [] {});
  }

  /// Collective. Takes the scratch memory before the backward pass fills the framework's cache.
  void reserve_scratch() {
    device::run_blocking(info_.group, info_.call("the start of a step on GPUs"), &gpu_,
                         [&](Channel& channel, const Call& call) {
                           return plan_and_open(channel, call, layout_.buckets());
                         });
  }

  /// Sets `plan_`, unless it is still right. It throws if there is no room for the scratch memory.
  void make_plan(std::span<const SumLayout::Range> ranges) {
    PlanKey key{{ranges.begin(), ranges.end()},
                stack_memory_.get(),
                totals_.get(),
                runner_.scratch_address()};
    if (key == plan_key_) return;
    std::vector<Segment> segments;
    for (const SumLayout::Range& range : ranges) segments.push_back(stack_.segment_of(range));
    const device::SumTopology topology =
        device::topology_of(sum_group_.job(), channel_of(sum_group_), info_.leaves);
    plan_ = runner_.prepare(
        [&](device::Scratch& scratch) { return plan_allreduce(topology, segments, scratch); });
    key.scratch = runner_.scratch_address();
    plan_key_ = std::move(key);
  }

  /// NCCL allocates memory for a peer at their first transfer. To make that happen before the first
  /// backward pass, this sums a few elements of whatever the buffers hold.
  void connect(Stream stream) {
    std::vector<SumLayout::Range> ranges = layout_.buckets();
    for (SumLayout::Range& range : ranges)
      range.elements = std::min(range.elements, std::size_t{64} * sum_group_.size());
    sum(ranges, stream);
  }

  /// If a rank cannot make its plan, all ranks throw.
  Task plan_and_open(Channel& channel, const Call& call, std::span<const SumLayout::Range> ranges) {
    const device::Failure failure = device::failure_of([&] { make_plan(ranges); });
    const Call checked = device::failing_with(call, failure);
    co_await channel.open(checked);
  }

  Task open_and_sum(Channel& channel, const Call& call, std::span<const SumLayout::Range> ranges) {
    co_await plan_and_open(channel, call, ranges);
    Task running = runner_.run(plan_, events_->order.last(), channel.running_operation());
    co_await std::move(running);
  }

  const GradientSumInfo& info_;
  const SumLayout& layout_;
  Group sum_group_;
  const device::OwnGpu& gpu_;
  device::PlanRunner& runner_;
  /// The hash of the layout for which the runner has scratch memory. It is the same on all ranks.
  std::optional<std::uint64_t> reserved_layout_;
  device::Plan plan_;
  PlanKey plan_key_;

  LeafStack stack_;
  std::shared_ptr<void> stack_memory_;
  std::shared_ptr<void> totals_;
  /// One 64-bit number for each gradient, to which the hash kernel adds.
  std::shared_ptr<void> hash_sums_;
  /// A copy of `hash_sums_` in pinned host memory.
  std::shared_ptr<std::byte> hash_differences_;
  std::shared_ptr<InputEvents> events_;

  /// The work that the next `flush` launches on `stream_`.
  std::vector<Merge> pending_merges_;
  std::vector<device::Hashed> pending_hashes_;
  Stream stream_ = nullptr;
};

}  // namespace

std::unique_ptr<GradientExecutor> make_device_executor(const GradientSumInfo& info) {
  Job& job = info.group.job();
  const Group sum_group =
      info.overlap && info.group.size() > 1 ? private_copy_of(info.group) : info.group;
  const device::OwnGpu* gpu = nullptr;
  const device::Failure failure =
      device::failure_of([&] { gpu = &device::OwnGpu::of(Context(job)); });
  const Call call = device::failing_with(info.call("the start of NCCL"), failure);
  if (!device::connect_gpus(sum_group, call, gpu)) return nullptr;
  const DeviceGuard current(gpu->dist());
  return std::make_unique<DeviceExecutor>(info, sum_group, *gpu);
}

}  // namespace distinit::detail
