// Sums gradients on GPUs, in the framework's memory.

#include <algorithm>
#include <optional>

#include "device/partials.hpp"
#include "gradients/arrivals.hpp"
#include "gradients/early_buckets.hpp"
#include "gradients/path.hpp"

namespace distinit::detail {
namespace {

using device::address_of;
using device::Stream;

class DevicePath final : public GradientPath {
 public:
  /// `carrier` is the group whose link moves the data.
  DevicePath(const GradientSumShape& shape, const Group& carrier, const device::OwnGpu& gpu)
      : shape_(shape),
        carrier_(carrier),
        gpu_(gpu),
        link_(*device::route_of(channel_of(carrier)).link),
        partials_(shape.leaves, owned_leaves(shape.leaves, carrier.size(), carrier.rank()),
                  /*spares_earlier=*/true),
        order_(std::make_shared<device::StreamOrder>(gpu)) {}

  void prepare(std::span<const GradientForm> forms,
               const GradientReducer::Allocate& allocate) override {
    if (early_) early_->wait();
    early_.reset();
    totals_ = nullptr;
    if (!memory_ || !layout_.has_forms(forms)) {
      memory_ = hashes_ = nullptr;
      layout_ = GradientLayout(forms);
      forms_.assign(forms.begin(), forms.end());
      arrivals_ = Arrivals(forms.size());
      lay_out();
      hashes_ = allocate(std::max<std::size_t>(hash_bytes(), 1));
      memory_ = allocate(std::max<std::size_t>(partials_.bytes_for(buckets_), 1));
    }
    totals_ = allocate(std::max<std::size_t>(buckets_.total_bytes(), 1));
    lay_out();
  }

  void begin(Stream stream) override {
    const device::OnGpu current(gpu_.dist());
    stream_ = stream;
    // The framework's memory is this rank's only after the stream's earlier work.
    order_->queue(stream, [&] {
      if (overlaps() && !forms_.empty())
        gpu_.driver().zero(address_of(hashes_.get()), hash_bytes(), stream);
    });
    const Call call = shape_.call("the start of a step on GPUs");
    device::Plan plan;
    bool are_equal = false;
    run(shape_.group, call, [&](Channel& channel, const Call& kept) {
      return reserve(channel, kept, plan, are_equal);
    });
    if (!are_equal) return lay_out();
    if (!std::exchange(is_connected_, true)) {
      connect();
      // That may have moved the scratch.
      return begin(stream);
    }
    if (!overlaps()) return;

    arrivals_.begin_step();
    pending_.clear();
    offered_.assign(forms_.size(), nullptr);
    const std::string arguments = shape_.describe(layout_);
    early_.emplace(carrier_, shape_.call(arguments), std::move(plan), buckets_.all().size(), order_,
                   std::vector{memory_, totals_});
    if (shape_.own.empty()) early_->release_all();
  }

  bool begin_leaf(int leaf) override { return early_ && leaf == shape_.own.back(); }

  void offer(std::size_t index, const void* values, Stream stream) override {
    if (!arrivals_.arrive(index)) return;
    const device::OnGpu current(gpu_.dist());
    if (stream != pending_stream_) add_pending();
    pending_stream_ = stream;
    pending_.push_back(index);
    offered_[index] = values;

    const auto was_sent = [this](std::size_t tensor) { return arrivals_.was_sent(tensor); };
    const std::span all = buckets_.all();
    while (early_->released() < all.size() &&
           std::ranges::all_of(all[early_->released()].tensors, was_sent)) {
      add_pending();
      early_->release_next(stream);
    }
  }

  void end_leaf(int leaf, std::span<const void* const> gradients, Stream stream) override {
    const device::OnGpu current(gpu_.dist());
    for (std::size_t index = 0; index < gradients.size(); ++index) {
      if (gradients[index] != nullptr)
        gpu_.require_reach(gradients[index], forms_[index].elements, "a gradient");
    }
    stream_ = stream;
    if (!begin_leaf(leaf)) return add(leaf, layout_.order(), gradients, stream);

    add_pending();
    std::vector<std::size_t> sent;
    std::vector<std::size_t> rest;
    for (const std::size_t index : layout_.order())
      (arrivals_.was_sent(index) ? sent : rest).push_back(index);
    add(leaf, rest, gradients, stream);
    while (early_->released() < buckets_.all().size()) early_->release_next(stream);
    // The checks come last, since the link can work meanwhile.
    hash(sent, gradients, /*subtracts=*/true, stream);
    last_leaf_.assign(gradients.begin(), gradients.end());
  }

