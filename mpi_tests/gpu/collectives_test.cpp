// The collectives on device memory, against serial references.

#include <distinit/distinit.hpp>
#include <list>
#include <numeric>

#include "gpu/gpu_job.hpp"
#include "support/catch.hpp"

namespace distinit::test {
namespace {

using Numbers = std::vector<int>;

Numbers numbers_of(int rank, std::size_t count) {
  Numbers numbers(count);
  std::iota(numbers.begin(), numbers.end(), 1000 * rank);
  return numbers;
}

template <Element T>
void check_reductions(const Group& group, Op op, std::size_t count) {
  CAPTURE(name_of(dtype_of<T>()), op, count);
  const Stream stream;
  DeviceArray values(job(), made_up_values<T>(5, group.rank(), count), stream);
  if (op == Op::sum) {
    const auto start_of = [&](int rank) { return detail::share_start(count, group.size(), rank); };
    const std::size_t first = start_of(group.rank());
    const std::size_t length = start_of(group.rank() + 1) - first;
    DeviceArray shard(job(), Bytes(length * sizeof(T)), stream);
    cuda::reduce_scatter_sum(group, as_values<T>(values.span()), as_values<T>(shard.span()),
                             stream);
    CHECK((shard.read() == reference_reduction<T>(op, 5, group.size(), first, length)));
  }
  cuda::allreduce(group, as_values<T>(values.span()), op, stream);
  CHECK((values.read() == reference_reduction<T>(op, 5, group.size(), 0, count)));
}

TEST_CASE("device reductions have the tree's bits, for each type and operation") {
  std::apply(
      [](auto... types) {
        for (const Op op : {Op::sum, Op::min, Op::max, Op::product})
          (check_reductions<decltype(types)>(job(), op, 9001), ...);
      },
      std::tuple<bool, std::int8_t, std::int16_t, std::int32_t, std::int64_t, std::uint8_t,
                 std::uint16_t, std::uint32_t, std::uint64_t, Float16, BFloat16, float, double>());
  const SmallPieces pieces;
  for (const std::size_t count : {0, 1, 5003}) check_reductions<float>(job(), Op::sum, count);
}

TEST_CASE("so have those that are planned for several hosts") {
  const SmallPieces pieces(/*ranks_of_a_host=*/2);
  check_reductions<BFloat16>(job(), Op::sum, 9001);
}

TEST_CASE("device values are broadcast, gathered and exchanged") {
  const Context& dist = job();
  const Stream stream;
  DeviceArray shared(dist, numbers_of(dist.rank(), 50), stream);
  cuda::broadcast(dist, shared.span(), dist.size() - 1, stream);
  CHECK(shared.read() == numbers_of(dist.size() - 1, 50));

  // Rank 0 has none of the unequal lengths.
  const bool are_equal = GENERATE(true, false);
  const auto length_of = [&](int rank) -> std::size_t { return are_equal ? 6 : 3 * rank; };
  Numbers joined;
  Numbers exchanged;
  std::vector<std::size_t> counts;
  for (int rank = 0; rank < dist.size(); ++rank) {
    std::ranges::copy(numbers_of(rank, length_of(rank)), std::back_inserter(joined));
    const std::size_t before = std::reduce(counts.begin(), counts.end());
    counts.push_back(length_of(rank));
    for (int sender = 0; rank == dist.rank() && sender < dist.size(); ++sender) {
      for (std::size_t i = 0; i < counts.back(); ++i)
        exchanged.push_back(1000 * sender + int(before + i));
    }
  }
  const DeviceArray own(dist, numbers_of(dist.rank(), length_of(dist.rank())), stream);
  DeviceArray all(dist, Numbers(joined.size()), stream);
  cuda::allgather(dist, own.span(), all.span(), stream);
  CHECK(all.read() == joined);

  const DeviceArray parts(dist, numbers_of(dist.rank(), joined.size()), stream);
  DeviceArray received(dist, Numbers(exchanged.size()), stream);
  if (are_equal) counts.clear();
  cuda::alltoall(dist, parts.span(), received.span(), counts, stream);
  CHECK(received.read() == exchanged);
}

TEST_CASE("operations of several groups are in flight, and are waited for in any order") {
  const Context& dist = job();
  const SmallPieces pieces;
  const Group reversed = dist.split(dist.rank() % 2, -dist.rank());
  const std::array<Stream, 2> streams;
  std::list<DeviceArray<std::byte>> sums;
  std::vector<Work> works;
  const std::array<Group, 3> groups{dist, reversed, dist};
  for (const Group& group : groups) {
    const Stream& stream = streams.at(works.size() % 2);
    const auto& values =
        sums.emplace_back(dist, made_up_values<float>(works.size(), group.rank(), 3000), stream);
    works.push_back(cuda::allreduce_async(group, as_values<float>(values.span()), Op::sum, stream));
  }
  const int before = (dist.rank() + dist.size() - 1) % dist.size();
  const DeviceArray sent(dist, numbers_of(dist.rank(), 9), streams[0]);
  DeviceArray received(dist, Numbers(9), streams[1]);
  works.push_back(cuda::send_async(dist, sent.span(), (dist.rank() + 1) % dist.size(), streams[0]));
  works.push_back(cuda::receive_async(dist, received.span(), before, streams[1]));

  if (dist.rank() % 2 == 1) std::ranges::reverse(works);
  for (Work& work : works) work.wait();
  CHECK(received.read() == numbers_of(before, 9));
  for (std::size_t i = 0; auto& values : sums) {
    CHECK((values.read() == reference_reduction<float>(Op::sum, i, groups.at(i).size(), 0, 3000)));
    ++i;
  }
}

TEST_CASE("ranks can send in a circle, both ways at once", "[circle]") {
  const Context& dist = job();
  const Stream stream;
  const std::array peers{(dist.rank() + 1) % dist.size(),
                         (dist.rank() + dist.size() - 1) % dist.size()};
  const DeviceArray sent(dist, numbers_of(dist.rank(), 9), stream);
  for (int round = 0; round < 4; ++round) {
    std::list<DeviceArray<Numbers::value_type>> received;
    std::vector<Work> works;
    for (const int peer : peers) works.push_back(cuda::send_async(dist, sent.span(), peer, stream));
    for (const int peer : peers) {
      const auto& into = received.emplace_back(dist, Numbers(9), stream);
      works.push_back(cuda::receive_async(dist, into.span(), peer, stream));
    }
    for (Work& work : works) work.wait();
    CHECK(received.front().read() == numbers_of(peers[0], 9));
    CHECK(received.back().read() == numbers_of(peers[1], 9));
  }
}

TEST_CASE("a new group of the same ranks takes over a dropped one's communicator") {
  const Context& dist = job();
  if (!has_nccl()) return;
  const auto link_of = [](const Group& group) {
    check_reductions<float>(group, Op::max, 10);
    return detail::device::route_of(detail::channel_of(group)).runner.get();
  };
  Group first = dist.split(0, dist.rank());
  const auto* const dropped = link_of(first);
  first = {};
  first = dist.split(0, dist.rank());
  CHECK(link_of(first) == dropped);
  // One rank still holds it.
  if (dist.rank() > 0) first = {};
  CHECK(link_of(dist.split(0, dist.rank())) != dropped);
}

TEST_CASE("device memory on some ranks meets host memory on others") {
  const Context& dist = job();
  const Stream stream;
  const bool is_on_host = dist.rank() == GENERATE(0, 1);
  Bytes on_host = made_up_values<BFloat16>(2, dist.rank(), 9000);
  DeviceArray on_gpu(dist, on_host, stream);
  if (is_on_host) {
    allreduce(dist, as_values<BFloat16>(on_host), Op::sum, "mixed");
  } else {
    cuda::allreduce(dist, as_values<BFloat16>(on_gpu.span()), Op::sum, stream, "mixed");
  }
  CHECK(((is_on_host ? on_host : on_gpu.read(stream)) ==
         reference_reduction<BFloat16>(Op::sum, 2, dist.size(), 0, 9000)));

  Numbers message = numbers_of(dist.rank(), 7);
  DeviceArray message_on_gpu(dist, message, stream);
  if (dist.rank() == 0 && dist.size() > 1) {
    is_on_host ? send(dist, message, 1) : cuda::send(dist, message_on_gpu.span(), 1, stream);
  } else if (dist.rank() == 1) {
    is_on_host ? receive(dist, message, 0) : cuda::receive(dist, message_on_gpu.span(), 0, stream);
    CHECK((is_on_host ? message : message_on_gpu.read()) == numbers_of(0, 7));
  }
}

TEST_CASE("a wrong device call on one rank throws on all, and the job goes on") {
  const Context& dist = job();
  const Stream stream;
  DeviceArray values(dist, Numbers(8, 1), stream);
  const std::span<int> all = values.span();
  Numbers on_host(8);
  if (exact_sum(dist, std::vector<double>(dist.rank() == 0 ? dist.gpus().size() : 0, 1.0)) > 0) {
    CHECK_THROWS_WITH(cuda::allreduce(dist, dist.rank() == 0 ? on_host : all, Op::sum, stream),
                      contains("rank 0") && contains("the buffer is in host memory"));
  }
  CHECK_THROWS_WITH(cuda::broadcast(dist, all, dist.size(), stream),
                    contains("the root cannot be"));
  CHECK_THROWS_WITH(cuda::allgather(dist, all.first(1), all, stream),
                    contains("within the result"));
  if (has_nccl()) {
    CHECK_THROWS_WITH(
        cuda::allgather(dist, all.first(1), all.last(dist.rank() == 0 ? 0 : dist.size()), stream),
        contains("rank 0") && contains("the buffer for it has 0"));
  }
  if (dist.size() > 1) {
    CHECK_THROWS_WITH(cuda::allreduce(dist, all.first(dist.rank() == 1 ? 7 : 8), Op::sum, stream),
                      contains("different calls") && contains("of 7 int32"));
  }
  cuda::allreduce(dist, all, Op::sum, stream);
  CHECK(values.read() == Numbers(8, dist.size()));
}

}  // namespace
}  // namespace distinit::test
