// `allreduce` and `reduce_scatter_sum` in host memory. Rank r is leaf r of the sum tree.

#include <fmt/format.h>

#include <algorithm>
#include <distinit/sum.hpp>
#include <optional>

#include "collective/arguments.hpp"
#include "collective/device_dispatch.hpp"
#include "reduce/reducer.hpp"
#include "reduce/scatter.hpp"

namespace distinit {
namespace detail {
namespace {

/// An attachment of the group, so that its reductions allocate nothing after the first.
struct RankSums {
  std::optional<Reducer> reducer;
  Buffer widened;
};

/// Every collective opens with an exchange that checks the call, in the order of the sum tree. A
/// small reduction travels in those same messages, and needs no others.
bool fits_opening(const Channel& channel, const Reduction& reduction, const Values& values) {
  return values.count * reduction.wide_bytes() <= Channel::max_payload && channel.size() > 1;
}

Payload payload_of(Channel& channel, const Reduction& reduction, const Values& values) {
  if (!reduction.widens()) return {values.bytes(), reduction.combine()};
  auto* const wide =
      channel.attachments().get<RankSums>().widened.room_for<std::byte>(Channel::max_payload);
  reduction.widen(values.bytes().data(), wide, values.count);
  return {{wide, values.count * reduction.wide_bytes()}, reduction.combine()};
}

Task reduce_large(Channel& channel, Reduction reduction, Values values) {
  auto& sums = channel.attachments().get<RankSums>();
  if (!sums.reducer) sums.reducer.emplace(channel, channel.size());

  // 16-bit floats are widened a piece at a time.
  const std::size_t piece_elements = reduction.widens() ? std::size_t{1} << 20U : values.count;
  for (std::size_t done = 0; done < values.count; done += piece_elements) {
    const std::size_t count = std::min(piece_elements, values.count - done);
    std::byte* const piece = values.bytes().data() + done * reduction.element_bytes();
    std::byte* const wide = reduction.widens()
                                ? sums.widened.room_for<std::byte>(count * reduction.wide_bytes())
                                : piece;
    if (reduction.widens()) reduction.widen(piece, wide, count);
    const std::span<const std::byte* const> partials(&wide, 1);
    co_await sums.reducer->run(reduction, partials, /*offset=*/0, wide, count);
    if (reduction.widens()) reduction.narrow(wide, piece, count);
  }
}

Task allreduce_task(Channel& channel, const Call& call, Values values, Op op) {
  const Reduction reduction(values.dtype, op);
  const bool is_small = fits_opening(channel, reduction, values);
  Payload payload = is_small ? payload_of(channel, reduction, values) : Payload();
  if (!reduction.widens()) payload.result = values.bytes().data();
  co_await channel.open(call, payload);
  if (!is_small) {
    co_await reduce_large(channel, reduction, values);
  } else if (reduction.widens()) {
    reduction.narrow(channel.payload(), values.bytes().data(), values.count);
  }
}

Task reduce_scatter_task(Channel& channel, const Call& call, Values values, Result shard) {
  const Reduction reduction(values.dtype, Op::sum);
  if (!fits_opening(channel, reduction, values)) {
    const std::byte* const partial = values.bytes().data();
    const ScatteredSum sum{reduction,    channel.size(), {&partial, 1}, /*are_wide=*/false,
                           values.count, values.row,     shard};
    co_await reduce_scatter(channel, call, sum);
    co_return;
  }
  const Payload payload = payload_of(channel, reduction, values);
  co_await channel.open(call, payload);
  const auto [first, count] = shard_of(values.count, values.row, channel.size(), channel.rank());
  void* const result = shard.resize(shard.owner, count * reduction.element_bytes());
  reduction.narrow(channel.payload() + first * reduction.wide_bytes(),
                   static_cast<std::byte*>(result), count);
}

Call reduction_call(std::string_view kind, const Values& values, Label label) {
  return {.kind = kind,
          .label = label,
          .same_site = true,
          .dtype = values.dtype,
          .elements = values.count};
}

}  // namespace

Work allreduce(const Group& group, Values values, Op op, Label label, Mode mode) {
  // Op::sum is the same operation as allreduce_sum, so one rank may call either.
  Call call = reduction_call(op == Op::sum ? "allreduce_sum" : "allreduce", values, label);
  if (op != Op::sum) call.arguments = name_of(op);
  if (name_of(op).empty())
    call.failure = "allreduce: the operation is not a valid Op; use sum, min, max or product";
  return start_on_values(group, call, mode, values, {},
                         [op](Channel& channel, const Call& kept, Values own, Result /*none*/) {
                           return allreduce_task(channel, kept, own, op);
                         });
}

Work reduce_scatter_sum(const Group& group, Values values, Result result, Label label, Mode mode) {
  Call call = reduction_call("reduce_scatter_sum", values, label);
  const std::string arguments = describe_rows(values);
  const std::string failure = overlap_problem(call.kind, values, result);
  call.arguments = arguments;
  call.failure = failure;
  return start_on_values(group, call, mode, values, result, &reduce_scatter_task);
}

}  // namespace detail

}  // namespace distinit