  std::vector<std::shared_ptr<void>> finish() override {
    const device::OnGpu current(gpu_.dist());
    if (early_) {
      finish_early_sum();
    } else {
      sum(all_segments());
    }
    std::vector<std::shared_ptr<void>> totals;
    totals.reserve(forms_.size());
    for (std::size_t index = 0; index < forms_.size(); ++index)
      totals.emplace_back(totals_,
                          static_cast<std::byte*>(totals_.get()) + buckets_.total_offset(index));
    totals_ = nullptr;
    return totals;
  }

  void abandon() noexcept override {
    if (early_) early_->release_all();
  }

 private:
  [[nodiscard]] bool overlaps() const { return shape_.overlap && carrier_.size() > 1; }
  [[nodiscard]] std::size_t hash_bytes() const { return forms_.size() * sizeof(std::uint64_t); }

  /// Without overlap, nothing is gained by more than one bucket of each type.
  void lay_out() {
    const std::size_t bucket_bytes = carrier_.job().attachments.get<device::Tuning>().bucket_bytes;
    buckets_ = device::Buckets(forms_, layout_.order(), overlaps() ? bucket_bytes : SIZE_MAX);
    partials_.place(buckets_, address_of(memory_.get()), address_of(totals_.get()));
  }

  [[nodiscard]] std::vector<device::Segment> all_segments() const {
    std::vector<device::Segment> segments;
    for (std::size_t bucket = 0; bucket < buckets_.all().size(); ++bucket)
      segments.push_back(partials_.segment_of(bucket));
    return segments;
  }

  void run(const Group& group, const Call& call, const auto& make_task) {
    Channel::start(group, call, Mode::blocking, [&](Channel& channel, const Call& kept) {
      return device::guarded(group.job(), &gpu_, make_task(channel, kept));
    }).wait();
  }

  [[nodiscard]] device::Failure try_to_plan(std::span<const device::Segment> segments,
                                            device::Plan& plan) {
    const device::Team team = device::team_of(carrier_.job(), channel_of(carrier_), shape_.leaves);
    return device::failure_of([&] {
      plan = link_.prepare(
          [&](device::Scratch& scratch) { return plan_allreduce(team, segments, scratch); });
    });
  }

  /// Takes the scratch before the backward pass, after which the framework's cache is fullest.
  Task reserve(Channel& channel, const Call& call, device::Plan& plan, bool& are_equal) {
    const device::Failure failure = try_to_plan(all_segments(), plan);
    const Call checked = device::failing_with(call, failure);
    co_await compare_layouts(channel, checked, shape_.leaves, layout_, are_equal);
  }

  /// NCCL takes the memory for a peer at its first transfer. This sums what the buffers happen to
  /// hold.
  void connect() {
    std::vector<device::Segment> segments = all_segments();
    for (device::Segment& segment : segments)
      segment.elements = std::min<std::size_t>(segment.elements, std::size_t{64} * carrier_.size());
    sum(segments);
  }

  void sum(const std::vector<device::Segment>& segments) {
    const std::string arguments = shape_.describe(layout_);
    run(carrier_, shape_.call(arguments),
        [&](Channel& channel, const Call& call) { return open_and_sum(channel, call, segments); });
  }

  Task open_and_sum(Channel& channel, const Call& call, std::span<const device::Segment> segments) {
    device::Plan plan;
    const device::Failure failure = try_to_plan(segments, plan);
    const Call checked = device::failing_with(call, failure);
    co_await channel.open(checked);
    Task running = link_.run(std::move(plan), order_->last());
    co_await std::move(running);
  }

  void add(int leaf, std::span<const std::size_t> tensors, std::span<const void* const> values,
           Stream stream) {
    order_->queue(
        stream, [&] { launch(gpu_.driver(), partials_.merges_of(leaf, tensors, values), stream); });
  }

