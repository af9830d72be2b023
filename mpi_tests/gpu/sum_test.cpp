// Device sums against the CPU's, on whatever GPUs the job has.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <distinit/audit.hpp>
#include <distinit/distinit.hpp>
#include <distinit/random.hpp>
#include <thread>

#include "collective/job.hpp"
#include "gpu/gpu_job.hpp"
#include "reduce/arithmetic.hpp"
#include "reduce/schedule.hpp"
#include "support/catch.hpp"
#include "support/job.hpp"

#if __has_include(<catch2/catch_template_test_macros.hpp>)
#include <catch2/catch_template_test_macros.hpp>
#endif

namespace distinit::test {
namespace {

/// Values whose sum depends on its order. The first few are any bits at all, subnormals, and -0.
template <class T>
std::vector<T> leaf_values(int leaf, std::size_t count) {
  using Wide = detail::Wide<T>;
  constexpr std::size_t period = 1021;
  RandomStream random = RandomStream(job(), "leaf").for_leaf(count, leaf);
  std::vector<T> values(count);
  for (std::size_t i = 0; i < std::min(count, period); ++i) {
    const int exponent = static_cast<int>(random.draw(UniformInt(-10, 8)));
    values[i] = detail::narrowed<T>(std::ldexp(random.draw(Normal<Wide>()), exponent));
    const std::uint64_t bits = i < 64 ? random() : random() % 8;
    if (i < 96) std::memcpy(&values[i], &bits, sizeof(T));
    if (i == 96) values[i] = detail::narrowed<T>(-Wide{0});
  }
  for (std::size_t i = period; i < count; i += period) {
    std::memcpy(&values[i], values.data(), std::min(period, count - i) * sizeof(T));
  }
  return values;
}

template <class T>
bool same_bits(const std::vector<T>& left, const std::vector<T>& right) {
  return left.size() == right.size() &&
         (left.empty() || std::memcmp(left.data(), right.data(), left.size() * sizeof(T)) == 0);
}

template <class T>
std::vector<T> total_on_cpu(int leaves, std::size_t count, bool backwards = false) {
  TreeSum<T> sum(job(), leaves, count);
  for (const int leaf : sum.my_leaves()) {
    const std::vector<T> values = leaf_values<T>(backwards ? leaves - 1 - leaf : leaf, count);
    sum.add(leaf, std::span(values));
  }
  std::vector<T> total(count);
  sum.finish(std::span(total));
  return total;
}

/// One buffer serves every leaf and the total, as the stream's order allows.
template <class T>
std::vector<T> total_on_gpu(cuda::TreeSum<T>& sum, std::size_t count, cudaStream_t stream) {
  DeviceArray buffer(job(), std::vector<T>(count), stream);
  for (const int leaf : sum.my_leaves()) {
    buffer.write(leaf_values<T>(leaf, count), stream);
    sum.add(leaf, buffer.span(), stream);
  }
  sum.finish(buffer.span(), stream);
  const Stream other;  // The total must be there for any stream.
  return buffer.read(other);
}

template <class T>
void check_tree_sum(int leaves, std::size_t count, cudaStream_t stream) {
  CAPTURE(name_of(dtype_of<T>()), leaves, count);
  cuda::TreeSum<T> sum(job(), leaves, count);
  CHECK(same_bits(total_on_gpu(sum, count, stream), total_on_cpu<T>(leaves, count)));
}

/// The buffer starts `offset` elements into its allocation, and its neighbours must not change.
template <class T>
void check_allreduce(std::size_t count, std::size_t offset, cudaStream_t stream) {
  CAPTURE(name_of(dtype_of<T>()), count, offset);
  std::vector<T> expected = leaf_values<T>(job().rank(), offset + count + 1);
  DeviceArray values(job(), expected, stream);
  allreduce_sum(job(), std::span(expected).subspan(offset, count));
  cuda::allreduce_sum(job(), values.span().subspan(offset, count), stream);
  CHECK(same_bits(values.read(stream), expected));
}

TEMPLATE_TEST_CASE("a device TreeSum has the CPU's bits", "", float, double, Float16, BFloat16) {
  const Stream stream;
  for (const int leaves : {1, 2, 5, 8, 27}) check_tree_sum<TestType>(leaves, 2053, stream);
  for (const std::size_t count : {0, 1, 9, 30011}) check_tree_sum<TestType>(11, count, stream);
}

TEST_CASE("these values have other bits in another order") {
  CHECK_FALSE(same_bits(total_on_cpu<float>(27, 2053), total_on_cpu<float>(27, 2053, true)));
}

TEMPLATE_TEST_CASE("a device allreduce_sum has the CPU's bits", "", float, double, Float16,
                   BFloat16) {
  const Stream stream;
  for (const std::size_t count : {0, 3, 4099}) check_allreduce<TestType>(count, 0, stream);
  check_allreduce<TestType>(4099, 1, stream);
}

TEST_CASE("a device sum in three stages has the CPU's bits", "[.stages]") {
  const Context& dist = job();
  const std::vector<int>& host_of = detail::channel_of(dist).host_map().host_of;
  REQUIRE(detail::make_schedule(dist.size(), dist.size(), dist.rank(), host_of).size() == 3);
  REQUIRE(cuda::world_communicator(dist).size() == dist.size());
  check_tree_sum<float>(dist.size(), 5003, Stream());
}

TEST_CASE("the default streams serve too") {
  cuda::bind_thread(job());
  check_allreduce<float>(4099, 0, nullptr);
  check_allreduce<float>(4099, 0, cudaStreamPerThread);
}

TEST_CASE("a sum of several pieces has the CPU's bits") {
  constexpr std::size_t piece = 4096;
  const SmallPieces pieces;
  const Stream stream;
  check_allreduce<BFloat16>(piece + 77, 0, stream);

  const std::vector<std::size_t> sizes{piece - 40, 101, 16};
  cuda::TreeSum<float> sum(job(), 3, sizes);
  DeviceArray buffer(job(), std::vector<float>(piece + 77), stream);
  const std::span<float> all = buffer.span();
  const std::vector tensors{all.first(sizes[0]), all.subspan(sizes[0], 101), all.last(16)};
  for (const int leaf : sum.my_leaves()) {
    buffer.write(leaf_values<float>(leaf, all.size()), stream);
    sum.add(leaf, std::vector<std::span<const float>>(tensors.begin(), tensors.end()), stream);
  }
  sum.finish(tensors, stream);
  CHECK(same_bits(buffer.read(stream), total_on_cpu<float>(3, all.size())));
}

TEMPLATE_TEST_CASE("lists of tensors, with gaps, on a stream each", "", float, Float16) {
  using Span = std::span<const TestType>;
  const std::vector<std::size_t> sizes{301, 0, 1024, 2};
  const auto cut = [](auto all, bool without_third) {
    const auto third = all.subspan(301, without_third ? 0 : 1024);
    return std::vector{all.first(301), all.first(0), third, all.last(2)};
  };
  cuda::TreeSum<TestType> on_gpu(job(), 6, sizes);
  TreeSum<TestType> on_cpu(job(), 6, sizes);
  const std::array<Stream, 7> streams;
  std::array<std::optional<DeviceArray<TestType>>, 6> leaves;
  for (const int leaf : on_gpu.my_leaves()) {
    const std::vector<TestType> values = leaf_values<TestType>(leaf, 1327);
    leaves.at(leaf).emplace(job(), values, streams.at(leaf));
    on_gpu.add(leaf, cut(Span(leaves.at(leaf)->span()), leaf % 3 == 0), streams.at(leaf));
    on_cpu.add(leaf, cut(Span(values), leaf % 3 == 0));
  }
  std::vector<TestType> expected(1327);
  DeviceArray total(job(), expected, streams.back());
  on_gpu.finish(cut(total.span(), false), streams.back());
  on_cpu.finish(cut(std::span(expected), false));
  CHECK(same_bits(total.read(), expected));
}

TEMPLATE_TEST_CASE("a device TreeSum gives shards, and finishes while the caller goes on", "",
                   double, BFloat16) {
  const SmallPieces pieces;
  const Stream stream;
  const auto sizes =
      GENERATE(std::vector<std::size_t>{1327}, std::vector<std::size_t>{3, 0, 1021, 303});
  cuda::TreeSum<TestType> sum(job(), 7, sizes);
  DeviceArray buffer(job(), std::vector<TestType>(1327), stream);
  std::vector<std::span<TestType>> tensors;
  for (std::size_t first = 0; const std::size_t size : sizes)
    tensors.push_back(buffer.span().subspan(std::exchange(first, first + size), size));
  const auto add_leaves = [&] {
    for (const int leaf : sum.my_leaves()) {
      buffer.write(leaf_values<TestType>(leaf, 1327), stream);
      sum.add(leaf, std::vector<std::span<const TestType>>(tensors.begin(), tensors.end()), stream);
    }
  };
  const std::vector<TestType> expected = total_on_cpu<TestType>(7, 1327);

  add_leaves();
  Work work = sum.finish_async(tensors, stream);
  while (!work.test()) std::this_thread::yield();
  CHECK(same_bits(buffer.read(), expected));

  const auto start_of = [&](int rank) {
    return expected.begin() + std::ptrdiff_t(detail::share_start(1327, job().size(), rank));
  };
  const std::vector<TestType> own(start_of(job().rank()), start_of(job().rank() + 1));
  DeviceArray shard(job(), std::vector<TestType>(own.size()), stream);
  add_leaves();
  sum.finish_scatter(shard.span(), stream);
  CHECK(same_bits(shard.read(), own));
}

TEST_CASE("a sum may be dropped while its leaves are still being added") {
  const Stream stream;
  DeviceArray ones(job(), std::vector<float>(500, 1.0F), stream);
  {
    cuda::TreeSum<float> sum(job(), job().size(), 500);
    sum.add(job().rank(), ones.span(), stream);
  }
  CHECK(ones.read(stream).back() == 1.0F);
}

TEST_CASE("a sum can be reset, and used again") {
  const Stream stream;
  cuda::TreeSum<float> sum(job(), 9, 500);
  const DeviceArray junk(job(), std::vector<float>(500, 1e30F), stream);
  sum.add(sum.my_leaves().front(), junk.span(), stream);
  sum.reset();
  const std::vector<float> expected = total_on_cpu<float>(9, 500);
  CHECK(same_bits(total_on_gpu(sum, 500, stream), expected));
  CHECK(same_bits(total_on_gpu(sum, 500, stream), expected));
}

TEST_CASE("a wrong call is refused and loses nothing") {
  const Stream stream;
  const bool is_last = job().rank() == job().size() - 1;
  const int first = 2 * job().rank();
  cuda::TreeSum<float> sum(job(), 2 * job().size(), 100);
  DeviceArray ones(job(), std::vector<float>(100, 1.0F), stream);
  const std::span<float> values = ones.span();

  CHECK_THROWS_WITH(sum.add(first + 1, values, stream), contains("out of order"));
  CHECK_THROWS_WITH(sum.add(first, values.first(99), stream), contains("99 elements"));
  if (!job().gpus().empty()) {
    const std::vector<float> on_host(100);
    CHECK_THROWS_WITH(sum.add(first, std::span(on_host), stream), contains("is in host memory"));
  }
  sum.add(first, values, stream);
  if (!is_last) sum.add(first + 1, values, stream);
  CHECK_THROWS_WITH(sum.finish(values, stream),
                    contains("leaf " + std::to_string(2 * job().size() - 1) + " is missing"));
  if (is_last) sum.add(first + 1, values, stream);
  CHECK_THROWS_WITH(sum.add(first + 1, values, stream), contains("added twice"));
  CHECK_THROWS_WITH(sum.finish(values.first(is_last ? 7 : 100), stream),
                    contains("the total has 7 elements"));

  sum.finish(values, stream);
  CHECK(ones.read(stream) == std::vector<float>(100, 2.0F * static_cast<float>(job().size())));
}

TEST_CASE("device tensors are audited through the host") {
  const Stream stream;
  Audit audit(job());
  std::vector<float> values(300, 0.25F);
  DeviceArray weights(job(), values, stream);
  const std::vector views{view_of("matrix", weights.span().first(200), {20, 10}),
                          view_of("bias", weights.span().last(100))};
  const cuda::HostCopy copy(job(), views, stream);
  CHECK(std::ranges::equal(copy.tensors()[1].data, std::as_bytes(std::span(values).last(100))));
  CHECK_NOTHROW(audit.replicated(0, "model", copy.tensors()));
  if (job().size() == 1) return;

  if (job().rank() == 1) values[217] = std::nextafter(0.25F, 1.0F);
  weights.write(values, stream);
  CHECK_THROWS_WITH(
      audit.replicated(1, "weights", cuda::HostCopy(job(), weights.span(), stream).tensors()),
      contains("217"));
}

}  // namespace
}  // namespace distinit::test
