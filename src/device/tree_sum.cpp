#include "device/tree_sum.hpp"

#include "device/destination.hpp"
#include "reduce/add_on_host.hpp"

namespace distinit::detail::device {

TreeSum::TreeSum(const Group& group, DType dtype, int leaves, std::span<const std::size_t> sizes,
                 Label label)
    : AnyTreeSum(group, dtype, leaves, sizes, label,
                 {.alignment = tensor_alignment, .widens = false}, /*suffix=*/", on GPUs") {
  channel_of(group).progress().check_caller("cuda::TreeSum");
  const Failure failure = failure_of([this] { allocate(); });
  // As on the host, the ranks compare their arguments only when they finish.
  if (connect_gpus(group, failing_with({.kind = "making a cuda::TreeSum"}, failure), gpu_)) return;
  // The host's sum takes only wide partial sums. No tensor moves, and no buffer changes its size.
  layout_ = SumLayout(layout_.forms(), {.alignment = tensor_alignment, .widens = true});
}

TreeSum::~TreeSum() {
  if (order_) release_quietly(*gpu_, [this] { gpu_->release_after(order_->last()); });
}

void TreeSum::allocate() {
  gpu_ = &OwnGpu::of(Context(group_.job()));
  const DeviceGuard current(gpu_->dist());
  order_.emplace(*gpu_);
  const std::size_t bytes = stack_.bytes();
  // A single tensor's total is computed in the caller's buffer. Otherwise the totals overwrite the
  // bottom of the stack, if there is one and it has their type.
  const bool totals_need_room =
      layout_.size() > 1 && (bytes == 0 || wide_type_of(dtype_) != dtype_);
  memory_ = Memory(*gpu_, bytes + (totals_need_room ? layout_.total_bytes() : 0));
  totals_ = memory_.address() + (totals_need_room ? bytes : 0);
  stack_.place(memory_.address(), totals_);
}

/// `what` is such as "the total".
void TreeSum::require_accessible_tensors(std::string_view what) const {
  for (std::size_t i = 0; i < tensors().size(); ++i) {
    gpu_->require_accessible(
        tensors()[i].data, tensors()[i].elements,
        tensors().size() > 1 ? fmt::format("tensor {} of {}", i, what) : std::string(what));
  }
}

void TreeSum::add_leaf(int leaf, Stream stream) {
  refuse_in_child("cuda::TreeSum::add");
  if (gpu_->dist().gpus().empty()) {
    for (std::size_t i = 0; i < tensors().size(); ++i)
      add_on_host(stack_, Reduction(dtype_, Op::sum), leaf, i, tensors()[i].data);
    return;
  }
  const DeviceGuard current(gpu_->dist());
  require_accessible_tensors(fmt::format("leaf {}", leaf));
  std::vector<Merge> merges(tensors().size());
  for (std::size_t i = 0; i < merges.size(); ++i)
    merges[i] = stack_.merge_for(leaf, i, tensors()[i].data);
  order_->queue(stream, [&] { launch(gpu_->driver(), merges, stream); });
}

void TreeSum::wait_for_leaves() {
  const DeviceGuard current(gpu_->dist());
  order_->last().wait();
}

Work TreeSum::start_finish(const Call& call, Mode mode, Stream stream) {
  return start_request(call, mode, stream, [this](Request& request) {
    require_accessible_tensors("the total");
    for (std::size_t i = 0; const auto [data, elements] : tensors())
      request.outputs.push_back({layout_[i++].first, elements, address_of(data)});
  });
}

Work TreeSum::finish_scatter(Destination shard, Stream stream, Mode mode) {
  return start_request(scatter_call(), mode, stream,
                       [&](Request& request) { request_shard(request, shard); });
}

/// Shards divide the tensors' elements end to end, without the padding that the bucket has.
void TreeSum::request_shard(Request& request, Destination shard) const {
  gpu_->require_accessible(shard.bytes.data(), shard.bytes.size(), "the shard");
  const auto start_of = [&](int rank) { return share_start(elements_, group_.size(), rank); };
  const std::size_t first = start_of(group_.rank());
  const std::size_t last = start_of(group_.rank() + 1);
  const Address place = place_result(*gpu_, shard, (last - first) * size_of(dtype_), dtype_,
                                     "TreeSum::finish_scatter");

  // Without padding, the current tensor has the elements from `before` up to `after`.
  std::size_t before = 0;
  for (const std::size_t index : layout_.order()) {
    const SumLayout::Range& tensor = layout_[index];
    const std::size_t after = before + tensor.elements;
    for (int rank = static_cast<int>(request.bounds.size());
         rank < group_.size() && start_of(rank) < after; ++rank)
      request.bounds.push_back(tensor.first + start_of(rank) - before);
    if (const std::size_t from = std::max(first, before); from < std::min(last, after)) {
      request.outputs.push_back({tensor.first + from - before, std::min(last, after) - from,
                                 place + (from - first) * size_of(dtype_)});
    }
    before = after;
  }
  request.bounds.resize(group_.size() + 1, bucket().elements);
}

Work TreeSum::start_request(const Call& call, Mode mode, Stream stream,
                            const std::function<void(Request&)>& describe) {
  refuse_in_child(call.kind);
  Request request;
  if (call.failure.empty()) {
    request.failure = failure_of([&] {
      const DeviceGuard current(gpu_->dist());
      describe(request);
      // The sum must follow the earlier work of the caller's stream.
      order_->queue(stream, [] {});
    });
  }
  return start(call, mode, [&](Channel& channel, const Call& kept) {
    return guarded(group_.job(), gpu_, run(channel, kept, std::move(request)));
  });
}

Task TreeSum::run(Channel& channel, const Call& call, Request request) {
  PlanRunner* const runner = route_of(channel).runner.get();
  Plan plan;
  if (runner != nullptr && call.failure.empty() && request.failure.message.empty()) {
    request.failure = failure_of([&] {
      plan = runner->prepare([&](Scratch& scratch) { return plan_for(request, scratch); });
    });
  }
  const Call checked = failing_with(call, request.failure);
  co_await channel.open(checked);
  Task summing = runner != nullptr
                     ? runner->run(std::move(plan), order_->last(), channel.running_operation())
                     : sum_through_host(request);
  co_await std::move(summing);
  // The plan may still be running, and the next leaf would overwrite its input.
  if (runner != nullptr) order_->queue(runner->last_stream(), [] {});
}

SumLayout::Range TreeSum::bucket() const {
  return layout_.buckets().empty() ? SumLayout::Range() : layout_.buckets().front();
}

Plan TreeSum::plan_for(const Request& request, Scratch& scratch) const {
  const SumTopology topology = topology_of(group_.job(), channel_of(group_), leaves_);
  const auto in_totals = [&](std::size_t first) { return Partial{totals_}.from(first, dtype_); };
  const bool is_direct = layout_.size() == 1;
  Segment segment = stack_.segment_of(bucket());
  if (!request.bounds.empty()) segment.total = in_totals(request.bounds[topology.rank]).address;
  if (is_direct && !request.outputs.empty()) segment.total = request.outputs.front().to;

  Plan plan = request.bounds.empty()
                  ? plan_allreduce(topology, {&segment, 1}, scratch)
                  : plan_reduce_scatter(topology, segment, request.bounds, scratch);
  if (is_direct) return plan;
  Round& copying = plan.emplace_back();
  for (const auto& [first, elements, to] : request.outputs)
    copying.merges.push_back({dtype_, Op::sum, {in_totals(first)}, {to}, elements});
  return plan;
}

/// Copies this rank's partial sums to the host, reduces them there, and copies the outputs back.
Task TreeSum::sum_through_host(const Request& request) {
  co_await until([this] { return order_->last().is_done(); });
  const Segment segment = stack_.segment_of(bucket());
  const Reduction reduction(dtype_, Op::sum);
  const std::size_t bytes = segment.elements * reduction.wide_bytes();
  Buffer wide_memory;
  Buffer narrow_memory;
  // The total overwrites the copy of the first partial sum.
  auto* const total =
      wide_memory.room_for<std::byte>(std::max<std::size_t>(segment.partials.size(), 1) * bytes);
  auto* const narrow = reduction.widens()
                           ? narrow_memory.room_for<std::byte>(segment.elements * size_of(dtype_))
                           : total;

  std::vector<const std::byte*> copies;
  for (const Partial& partial : segment.partials) {
    copies.push_back(total + copies.size() * bytes);
    gpu_->copy_now(address_of(copies.back()), partial.address, bytes);
  }
  if (!host_reducer_) host_reducer_.emplace(channel_of(group_), leaves_);
  co_await host_reducer_->run(reduction, copies, /*offset=*/0, total, segment.elements);

  if (reduction.widens()) reduction.narrow(total, narrow, segment.elements);
  for (const auto& [first, elements, to] : request.outputs)
    gpu_->copy_now(to, address_of(narrow + first * size_of(dtype_)), elements * size_of(dtype_));
}

}  // namespace distinit::detail::device
