#include "reduce/any_sharded_sum.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <distinit/sum.hpp>

#include "collective/allgather.hpp"
#include "collective/host_result.hpp"
#include "reduce/merge_on_host.hpp"
#include "reduce/scatter.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

constexpr std::string_view round_call_kind = "ShardedSum::add_round";

/// One merge reads at most this many leaves. With more, a CPU's prefetcher loses track of them.
constexpr int most_leaves_of_a_merge = 32;

bool overlap(std::span<const std::byte> one, std::span<const std::byte> other) {
  const Address first = address_of(one.data());
  const Address second = address_of(other.data());
  return std::max(first, second) < std::min(first + one.size(), second + other.size());
}

}  // namespace

AnyShardedSum::AnyShardedSum(const Group& group, DType dtype, int leaves, std::size_t elements,
                             Label label)
    : group_(group),
      rank_(group.rank()),
      ranks_(group.size()),
      dtype_(dtype),
      leaves_(leaves),
      elements_(elements) {
  static_cast<void>(leaves_of(group, leaves));  // Checks the group and the number of leaves.
  label_.assign(label);
}

std::optional<int> AnyShardedSum::my_leaf(int round) const noexcept {
  if (round < 0 || round >= rounds() || rank_ >= leaves_ - round * ranks_) return std::nullopt;
  return round * ranks_ + rank_;
}

Shard AnyShardedSum::my_shard() const noexcept {
  return shard_of(elements_, /*row=*/1, ranks_, rank_);
}

void AnyShardedSum::add_round(int round, Values values, Values shard, void* stream) {
  const std::vector<std::uint8_t> has_values = open_round(round, values, shard);
  // If anything throws from here on, the sum must start again.
  next_round_ = 0;

  const std::size_t part_bytes = shard.count * size_of(dtype_);
  const std::size_t senders = std::ranges::count(has_values, 1);
  std::shared_ptr<void> received;
  if (ranks_ > 1 && senders > 0) {
    std::vector<std::size_t> counts(ranks_);
    for (int rank = 0; values.count > 0 && rank < ranks_; ++rank)
      counts[rank] = shard_of(elements_, /*row=*/1, ranks_, rank).count;
    received = allocate(senders * part_bytes);
    exchange(values, counts, {static_cast<std::byte*>(received.get()), senders * part_bytes},
             stream);
  }

  const int first_leaf = round * ranks_;
  const int leaf_count = std::min(ranks_, leaves_ - first_leaf);
  Address next_part = address_of(ranks_ > 1 ? received.get() : values.data);
  std::vector<Partial> arrived;
  for (int rank = 0; rank < leaf_count; ++rank) {
    const int leaf = first_leaf + rank;
    arrived.push_back({has_values[rank] != 0 ? next_part : 0, {leaf, leaf + 1}});
    next_part += has_values[rank] * part_bytes;
    if ((leaf + 1) % most_leaves_of_a_merge != 0 && rank + 1 < leaf_count) continue;
    push(arrived, address_of(shard.data), stream);
    arrived.clear();
  }
  wait_for_merges(stream);

  next_round_ = (round + 1) % rounds();
  if (next_round_ == 0) upper_entries_.clear();
}

std::vector<std::uint8_t> AnyShardedSum::open_round(int round, const Values& values,
                                                    const Values& shard) {
  const std::string problem = problem_with(round, values, shard);
  const std::string failure =
      problem.empty() ? "" : fmt::format("{}: {}", round_call_kind, problem);
  const std::string arguments = fmt::format("round {} of {} leaves", round, leaves_);
  const std::uint8_t own = values.count > 0 ? 1 : 0;
  std::vector<std::uint8_t> has_values;
  allgather_as(group_,
               {.kind = round_call_kind,
                .label = label(),
                .same_site = true,
                .dtype = dtype_,
                .elements = elements_,
                .arguments = arguments,
                .failure = failure},
               values_of(std::span(&own, 1)), result_in(has_values), Mode::blocking)
      .wait();
  return has_values;
}

std::string AnyShardedSum::problem_with(int round, const Values& values, const Values& shard) {
  if (round != 0 && round != next_round_) {
    return fmt::format("round {} is out of order; add round {} first, of the {} that there are",
                       round, next_round_, rounds());
  }
  if (values.count > 0 && !my_leaf(round))
    return fmt::format("this rank has no leaf in round {}; pass an empty span", round);
  if (values.count > 0 && values.count != elements_) {
    return fmt::format("the leaf has {}, but the sum was made for {}",
                       counted(values.count, "element"), elements_);
  }
  if (shard.count != my_shard().count) {
    return fmt::format("the shard has {}; give it the {} of my_shard()",
                       counted(shard.count, "element"), my_shard().count);
  }
  if (overlap(values.bytes(), shard.bytes()))
    return "the shard lies in the leaf; give it memory of its own";
  return memory_problem(values, shard);
}

void AnyShardedSum::push(std::span<const Partial> arrived, Address shard, void* stream) {
  if (my_shard().count == 0) return;
  std::vector<Partial> inputs;
  for (const LeafSpan subtree : subtrees_of({0, arrived.front().leaves.first}, leaves_))
    inputs.push_back({entry_at(inputs.size(), shard), subtree, /*is_narrow=*/false});
  const int earlier_entries = static_cast<int>(inputs.size());
  inputs.insert(inputs.end(), arrived.begin(), arrived.end());
  std::vector<LeafSpan> spans(inputs.size());
  std::ranges::transform(inputs, spans.begin(), &Partial::leaves);

  // A result may overwrite an input of an earlier addition, so they must run in this order.
  for (std::size_t depth = 0; const Addition& addition : additions_of(spans, leaves_)) {
    const auto terms = std::span(inputs).subspan(addition.first_input, addition.merges.size());
    const Partial result{entry_at(depth++, shard),
                         {terms.front().leaves.first, terms.back().leaves.last},
                         /*is_narrow=*/false};
    const bool stays_as_it_is = terms.size() == 1 && addition.first_input < earlier_entries;
    if (stays_as_it_is) continue;
    merge({dtype_, Op::sum, {terms.begin(), terms.end()}, result, my_shard().count}, addition,
          stream);
  }
}

Address AnyShardedSum::entry_at(std::size_t depth, Address shard) {
  if (depth == 0) return shard;
  while (upper_entries_.size() < depth)
    upper_entries_.push_back(allocate(my_shard().count * size_of(wide_type_of(dtype_))));
  return address_of(upper_entries_[depth - 1].get());
}

std::string AnyShardedSum::memory_problem(const Values& /*values*/, const Values& /*shard*/) {
  return "";
}

std::shared_ptr<void> AnyShardedSum::allocate(std::size_t bytes) {
  const auto buffer = std::make_shared<Buffer>();
  return {buffer, buffer->room_for<std::byte>(bytes)};
}

void AnyShardedSum::exchange(const Values& values, std::span<const std::size_t> counts,
                             std::span<std::byte> received, void* /*stream*/) {
  HostResult result{.offered = received, .buffer = {}, .bytes = {}};
  alltoall(group_, values, counts, result.result(), label(), Mode::blocking).wait();
}

void AnyShardedSum::merge(const Merge& merge, const Addition& addition, void* /*stream*/) {
  merge_on_host(merge, addition);
}

}  // namespace distinit::detail
