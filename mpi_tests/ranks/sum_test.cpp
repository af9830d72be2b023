#include <algorithm>
#include <bit>
#include <cmath>
#include <distinit/distinit.hpp>
#include <numeric>
#include <random>
#include <vector>

#include "collective/job.hpp"
#include "reduce/arithmetic.hpp"
#include "reduce/schedule.hpp"
#include "support/catch.hpp"
#include "support/job.hpp"
#include "support/mix.hpp"

namespace distinit::test {
namespace {

using detail::narrowed;
using detail::Wide;

/// Of both signs and widely different sizes, so that any other order of adding shows.
template <Summable T>
T ill_conditioned(std::uint64_t round, int leaf, std::size_t element) {
  const std::uint64_t bits = detail::mixed(detail::mixed(round * 1000 + leaf) + element);
  const auto significand = static_cast<Wide<T>>(static_cast<std::int32_t>(bits));
  return narrowed<T>(std::ldexp(significand, static_cast<int>(bits >> 60U) - 38));
}

/// Long buffers repeat, with a prime period that no piece or part shares.
template <class T>
std::vector<T> repeating(std::size_t count, const auto& value_at) {
  constexpr std::size_t period = 251;
  std::vector<T> values(count);
  for (std::size_t i = 0; i < std::min(count, period); ++i) values[i] = value_at(i);
  for (std::size_t done = period; done < count; done += period) {
    std::copy_n(values.data(), std::min(period, count - done), &values[done]);
  }
  return values;
}

template <Summable T>
std::vector<T> leaf_values(std::uint64_t round, int leaf, std::size_t count) {
  return repeating<T>(count, [&](std::size_t i) { return ill_conditioned<T>(round, leaf, i); });
}

/// The definition of the tree, word for word.
template <Summable T>
Wide<T> serial_tree(std::uint64_t round, int low, int high, std::size_t element) {
  if (high - low == 1) return detail::widened(ill_conditioned<T>(round, low, element));
  const int middle = low + static_cast<int>(std::bit_floor<unsigned>(high - low - 1));
  return serial_tree<T>(round, low, middle, element) + serial_tree<T>(round, middle, high, element);
}

template <Summable T>
bool is_serial_total(std::uint64_t round, int leaves, const std::vector<T>& total) {
  const std::vector<T> expected = repeating<T>(total.size(), [&](std::size_t i) {
    return narrowed<T>(serial_tree<T>(round, 0, leaves, i));
  });
  return fingerprint(total) == fingerprint(expected);
}

template <Summable T>
void check_tree_sum(int leaves, std::size_t count) {
  CAPTURE(name_of(dtype_of<T>()), leaves, count);
  TreeSum<T> sum(job(), leaves, count);
  std::vector<T> total(count);
  for (const std::uint64_t round : {1, 2}) {
    for (const int leaf : sum.my_leaves()) sum.add(leaf, leaf_values<T>(round, leaf, count));
    sum.finish(total);
    CHECK(is_serial_total(round, leaves, total));
  }
}

template <Summable T>
void check_allreduce(std::size_t count) {
  CAPTURE(name_of(dtype_of<T>()), count);
  std::vector<T> values = leaf_values<T>(3, job().rank(), count);
  allreduce_sum(job(), values);
  CHECK(is_serial_total(3, job().size(), values));
}

TEST_CASE("TreeSum gives the serial tree's bits for random counts") {
  std::mt19937 same_on_all_ranks(1);
  for (int trial = 0; trial < 6; ++trial) {
    const auto leaves = [&] { return static_cast<int>(same_on_all_ranks() % 40) + 1; };
    const auto count = [&] { return same_on_all_ranks() % (trial % 2 == 0 ? 9 : 700); };
    check_tree_sum<float>(leaves(), count());
    check_tree_sum<double>(leaves(), count());
    check_tree_sum<Float16>(leaves(), count());
    check_tree_sum<BFloat16>(leaves(), count());
  }
  check_tree_sum<float>(1, 10);
  check_tree_sum<double>(11, 150001);
}

TEST_CASE("a sum in three stages gives the serial tree's bits", "[.stages]") {
  const Context& dist = job();
  const std::vector<int>& host_of = detail::channel_of(dist).host_map().host_of;
  REQUIRE(detail::make_schedule(dist.size(), dist.size(), dist.rank(), host_of).size() == 3);
  check_tree_sum<float>(dist.size(), 1100001);
  check_tree_sum<BFloat16>(2 * dist.size(), 1001);
}

TEST_CASE("leaves too large for the cache, in many pieces, give the same bits") {
  check_tree_sum<float>(4, 2200003);
  check_tree_sum<Float16>(6, 2200003);
}

TEST_CASE("adding from left to right gives other bits") {
  std::vector<float> total(100);
  for (int leaf = 0; leaf < 8; ++leaf) {
    for (std::size_t i = 0; i < total.size(); ++i) total[i] += ill_conditioned<float>(1, leaf, i);
  }
  CHECK(!is_serial_total(1, 8, total));
}

TEST_CASE("allreduce_sum is the tree with a leaf a rank") {
  for (const std::size_t count : {0, 1, 5, 2048, 4096, 4097}) {
    check_allreduce<float>(count);
    check_allreduce<double>(count);
    check_allreduce<Float16>(count);
  }
  check_allreduce<float>(900001);
  check_allreduce<BFloat16>(1100001);
}

TEST_CASE("buffers may start anywhere in a cache line, and differently on each rank") {
  for (const int shift : {0, 1, 7}) {
    const int start = shift * (job().rank() + 1) % 16;
    std::vector<float> values = leaf_values<float>(5, job().rank(), 100003);
    values.insert(values.begin(), start, 0);
    allreduce_sum(job(), std::span(values).subspan(start));
    values.erase(values.begin(), values.begin() + start);
    CHECK(is_serial_total(5, job().size(), values));
  }
}

TEST_CASE("the tree keeps its values") {
  // ((1e8 + 1) + (-1e8 + 1)) + ((3 + 0.5) + 0.25): the ones are lost. Left to right gives 4.75.
  const std::vector<float> leaves{1e8F, 1, -1e8F, 1, 3, 0.5F, 0.25F};
  TreeSum<float> sum(job(), 7, 3);
  const auto odd_nan = std::bit_cast<float>(0xFFC12345U);
  for (const int leaf : sum.my_leaves())
    sum.add(leaf, std::vector{leaves[leaf], leaf == 4 ? odd_nan : 1, -0.0F});
  std::vector<float> total(3);
  sum.finish(total);
  CHECK(total[0] == 3.75F);
  CHECK(std::bit_cast<std::uint32_t>(total[1]) == 0x7FC00000);
  CHECK(std::bit_cast<std::uint32_t>(total[2]) == 0x80000000);
}

TEST_CASE("a list of tensors sums like one buffer, with zeros for an empty one") {
  const std::vector<std::size_t> sizes{3, 0, 5000, 2};
  TreeSum<float> sum(job(), 6, sizes);
  for (const int leaf : sum.my_leaves()) {
    const std::vector<float> values = leaf_values<float>(4, leaf, 5003);
    const std::span all(values);
    const std::vector<float> ones{1, 1};
    sum.add(leaf,
            std::vector<std::span<const float>>{
                all.first(3), {}, all.subspan(3), leaf % 2 == 0 ? ones : std::span<const float>()});
  }
  std::vector<float> total(5003);
  std::vector<float> last(2);
  sum.finish(std::vector<std::span<float>>{
      std::span(total).first(3), {}, std::span(total).subspan(3), last});
  CHECK(is_serial_total(4, 6, total));
  CHECK(last == std::vector<float>{3, 3});
}

TEST_CASE("large and small tensors of a list sum like one buffer") {
  const std::vector<std::size_t> sizes{1100001, 7, 0, 300, 1100003, 1100005, 9};
  std::vector<float> total(std::reduce(sizes.begin(), sizes.end()));
  const auto cut = [&]<class T>(std::span<T> all) {
    std::vector<std::span<T>> tensors(sizes.size());
    for (std::size_t i = 0, at = 0; i < sizes.size(); at += sizes[i++])
      tensors[i] = all.subspan(at, sizes[i]);
    return tensors;
  };
  TreeSum<float> sum(job(), 5, sizes);
  for (const int leaf : sum.my_leaves())
    sum.add(leaf, cut(std::span<const float>(leaf_values<float>(6, leaf, total.size()))));
  sum.finish(cut(std::span(total)));
  CHECK(is_serial_total(6, 5, total));
}

TEST_CASE("a wrong leaf is an error, and loses nothing") {
  const int leaves = 3 * job().size();
  const int first = 3 * job().rank();
  const std::vector<float> one{1};
  std::vector<float> total(1);
  TreeSum<float> sum(job(), leaves, 1);
  CHECK_THROWS_WITH(sum.add(first + 1, one),
                    contains("out of order") && contains("rank " + std::to_string(job().rank())));
  CHECK_THROWS_WITH(sum.add(leaves, one), contains("not this rank's"));
  CHECK_THROWS_WITH(sum.add(first, std::vector<float>(2)), contains("has 2 elements"));
  CHECK_THROWS_WITH(sum.add(first, std::vector<float>()), contains("has 0 elements"));
  sum.add(first, one);
  CHECK_THROWS_WITH(sum.add(first, one), contains("twice"));
  sum.add(first + 1, one);

  if (job().rank() != 0) sum.add(first + 2, one);
  CHECK_THROWS_WITH(sum.finish(total), contains("rank 0 (") && contains("leaf 2 is missing"));
  if (job().rank() == 0) sum.add(first + 2, one);
  sum.finish(total);
  CHECK(total[0] == static_cast<float>(leaves));
  CHECK_THROWS_WITH(TreeSum<float>(job(), 0, 1), contains("0 leaves"));
}

TEST_CASE("a sum of more than 2^31 elements", "[long]") {
  constexpr std::uint16_t one = 0x3F80;
  std::vector<BFloat16> values((std::size_t{1} << 31U) + 5, BFloat16{one});
  values.back().bits = one + 0x80;
  allreduce_sum(job(), values);
  CHECK(detail::widened(values.front()) == 2);
  CHECK(detail::widened(values[std::size_t{1} << 31U]) == 2);
  CHECK(detail::widened(values.back()) == 4);
}

}  // namespace
}  // namespace distinit::test
