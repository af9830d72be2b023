// The plans and kernels of the GPUs' reductions, run in host memory for all ranks of a made-up job.

#include <deque>
#include <map>
#include <numeric>
#include <random>

#include "device/no_gpu_driver.hpp"
#include "device/plan.hpp"
#include "reduce/leaf_stack.hpp"
#include "support/host_kernels.hpp"
#include "support/property.hpp"
#include "support/serial_reference.hpp"

namespace distinit::test {
namespace {

using namespace detail::device;
using detail::address_of;
using detail::LeafStack;
using detail::pointer_to;
using detail::Segment;

/// Runs the kernels' threads on the CPU.
class EmulatingDriver final : public NoGpuDriver {
 public:
  void launch(const ReduceTable& table, unsigned blocks, Stream /*stream*/) override {
    run_on_host(table, blocks);
  }
  void launch(const HashTable& table, unsigned blocks, Stream /*stream*/) override {
    run_on_host(table, blocks);
  }
  void launch(const CopyTable& table, unsigned blocks, Stream /*stream*/) override {
    run_on_host(table, blocks);
  }
  void launch(const UpdateTable& table, unsigned blocks, Stream /*stream*/) override {
    run_on_host(table, blocks);
  }
};

Driver& emulated_gpu() {
  static EmulatingDriver driver;
  return driver;
}

struct PlannedRank {
  Bytes partials;
  Bytes total;
  Bytes scratch;
  Plan plan;
};

struct PlannedJob {
  std::vector<int> host_of;
  int leaves;
  std::size_t elements;
  std::size_t piece_bytes;
};

/// A round's merges run as late as they may, or as early.
void run_plans(std::vector<PlannedRank>& ranks, bool merges_late) {
  std::size_t rounds = 0;
  for (const PlannedRank& rank : ranks) rounds = std::max(rounds, rank.plan.size());
  for (PlannedRank& rank : ranks) rank.plan.resize(rounds + 1);

  for (std::size_t round = 0; round <= rounds; ++round) {
    std::map<std::pair<int, int>, std::deque<Bytes>> messages;
    for (int rank = 0; rank < std::ssize(ranks); ++rank) {
      for (const Move& move : ranks[rank].plan[round].moves) {
        const std::byte* const from = pointer_to<std::byte>(move.from);
        if (move.kind == Move::Kind::send)
          messages[{rank, move.peer}].emplace_back(from, from + move.bytes);
        if (move.kind == Move::Kind::copy)
          std::copy_n(from, move.bytes, pointer_to<std::byte>(move.to));
      }
    }
    for (int rank = 0; rank < std::ssize(ranks); ++rank) {
      for (const Move& move : ranks[rank].plan[round].moves) {
        if (move.kind != Move::Kind::receive) continue;
        std::deque<Bytes>& waiting = messages[{move.peer, rank}];
        RC_ASSERT(!waiting.empty() && waiting.front().size() == move.bytes);
        std::ranges::copy(waiting.front(), pointer_to<std::byte>(move.to));
        waiting.pop_front();
      }
      if (round > 0 || !merges_late)
        launch(emulated_gpu(), ranks[rank].plan[round - (merges_late ? 1 : 0)].merges, nullptr);
    }
    for (const auto& [pair, waiting] : messages) RC_ASSERT(waiting.empty());
  }
}

/// Adds the rank's leaves, and plans the rest. Without `bounds` every rank gets the whole total.
template <Summable T>
void plan_rank(PlannedRank& rank, const SumTopology& topology, std::size_t elements,
               std::span<const std::size_t> bounds) {
  const std::array forms{detail::GradientForm{dtype_of<T>(), elements}};
  const detail::SumLayout layout(forms, {.alignment = tensor_alignment, .widens = false});
  const detail::LeafSpan own =
      detail::owned_leaves(topology.leaves, topology.size(), topology.rank);
  LeafStack stack(layout, topology.leaves, own,
                  bounds.empty() ? LeafStack::InTotals::last : LeafStack::InTotals::none);
  rank.partials.resize(stack.bytes());
  rank.total.resize(layout.total_bytes());
  stack.place(address_of(rank.partials.data()), address_of(rank.total.data()));
  for (int leaf = own.first; leaf < own.last; ++leaf) {
    const Bytes values = made_up_values<T>(1, leaf, elements);
    launch(emulated_gpu(), std::array{stack.merge_for(leaf, 0, values.data())}, nullptr);
  }

  const Segment segment = stack.segment_of(layout[0]);
  Scratch scratch;
  const auto make_plan = [&] {
    return bounds.empty() ? plan_allreduce(topology, {&segment, 1}, scratch)
                          : plan_reduce_scatter(topology, segment, bounds, scratch);
  };
  make_plan();
  rank.scratch.resize(scratch.bytes());
  scratch.place_at(address_of(rank.scratch.data()));
  rank.plan = make_plan();
}

template <Summable T>
void check_plans(const PlannedJob& job, bool scatters, bool merges_late) {
  const auto size = static_cast<int>(job.host_of.size());
  std::vector<std::size_t> bounds;
  for (int rank = 0; scatters && rank <= size; ++rank)
    bounds.push_back(detail::share_start(job.elements, size, rank));
  std::vector<PlannedRank> ranks(size);
  for (int rank = 0; rank < size; ++rank)
    plan_rank<T>(ranks[rank], {job.leaves, rank, job.host_of, job.piece_bytes}, job.elements,
                 bounds);
  run_plans(ranks, merges_late);

  const Bytes expected = reference_reduction<T>(Op::sum, 1, job.leaves, 0, job.elements);
  for (int rank = 0; rank < size; ++rank) {
    const std::size_t first = scatters ? bounds[rank] * sizeof(T) : 0;
    const std::size_t last = scatters ? bounds[rank + 1] * sizeof(T) : expected.size();
    RC_ASSERT(std::equal(expected.begin() + std::ptrdiff_t(first),
                         expected.begin() + std::ptrdiff_t(last), ranks[rank].total.begin()));
  }
}

TEST_CASE("the GPUs' plans give the tree's bits on any layout, in pieces of any size") {
  check_property([] {
    PlannedJob job{{}, pick(1, 40), pick<std::size_t>(0, 900), pick<std::size_t>(1, 1500)};
    for (int rank = pick(1, 10); rank > 0; --rank)
      job.host_of.push_back(pick(0, 3) == 0 ? pick(0, 3) : rank / 3);
    const auto check = std::array{check_plans<float>, check_plans<double>, check_plans<Float16>,
                                  check_plans<BFloat16>};
    check.at(pick(0, 4))(job, pick(0, 2) == 0, pick(0, 2) == 0);
  });
}

TEST_CASE("a leaf stack asks for exactly the buffers that its merges write") {
  check_property([] {
    const int leaves = pick(1, 70);
    const int first = pick(0, leaves);
    const detail::LeafSpan own{first, pick(first, leaves) + 1};
    const auto in_totals = static_cast<LeafStack::InTotals>(pick(0, 3));
    const std::array forms{detail::GradientForm{DType::bfloat16, 128}};
    const bool widens = in_totals == LeafStack::InTotals::first || pick(0, 2) == 0;
    const detail::SumLayout layout(forms, {.widens = widens});
    LeafStack stack(layout, leaves, own, in_totals);
    constexpr detail::Address totals = 1U << 30U;
    stack.place(/*memory=*/0, totals);

    std::size_t used = 0;
    for (int leaf = own.first; leaf < own.last; ++leaf) {
      const detail::Address result = stack.merge_for(leaf, 0, nullptr).result.address;
      if (result != totals) used = std::max(used, result + layout.partial_bytes());
    }
    RC_ASSERT(stack.bytes() == used);
  });
}

TEST_CASE("three stages, and a merge too deep for vectors, give the tree's bits") {
  PlannedJob staged{{}, 68, 5000, 8000};
  for (int rank = 0; rank < 68; ++rank) staged.host_of.push_back(rank / 2);
  check_plans<BFloat16>(staged, /*scatters=*/false, /*merges_late=*/true);
  check_plans<float>({std::vector(67, 0), 200, 2000, 1U << 20U}, /*scatters=*/false,
                     /*merges_late=*/false);
}

TEST_CASE("a single 16-bit leaf travels in 16 bits, and the scratch is bounded") {
  const std::vector host_of(8, 0);
  constexpr std::size_t elements = std::size_t{1} << 30U;
  constexpr std::size_t piece_bytes = std::size_t{128} << 20U;
  const Segment segment{DType::bfloat16, Op::sum, elements, {{0, {3, 4}}}};
  Scratch scratch;
  std::size_t sent = 0;
  for (const Round& round : plan_allreduce({8, 3, host_of, piece_bytes}, {&segment, 1}, scratch)) {
    for (const Move& move : round.moves) sent += move.kind == Move::Kind::send ? move.bytes : 0;
  }
  // A ring's bytes.
  CHECK(sent == elements * sizeof(BFloat16) / 8 * 14);
  CHECK(scratch.bytes() == 2 * piece_bytes / 8 * 7);
}

TEST_CASE("a buffer's hash shows a changed bit and swapped words, wherever the buffer starts") {
  std::vector<std::uint16_t> words(70001);
  std::iota(words.begin(), words.end(), 0);
  const std::span values = std::span(words).subspan(GENERATE(0, 1));
  const auto change_by = [&](const auto& edit) {
    std::uint64_t sum = 0;
    const std::array hashed{
        Hashed{address_of(values.data()), values.size_bytes(), address_of(&sum)}};
    launch(emulated_gpu(), hashed, /*subtracts=*/false, nullptr);
    edit();
    launch(emulated_gpu(), hashed, /*subtracts=*/true, nullptr);
    return sum;
  };
  CHECK(change_by([] {}) == 0);
  CHECK(change_by([&] { values.back() ^= 1U; }) != 0);
  CHECK(change_by([&] { values[40000] ^= 0x8000U; }) != 0);
  CHECK(change_by([&] { std::swap_ranges(&values[0], &values[8], &values[8]); }) != 0);
}

TEST_CASE("equal bytes of any length have one hash at every alignment") {
  const std::size_t length = GENERATE(1, 7, 16, 17, 70001);
  const auto hash_at = [&](std::size_t offset, std::uint8_t last) {
    std::vector<std::uint8_t> memory(length + 32, 0xFF);
    const std::span bytes = std::span(memory).subspan(offset, length);
    std::iota(bytes.begin(), bytes.end(), 0);
    bytes.back() = last;
    std::uint64_t sum = 0;
    const std::array hashed{Hashed{address_of(bytes.data()), length, address_of(&sum)}};
    launch(emulated_gpu(), hashed, /*subtracts=*/false, nullptr);
    return sum;
  };
  for (const std::size_t offset : {1, 2, 8}) CHECK(hash_at(offset, 5) == hash_at(0, 5));
  CHECK(hash_at(1, 6) != hash_at(1, 5));
}

TEST_CASE("the hash kernel finds a NaN or an infinity in any place, and no finite number") {
  const auto check_type = []<class T>(T /*type*/, float largest) {
    const auto is_found = [](std::size_t place, float special) {
      std::vector values(11, detail::narrowed<T>(-0.75F));
      values[place] = detail::narrowed<T>(special);
      std::array<std::uint64_t, 2> results{};
      const std::array hashed{Hashed{address_of(values.data()), values.size() * sizeof(T),
                                     address_of(results.data()), dtype_of<T>()}};
      launch(emulated_gpu(), hashed, /*subtracts=*/false, nullptr, address_of(&results[1]));
      return results[1] == 1;
    };
    for (std::size_t place = 0; place < 11; ++place) {
      CHECK(is_found(place, -std::numeric_limits<float>::infinity()));
      CHECK(is_found(place, std::numeric_limits<float>::quiet_NaN()));
      CHECK_FALSE(is_found(place, -largest));
    }
  };
  check_type(Float16{}, 65504.0F);
  check_type(BFloat16{}, 3.3e38F);
  check_type(float{}, std::numeric_limits<float>::max());
  check_type(double{}, std::numeric_limits<float>::max());
}

TEST_CASE("copies of any length and alignment are made exactly if their hashes differ") {
  constexpr std::size_t room = 20'000;
  const std::array<std::uint64_t, 3> hashes{7, 7, 8};
  const auto hash_at = [&](std::size_t index) { return address_of(&hashes.at(index)); };
  const std::array<std::pair<IfChanged, bool>, 5> conditions{{{{}, true},
                                                              {{hash_at(0), hash_at(1)}, false},
                                                              {{hash_at(0), hash_at(2)}, true},
                                                              {{hash_at(0), 0, 7}, false},
                                                              {{hash_at(0), 0, 9}, true}}};
  std::mt19937 random(GENERATE(1, 2));
  std::vector<std::uint8_t> source(room);
  std::ranges::generate(source, [&] { return 1 + random() % 255; });
  // There are more than one launch takes.
  std::vector targets(CopyTable::max_rows + 9, std::vector<std::uint8_t>(room));
  std::vector expected = targets;
  std::vector<Copy> copies;
  for (std::size_t row = 0; row < targets.size(); ++row) {
    const std::size_t offset = random() % 2 * (random() % 32);
    const std::size_t bytes = random() % (row % 8 == 0 ? room - 32 : 40);
    const auto& [condition, is_made] = conditions.at(random() % conditions.size());
    copies.push_back(
        {address_of(&targets[row][offset]), address_of(source.data()), bytes, condition});
    if (is_made) std::copy_n(source.begin(), bytes, &expected[row][offset]);
  }
  launch(emulated_gpu(), copies, nullptr);
  CHECK((targets == expected));
}

}  // namespace
}  // namespace distinit::test
