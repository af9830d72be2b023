#pragma once

#include <distinit/sharded_sum.hpp>
#include <vector>

#include "support/serial_reference.hpp"

// The leaves of a `ShardedSum` in a test, and the shard that it must give.

namespace distinit::test {

/// Which leaves are passed as empty spans follows from the seed too.
inline bool is_left_out(std::uint64_t seed, int leaf) {
  return seed % 2 == 1 && detail::mixed(seed + leaf) % 3 == 0;
}

template <Summable T>
std::vector<T> sharded_leaf(std::uint64_t seed, std::optional<int> leaf, std::size_t count) {
  std::vector<T> values(leaf && !is_left_out(seed, *leaf) ? count : 0);
  if (!values.empty())
    std::memcpy(values.data(), made_up_values<T>(seed, *leaf, count).data(), count * sizeof(T));
  return values;
}

template <Summable T>
bool is_reference_shard(std::uint64_t seed, int leaves, Shard shard,
                        const std::vector<SumOf<T>>& found) {
  const Bytes expected = periodic<SumOf<T>>(shard.first, shard.count, [&](std::size_t element) {
    return detail::narrowed<SumOf<T>>(reference_tree(Op::sum, 0, leaves, [&](int leaf) {
      return is_left_out(seed, leaf) ? 0 : detail::widened(made_up_value<T>(seed, leaf, element));
    }));
  });
  return std::ranges::equal(expected, std::as_bytes(std::span(found)));
}

}  // namespace distinit::test
