#include "device/tree_sum.hpp"

#include <limits>
#include <numeric>

#include "device/destination.hpp"
#include "reduce/summable.hpp"

namespace distinit::detail::device {
namespace {

/// `what` is such as "the total".
template <class Void>
void require_all_in_reach(const OwnGpu& gpu, std::span<const Span<Void>> tensors,
                          std::string_view what) {
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].data == nullptr && std::is_const_v<Void>) continue;
    gpu.require_reach(
        tensors[i].data, tensors[i].elements,
        tensors.size() > 1 ? fmt::format("tensor {} of {}", i, what) : std::string(what));
  }
}

}  // namespace

TreeSum::TreeSum(const Group& group, DType dtype, int leaves, std::span<const std::size_t> sizes,
                 Label label)
    : group_(group),
      dtype_(dtype),
      leaves_(leaves),
      ledger_(group, leaves, sizes, label),
      tensors_(sizes.size()),
      partials_(leaves, owned_leaves(leaves, group.size(), group.rank()),
                /*spares_earlier=*/false) {
  with_summable(dtype, [](auto /*value*/) {});
  std::vector<GradientForm> forms;
  for (const std::size_t size : sizes) forms.push_back({dtype, size});
  // An empty list has its one bucket too.
  if (forms.empty()) forms.push_back({dtype, 0});
  std::vector<std::size_t> order(forms.size());
  std::iota(order.begin(), order.end(), 0);
  std::iota(tensors_.begin(), tensors_.end(), 0);
  buckets_ = Buckets(forms, order, std::numeric_limits<std::size_t>::max());

  channel_of(group).progress().check_caller("cuda::TreeSum");
  const Failure failure = failure_of([this] { take_memory(); });
  // Ranks are compared when they finish, as on the host.
  Channel::start(group, failing_with({.kind = "making a cuda::TreeSum"}, failure), Mode::blocking,
                 [this](Channel& /*channel*/, const Call& call) {
                   return guarded(group_.job(), gpu_, connect(call));
                 })
      .wait();
}

TreeSum::~TreeSum() {
  if (order_) release_quietly(*gpu_, [this] { gpu_->release_after(order_->last()); });
}

void TreeSum::take_memory() {
  gpu_ = &OwnGpu::of(Context(group_.job()));
  const OnGpu current(gpu_->dist());
  order_.emplace(*gpu_);
  const std::size_t bytes = partials_.bytes_for(buckets_);
  // One tensor's total is made in the caller's buffer, and a wide one on the first partial.
  const bool totals_need_room =
      tensors_.size() > 1 && (bytes == 0 || buckets_.total_bytes() != buckets_.partial_bytes());
  memory_ = Memory(*gpu_, bytes + (totals_need_room ? buckets_.total_bytes() : 0));
  totals_ = memory_.address() + (totals_need_room ? bytes : 0);
  partials_.place(buckets_, memory_.address(), totals_);
}

Task TreeSum::connect(const Call& call) {
  Channel& channel = channel_of(group_);
  co_await channel.open(call);
  co_await find_route(group_.job(), channel);
}

void TreeSum::add(int leaf, std::span<const Input> tensors, Stream stream) {
  refuse_while_finishing("cuda::TreeSum::add");
  ledger_.check_leaf(leaf, tensors, /*may_be_empty=*/false);
  const OnGpu current(gpu_->dist());
  require_all_in_reach(*gpu_, tensors, fmt::format("leaf {}", leaf));
  std::vector<const void*> values;
  for (const Input& tensor : tensors) values.push_back(tensor.data);
  order_->queue(
      stream, [&] { launch(gpu_->driver(), partials_.merges_of(leaf, tensors_, values), stream); });
  ledger_.count_leaf();
}

void TreeSum::wait_for_leaves() {
  const OnGpu current(gpu_->dist());
  order_->last().wait();
}

Work TreeSum::finish(std::span<const Output> totals, Stream stream, Mode mode) {
  constexpr std::string_view kind = "cuda::TreeSum::finish";
  refuse_while_finishing(kind);
  Request request;
  request.failure = failure_of([&] {
    if (const std::string problem = ledger_.finish_problem(totals); !problem.empty())
      fail_input("{}", problem);
    const OnGpu current(gpu_->dist());
    require_all_in_reach(*gpu_, totals, "the total");
    for (const std::size_t i : tensors_)
      request.deliveries.push_back(
          {buckets_.slot(i).first, totals[i].elements, address_of(totals[i].data)});
  });
  return start(kind, std::move(request), stream, mode);
}

Work TreeSum::finish_scatter(Destination shard, Stream stream, Mode mode) {
  constexpr std::string_view kind = "cuda::TreeSum::finish_scatter";
  refuse_while_finishing(kind);
  Request request;
  request.failure = failure_of([&] {
    if (const std::string problem = ledger_.missing_leaf(kind); !problem.empty())
      fail_input("{}", problem);
    const OnGpu current(gpu_->dist());
    gpu_->require_reach(shard.bytes.data(), shard.bytes.size(), "the shard");
    deliver_shard(request, shard);
  });
  return start(kind, std::move(request), stream, mode);
}

