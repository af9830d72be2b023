#include <fmt/format.h>

#include <array>
#include <distinit/distinit.hpp>
#include <future>
#include <thread>

#include "support/catch.hpp"
#include "support/footprint.hpp"
#include "support/job.hpp"
#include "support/random_plan.hpp"
#include "support/serial_reference.hpp"
#include "support/trials.hpp"

namespace distinit::test {
namespace {

constexpr std::size_t kib = 1024;
constexpr std::size_t mib = 1024 * kib;

/// All ranks, last first, so that a rank of the group is not that of the job.
Group reversed() { return job().split(7, -job().rank(), "back"); }

/// How messages name the first rank of `reversed()`.
std::string last_rank() { return fmt::format("rank {} (", job().size() - 1); }

void check_trial(const Group& group, const Trial& trial) {
  INFO(trial.describe());
  CHECK(passes(group, trial));
}

/// The message of what `call` throws, which must be of this kind.
std::string error_of(ErrorKind kind, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    CHECK(error.kind() == kind);
    return error.what();
  }
  return "no error";
}

TEST_CASE("random operations on random groups give the serial results") {
  for (const int seed : {1, 2, 3})
    CHECK(run_random_plan(job(), seed + 10 * job().size(), 50) == "");
}

TEST_CASE("many random operations on random groups give the serial results", "[long]") {
  for (int seed = 1000; seed < 1040; ++seed) CHECK(run_random_plan(job(), seed, 100) == "");
}

TEST_CASE("allreduce takes every type and operation") {
  const Group group = reversed();
  for (int i = 0; i < 4 * dtypes; ++i) {
    for (const std::size_t bytes : {2 * kib, 17 * kib}) {
      check_trial(group, {.dtype = static_cast<DType>(i / 4),
                          .op = static_cast<Op>(i % 4),
                          .bytes = bytes,
                          .seed = bytes + i});
    }
  }
}

void check_sizes(const Group& group, const std::vector<std::size_t>& sizes, std::uint64_t seed) {
  constexpr std::array types{DType::float32, DType::bfloat16, DType::int8, DType::float64,
                             DType::float16};
  for (const std::size_t bytes : sizes) {
    for (int kind = 0; kind < trial_kinds; ++kind, ++seed) {
      check_trial(group, {.kind = static_cast<TrialKind>(kind),
                          .dtype = types[seed % types.size()],
                          .bytes = bytes,
                          .seed = seed,
                          .is_async = seed % 2 == 0});
    }
  }
}

TEST_CASE("every operation takes nothing, a payload that just fits or not, and many pieces") {
  check_sizes(reversed(), {0, 8, 16 * kib, 16 * kib + 8, 2 * mib + 24}, job().size());
}

TEST_CASE("every operation takes the sizes around each threshold", "[long]") {
  const std::size_t ranks = job().size();
  for (const std::size_t edge : {8 * kib, 16 * kib, 32 * kib, 64 * kib, mib, 2 * mib}) {
    for (const std::size_t bytes : {(edge - 32) / ranks, edge, edge * ranks}) {
      check_sizes(job(), {bytes - 8, bytes, bytes + 8}, bytes);
      check_sizes(job().split(0, job().rank() % 3), {bytes + 8}, bytes + 1);
    }
  }
}

TEST_CASE("the reference tells other values, and another order of ranks") {
  for (int kind = 0; kind < static_cast<int>(TrialKind::barrier); ++kind) {
    const Trial control{.kind = static_cast<TrialKind>(kind), .bytes = 4000, .is_control = true};
    std::array is_wrong{!passes(job(), control)};
    allreduce(job(), is_wrong, Op::max);
    INFO(control.describe());
    CHECK(is_wrong[0]);
  }
  // The tree of 1, 2 or 4 leaves is its own mirror image.
  Bytes bytes = made_up_values<float>(1, job().rank(), 251);
  allreduce_sum(reversed(), std::span(reinterpret_cast<float*>(bytes.data()), 251));
  CHECK((bytes == reference_reduction<float>(Op::sum, 1, job().size(), 0, 251)) ==
        std::has_single_bit<unsigned>(job().size()));
}

TEST_CASE("calls that differ throw on all members, name them, and leave the group usable") {
  if (job().size() == 1) return;
  const Group group = reversed();
  const bool is_odd = group.rank() == 0;
  std::vector<float> values(GENERATE(4, 50000), 1);
  std::vector<std::int32_t> numbers(values.size());
  const auto check = [&](const std::string& odd_call, const std::function<void()>& call) {
    const std::string message = error_of(ErrorKind::mismatch, call);
    CHECK_THAT(message,
               contains(fmt::format("in group 'back/7' of ranks 0-{} (", job().size() - 1)));
    const std::size_t line = std::min(message.find("\n  " + last_rank()), message.size());
    CHECK_THAT(message.substr(line, message.find('\n', line + 1) - line), contains(odd_call));
  };

  check("max", [&] { allreduce(group, values, is_odd ? Op::max : Op::min); });
  check("3 float32", [&] {
    allreduce_async(group, std::span(values).first(is_odd ? 3 : values.size())).wait();
  });
  check("int32",
        [&] { is_odd ? void(allgather(group, numbers)) : void(allgather(group, values)); });
  check("reduce_scatter_sum", [&] {
    is_odd ? void(reduce_scatter_sum(group, values, "x")) : allreduce_sum(group, values, "x");
  });
  check("split", [&] { is_odd ? void(group.split(0)) : barrier(group); });
  CHECK(std::ranges::count(values, 1.0F) == std::ssize(values));

  // An error stays with its own Work.
  Work failing = barrier_async(group, is_odd ? "odd" : "even");
  check_trial(group, {.bytes = 40 * kib, .is_async = true});
  check("'odd'", [&] { failing.wait(); });
  check("'odd'", [&] { void(failing.test()); });
}

TEST_CASE("a bad argument on one member throws on all") {
  const Group group = reversed();
  const bool is_odd = group.rank() == 0;
  std::vector<int> values(group.size());
  std::vector<int> other;
  std::vector<int>& result = is_odd ? values : other;
  const auto check = [&](const std::string& words, const std::function<void()>& call) {
    CHECK_THAT(error_of(ErrorKind::input, call),
               contains("in group 'back/7'") && contains(": " + last_rank()) && contains(words));
  };

  std::vector<std::size_t> counts(group.size(), 1);
  if (is_odd) counts.back() = SIZE_MAX;
  check("add up to more than", [&] { void(alltoall(group, values, counts)); });
  if (is_odd) counts.back() = 0;
  check("but the length is", [&] { void(alltoall(group, values, counts)); });
  if (is_odd) counts.push_back(1);
  check("pass one for each rank", [&] { void(alltoall(group, values, counts)); });
  check("root cannot be -1", [&] { broadcast_async(group, values, is_odd ? -1 : 0).wait(); });
  check("color cannot be -5", [&] { void(group.split(is_odd ? -5 : 0)); });
  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange)
  check("min, max or product", [&] { allreduce(group, values, static_cast<Op>(is_odd ? 9 : 0)); });
  check("within the result", [&] { allgather(group, values, result); });
  check("within the result", [&] { reduce_scatter_sum(group, values, result); });
  check("within the result", [&] { alltoall_async(group, values, result).wait(); });
  CHECK_THAT(error_of(ErrorKind::input, [&] { send(group, values, group.size()); }),
             contains("'back/7'") && contains("the peer cannot be"));
  check_trial(group, {.kind = TrialKind::allgather, .bytes = 40 * kib});
}