  void hash(std::span<const std::size_t> tensors, std::span<const void* const> values,
            bool subtracts, Stream stream) {
    std::vector<device::Hashed> buffers;
    for (const std::size_t index : tensors) {
      const std::size_t bytes =
          values[index] != nullptr ? forms_[index].elements * size_of(forms_[index].dtype) : 0;
      buffers.push_back({address_of(values[index]), bytes,
                         address_of(hashes_.get()) + index * sizeof(std::uint64_t)});
    }
    order_->queue(stream, [&] { launch(gpu_.driver(), buffers, subtracts, stream); });
  }

  /// The hash comes first, so that a write between the two is seen as a change.
  void add_pending() {
    if (pending_.empty()) return;
    hash(pending_, offered_, /*subtracts=*/false, pending_stream_);
    add(shape_.own.back(), pending_, offered_, pending_stream_);
    pending_.clear();
  }

  void finish_early_sum() {
    if (!shape_.own.empty()) {
      std::vector<std::uint64_t> differences(forms_.size());
      channel_of(shape_.group).wait_until([this] { return order_->last().is_done(); });
      gpu_.copy_now(address_of(differences.data()), address_of(hashes_.get()), hash_bytes());
      for (std::size_t index = 0; index < forms_.size(); ++index)
        arrivals_.check(index, differences[index] != 0);
    }
    std::vector<std::uint32_t> turns = arrivals_.turns();
    distinit::allreduce(shape_.group, turns, Op::max, shape_.label.get());
    early_->wait();
    early_.reset();

    const auto has_changed = [&](std::size_t index) { return turns[index] == Arrivals::changed; };
    std::vector<device::Segment> changed;
    for (std::size_t bucket = 0; bucket < buckets_.all().size(); ++bucket) {
      const std::vector<std::size_t>& tensors = buckets_.all()[bucket].tensors;
      if (std::ranges::none_of(tensors, has_changed)) continue;
      // The first sum has written its totals over this rank's last partial.
      if (!shape_.own.empty()) add(shape_.own.back(), tensors, last_leaf_, stream_);
      changed.push_back(partials_.segment_of(bucket));
    }
    if (!changed.empty()) sum(changed);
    layout_.sort_by(turns);
  }

  const GradientSumShape& shape_;
  Group carrier_;
  const device::OwnGpu& gpu_;
  device::Link& link_;
  bool is_connected_ = false;

  std::vector<GradientForm> forms_;
  /// Only its order is used, which the buckets follow from the next step on.
  GradientLayout layout_;
  device::Buckets buckets_;
  device::DevicePartials partials_;
  std::shared_ptr<void> memory_;
  std::shared_ptr<void> totals_;
  std::shared_ptr<device::StreamOrder> order_;
  /// That of the step's latest call.
  Stream stream_ = nullptr;

  // With overlap.
  std::optional<EarlyBuckets> early_;
  Arrivals arrivals_;
  /// For each gradient, its hash when it was sent less that when the leaf ended.
  std::shared_ptr<void> hashes_;
  /// Gradients that have arrived on one stream, and wait for one launch.
  std::vector<std::size_t> pending_;
  Stream pending_stream_ = nullptr;
  std::vector<const void*> offered_;
  std::vector<const void*> last_leaf_;
};

Task find_gradients_route(Job& job, Channel& channel, const Call& call) {
  co_await channel.open(call);
  co_await device::find_route(job, channel);
}

}  // namespace

std::unique_ptr<GradientPath> make_device_path(const GradientSumShape& shape) {
  Job& job = shape.group.job();
  const Group carrier =
      shape.overlap && shape.group.size() > 1 ? private_copy_of(shape.group) : shape.group;
  const device::OwnGpu* gpu = nullptr;
  const device::Failure failure =
      device::failure_of([&] { gpu = &device::OwnGpu::of(Context(job)); });
  Channel::start(carrier, device::failing_with(shape.call("the start of NCCL"), failure),
                 Mode::blocking,
                 [&](Channel& channel, const Call& call) {
                   return device::guarded(job, gpu, find_gradients_route(job, channel, call));
                 })
      .wait();
  if (!device::route_of(channel_of(carrier)).link) return nullptr;
  const device::OnGpu current(gpu->dist());
  return std::make_unique<DevicePath>(shape, carrier, *gpu);
}

}  // namespace distinit::detail