/// Shards are counted in the tensors end to end, without the bucket's gaps.
void TreeSum::deliver_shard(Request& request, Destination shard) const {
  const auto start_of = [&](int rank) {
    return share_start(ledger_.elements(), group_.size(), rank);
  };
  const std::size_t first = start_of(group_.rank());
  const std::size_t last = start_of(group_.rank() + 1);
  const Address place = place_result(*gpu_, shard, (last - first) * size_of(dtype_), dtype_,
                                     "TreeSum::finish_scatter");

  std::size_t before = 0;
  for (const std::size_t tensor : tensors_) {
    const Buckets::Slot& slot = buckets_.slot(tensor);
    const std::size_t after = before + slot.elements;
    for (int rank = static_cast<int>(request.bounds.size());
         rank < group_.size() && start_of(rank) < after; ++rank)
      request.bounds.push_back(slot.first + start_of(rank) - before);
    if (const std::size_t from = std::max(first, before); from < std::min(last, after)) {
      request.deliveries.push_back({slot.first + from - before, std::min(last, after) - from,
                                    place + (from - first) * size_of(dtype_)});
    }
    before = after;
  }
  request.bounds.resize(group_.size() + 1, buckets_.all().front().elements);
}

void TreeSum::reset() noexcept {
  if (!is_finishing_) ledger_.reset();
}

void TreeSum::refuse_while_finishing(std::string_view kind) const {
  refuse_in_child(kind);
  if (!is_finishing_) return;
  channel_of(group_).progress().check_caller(kind);
  refuse_call("{} was called while the sum is being finished; wait for its Work first", kind);
}

Work TreeSum::start(std::string_view kind, Request request, Stream stream, Mode mode) {
  if (request.failure.message.empty()) {
    request.failure = failure_of([&] {
      const OnGpu current(gpu_->dist());
      order_->queue(stream, [] {});
    });
  }
  return Channel::start(
      group_, ledger_.call(kind, dtype_), mode, [&](Channel& /*channel*/, const Call& call) {
        is_finishing_ = true;
        // The task's hold on the sum, which may outlive its owner.
        const std::shared_ptr<void> hold(
            nullptr, [self = shared_from_this()](void* /*none*/) { self->is_finishing_ = false; });
        return guarded(group_.job(), gpu_, run(hold, call, std::move(request)));
      });
}

Task TreeSum::run(std::shared_ptr<void> /*hold*/, const Call& call, Request request) {
  Channel& channel = channel_of(group_);
  Link* const link = route_of(channel).link.get();
  Plan plan;
  if (link != nullptr && request.failure.message.empty()) {
    request.failure = failure_of([&] {
      plan = link->prepare([&](Scratch& scratch) { return plan_for(request, scratch); });
    });
  }
  const Call checked = failing_with(call, request.failure);
  co_await channel.open(checked);
  Task summing = link != nullptr ? link->run(std::move(plan), order_->last()) : by_host(request);
  co_await std::move(summing);
  ledger_.reset();
}

Plan TreeSum::plan_for(const Request& request, Scratch& scratch) const {
  const Team team = team_of(group_.job(), channel_of(group_), leaves_);
  const auto in_totals = [&](std::size_t first) { return Partial{totals_}.from(first, dtype_); };
  const bool is_direct = tensors_.size() == 1;
  Segment segment = partials_.segment_of(0);
  if (!request.bounds.empty()) segment.total = in_totals(request.bounds[team.rank]).address;
  if (is_direct && !request.deliveries.empty()) segment.total = request.deliveries.front().to;

  Plan plan = request.bounds.empty() ? plan_allreduce(team, {&segment, 1}, scratch)
                                     : plan_reduce_scatter(team, segment, request.bounds, scratch);
  if (is_direct) return plan;
  Tick& copying = plan.emplace_back();
  for (const auto& [first, elements, to] : request.deliveries)
    copying.merges.push_back({dtype_, Op::sum, {in_totals(first)}, {to}, elements});
  return plan;
}

/// Only the partials cross to the host, and not each leaf.
Task TreeSum::by_host(const Request& request) {
  co_await until([this] { return order_->last().is_done(); });
  const Segment segment = partials_.segment_of(0);
  const Reduction reduction(dtype_, Op::sum);
  const std::size_t bytes = segment.elements * reduction.wide_bytes();
  Buffer wide_memory;
  Buffer narrow_memory;
  auto* const total =
      wide_memory.room_for<std::byte>(std::max<std::size_t>(segment.partials.size(), 1) * bytes);
  auto* const narrow = reduction.widens()
                           ? narrow_memory.room_for<std::byte>(segment.elements * size_of(dtype_))
                           : total;

  std::vector<const std::byte*> copies;
  for (const Partial& partial : segment.partials) {
    std::byte* const copy = total + copies.size() * bytes;
    const bool must_widen = reduction.widens() && partial.is_narrow;
    gpu_->copy_now(address_of(must_widen ? narrow : copy), partial.address,
                   segment.elements * partial.element_bytes(dtype_));
    if (must_widen) reduction.widen(narrow, copy, segment.elements);
    copies.push_back(copy);
  }
  if (!host_reducer_) host_reducer_.emplace(channel_of(group_), leaves_);
  co_await host_reducer_->run(reduction, copies, 0, total, segment.elements);

  if (reduction.widens()) reduction.narrow(total, narrow, segment.elements);
  for (const auto& [first, elements, to] : request.deliveries)
    gpu_->copy_now(to, address_of(narrow + first * size_of(dtype_)), elements * size_of(dtype_));
}

}  // namespace distinit::detail::device