TEST_CASE("a send and a receive that differ throw on both ends, and the next pair matches") {
  const Group group = reversed();
  const int last = group.size() - 1;
  const std::array sent{1, 2, 3};
  std::array<int, 3> received{};
  std::vector<Work> works;
  if (group.rank() == 0) {
    for (const char* name : {"a", "a", "a"}) works.push_back(send_async(group, sent, last, name));
  }
  if (group.rank() == last) {
    works.push_back(receive_async(group, std::span(received).first(2), 0, "a"));
    works.push_back(receive_async(group, received, 0, "b"));
    works.push_back(receive_async(group, received, 0, "a"));
  }
  for (std::size_t i = 0; i < works.size(); i += 3) {
    works[i + 2].wait();
    CHECK_THAT(error_of(ErrorKind::mismatch, [&] { works[i].wait(); }),
               contains("'back/7'") && contains(last_rank()) && contains("rank 0 (") &&
                   contains("send 'a' of 3 int32") && contains("receive 'a' of 2 int32"));
    CHECK_THROWS_WITH(works[i + 1].wait(), contains("receive 'b'"));
  }
  CHECK((received == sent) == (group.rank() == last));
}

TEST_CASE("a group passes for a context, which keeps the job's settings") {
  static_assert(!std::is_assignable_v<Context&, Group>);
  const Group alone = job().split(job().rank());
  const Context context = alone;
  CHECK(context.rank() == 0);
  CHECK(context.size() == 1);
  CHECK(context.comm() == alone.comm());
  CHECK(exact_sum(context, std::array{1.0}) == 1);
  CHECK(exact_sum(context.world(), std::array{1.0}) == job().size());
  CHECK(context.seed() == job().seed());
  CHECK(context.local_rank() == job().local_rank());
  CHECK_THROWS_WITH(Context(Group()), contains("no member of the group"));
}

