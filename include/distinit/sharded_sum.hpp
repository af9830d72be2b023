#pragma once

#include <concepts>
#include <cstddef>
#include <distinit/dtype.hpp>
#include <distinit/group.hpp>
#include <distinit/label.hpp>
#include <memory>
#include <optional>
#include <span>
#include <type_traits>

namespace distinit {

namespace detail {
class AnyShardedSum;
}

/// The type in which values of `T` are added: float32 for 16-bit floats, and otherwise `T` itself.
template <Summable T>
using SumOf = std::conditional_t<std::same_as<T, double>, double, float>;

/// The consecutive elements of a buffer that one rank owns.
struct Shard {
  std::size_t first;
  std::size_t count;
};

/// Adds leaves (micro-batches) in the tree of `TreeSum`, for a model that is sharded over the
/// ranks. Each rank gets one shard of the total, and no rank keeps a partial sum of the whole
/// buffer.
///
/// The leaves are dealt in rounds: of N ranks, rank r computes leaf jN + r in round j. The ranks
/// then send each other the shards of these leaves, which moves the bytes of a reduce-scatter. Each
/// rank adds what it receives in the order of the leaves. Between rounds the object holds at most
/// log2(leaves) shards, and none if the number of ranks is a power of two and there are two rounds.
///
///     ShardedSum<float> sum(dist, leaves, elements);
///     std::vector<float> shard(sum.my_shard().count);
///     for (int round = 0; round < sum.rounds(); ++round) {
///       const std::optional<int> leaf = sum.my_leaf(round);
///       sum.add_round(round, leaf ? gradient_of(*leaf) : std::vector<float>(), shard);
///     }
template <Summable T>
class ShardedSum {
 public:
  /// A sum of buffers of `elements` values. Does not communicate.
  ShardedSum(const Group& group, int leaves, std::size_t elements, Label label = {});

  ShardedSum(ShardedSum&&) noexcept = default;
  ShardedSum& operator=(ShardedSum&&) noexcept = default;

  [[nodiscard]] int rounds() const noexcept;
  /// The leaf that this rank computes in `round`. In the last round it may have none.
  [[nodiscard]] std::optional<int> my_leaf(int round) const noexcept;
  /// This rank's part of the total, as `reduce_scatter_sum` divides it. It may be empty.
  [[nodiscard]] Shard my_shard() const noexcept;

  /// Collective. Adds the leaves of the next round, or starts a new sum if `round` is 0. `values`
  /// are this rank's leaf, where an empty span stands for zeros and sends nothing. A rank without a
  /// leaf passes an empty span too.
  ///
  /// `shard` holds a partial sum between the rounds, so pass it on unchanged. After the last round
  /// it holds this rank's part of the total. If the round is out of order or a size is wrong on any
  /// rank, all throw and nothing changes.
  void add_round(int round, std::span<const T> values, std::span<SumOf<T>> shard);

 private:
  std::shared_ptr<detail::AnyShardedSum> sum_;
};

}  // namespace distinit