TEST_CASE("a call on no group throws") {
  const Group none = GENERATE(as<bool>(), true, false) ? job().split(MPI_UNDEFINED) : Group();
  CHECK(!none);
  const auto check = [](const std::function<void()>& call) {
    CHECK_THAT(error_of(ErrorKind::input, call), contains("no member of the group"));
  };
  std::vector<float> values(2);
  check([&] { barrier(none); });
  check([&] { void(allreduce_async(none, values)); });
  check([&] { void(allgather(none, values)); });
  check([&] { void(reduce_scatter_sum(none, values)); });
  check([&] { void(alltoall(none, values)); });
  check([&] { broadcast(none, std::span(values)); });
  check([&] { receive(none, values, 0); });
  check([&] { void(exact_sum(none, values)); });
  check([&] { void(none.split(0)); });
  check([&] { void(leaves_of(none, 2)); });
  check([&] { void(TreeSum<float>(none, 2, 2)); });
  check([&] { void(Audit(none)); });
  check([&] { on_rank_zero(none, [] {}); });
  check([&] { on_every_rank(none, [] {}); });
  check([&] { allreduce_sum(none, values); });
  std::string text;
  check([&] { broadcast(none, text); });
}

/// Rank 0 runs `early` before any other rank runs `late`.
void rank_zero_first(const std::function<void()>& early, const std::function<void()>& late) {
  if (job().rank() == 0) early();
  MPI_Barrier(job().comm());
  if (job().rank() != 0) late();
}

TEST_CASE("a TreeSum takes no leaf while it is being finished, and does again afterwards") {
  if (job().size() == 1) return;
  TreeSum<float> sum(job(), job().size(), 1);
  const std::vector<float> one{1};
  std::vector<float> total(1);
  sum.add(job().rank(), one);
  Work work;
  const auto start_and_disturb = [&] {
    work = sum.finish_async(total);
    CHECK(!work.test());
    CHECK_THROWS_WITH(sum.add(0, one), contains("wait for its Work first"));
    CHECK_THROWS_WITH(sum.finish(total), contains("wait for its Work first"));
    sum.reset();
  };
  rank_zero_first(start_and_disturb, [&] { sum.finish(total); });
  work.wait();
  CHECK(total[0] == static_cast<float>(job().size()));

  std::vector<float> shard;
  if (job().rank() != 0) sum.add(job().rank(), one);
  CHECK_THROWS_WITH(sum.finish_scatter_async(shard).wait(),
                    contains("TreeSum::finish_scatter: leaf 0 is missing"));
  if (job().rank() == 0) sum.add(0, one);
  sum.finish_scatter(shard);
  CHECK(shard == (job().rank() == 0 ? total : std::vector<float>()));
}

TEST_CASE("a Work that is replaced or dropped finishes first, though its group is gone") {
  std::vector<int> first(30000, 1);
  std::vector<int> second(30000, 2);
  {
    Work work = allreduce_async(reversed(), first);
    Work moved = std::move(work);
    CHECK(work.test());  // NOLINT(bugprone-use-after-move,clang-analyzer-cplusplus.Move)
    moved = allreduce_async(reversed(), second);
    CHECK(first.back() == job().size());
  }
  CHECK(second.back() == 2 * job().size());
}

TEST_CASE("the error of a Work that nobody waits for is logged") {
  std::string logged;
  set_log_handler([&](LogLevel /*level*/, std::string_view message) { logged += message; });
  std::array values{1};
  void(broadcast_async(job(), values, -1));
  set_log_handler({});
  CHECK_THAT(logged, contains("dropped without wait()") && contains("the root cannot be -1"));
}

TEST_CASE("a Work advances while its caller is in no call of ours") {
  const Group group = reversed();
  const auto kind = GENERATE(TrialKind::allreduce, TrialKind::allgather, TrialKind::tree_scatter);
  Trial trial{.kind = kind, .bytes = 300 * kib, .seed = 5};
  Started started;
  rank_zero_first(
      [&] {
        trial.is_async = true;
        started = start_trial(group, trial);
      },
      [&] { started = start_trial(group, trial); });
  // The others get here only if rank 0 has done its part.
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(job().comm(), &request);
  for (int have_all_come = 0; have_all_come == 0;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    MPI_Test(&request, &have_all_come, MPI_STATUS_IGNORE);
  }
  for (Work& work : started.works) work.wait();
  CHECK(started.is_right());
}

TEST_CASE("two threads use and split two groups at once") {
  const auto use = [](const Group& parent, std::uint64_t seed) {
    int wrong = 0;
    for (int part = 0; part < 2; ++part) {
      const Group group = parent.split(0, parent.rank() % 2);
      for (int kind = 0; kind < trial_kinds; ++kind, ++seed) {
        const Trial trial{.kind = static_cast<TrialKind>(kind),
                          .bytes = seed % 3 == 0 ? 100 : 70 * kib,
                          .seed = seed,
                          .is_async = seed % 2 == 0};
        wrong += passes(group, trial) ? 0 : 1;
      }
    }
    return wrong;
  };
  auto other = std::async(std::launch::async, use, reversed(), 100);
  CHECK(use(job(), 201) == 0);
  CHECK(other.get() == 0);
}

TEST_CASE("an Audit compares the ranks of its group alone") {
  const int color = job().rank() % 2;
  const Group group = job().split(color, 0, "half");
  std::vector<float> weights(100, static_cast<float>(color));
  Audit audit(group);
  CHECK_NOTHROW(audit.replicated(1, "weights", weights));
  if (job().rank() == 2) weights[17] = 5;
  if (color == 1 || job().size() < 3) return audit.replicated(2, "weights", weights);
  CHECK_THAT(error_of(ErrorKind::divergence, [&] { audit.replicated(2, "weights", weights); }),
             contains("in group 'half/0'") && contains("step 2") && contains("rank 2 (") &&
                 contains("element 17"));
}

void use_lightly(const Group& group) {
  std::array values{1.0F};
  barrier(group);
  allreduce_async(group, values).wait();
}

TEST_CASE("an idle group costs at most 1 MiB a rank") {
  constexpr std::int64_t limit = 8 * mib;
  use_lightly(reversed());
  const std::int64_t before = footprint().resident_bytes;
  std::array<Group, limit / mib> groups;
  std::ranges::generate(groups, reversed);
  CHECK((is_sanitized() || footprint().resident_bytes - before <= limit));
  std::ranges::for_each(groups, use_lightly);
  CHECK((is_sanitized() || footprint().resident_bytes - before <= limit));
}

void check_for_leaks(int groups) {
  const auto make_and_drop = [](int count) {
    for (int i = 0; i < count; ++i) {
      const Group group = job().split((job().rank() + i) % 3 / 2);
      use_lightly(group);
      if (i % 10 == 0) void(passes(group, {.bytes = 20 * kib}));
      if (i % 10 == 1) void(passes(group, {.kind = TrialKind::ring, .bytes = 8}));
    }
    barrier(job());
    return footprint();
  };
  // MPI first connects its ranks and fills its pools.
  const Footprint before = make_and_drop(30);
  const Footprint after = make_and_drop(groups);
  CHECK(after.files <= before.files);
  CHECK(after.threads <= before.threads);
  CHECK(after.host_memories == before.host_memories);
  if (is_sanitized()) return;
  CHECK(after.mappings - before.mappings < 10);
  CHECK(after.heap_bytes - before.heap_bytes < std::int64_t{256 * kib});
}

TEST_CASE("making, using and dropping groups leaks nothing") {
  // MPI's own split is slow where ranks outnumber cores.
  check_for_leaks(job().size() <= 3 ? 300 : 40);
}

TEST_CASE("making, using and dropping 10,000 groups leaks nothing", "[long][leaks]") {
  check_for_leaks(10000);
}

}  // namespace
}  // namespace distinit::test
