#include <fmt/format.h>

#include <numeric>

#include "collective/diagnosis.hpp"
#include "support/property.hpp"
#include "watch/stacks.hpp"
#include "watch/stragglers.hpp"

namespace distinit::test {
namespace {

using detail::RankState;
using States = std::vector<std::optional<RankState>>;

RankState waiting_in(std::uint64_t queue, std::vector<int> peers) {
  return {.queue = queue,
          .sequence = 1,
          .activity = "barrier",
          .place = fmt::format("group {}", queue),
          .peers = std::move(peers)};
}

RankState leaving(std::string reason) {
  return {.activity = std::move(reason), .is_leaving = true};
}

/// What rank 0 concludes.
detail::Fault verdict_on(const States& states) {
  const detail::HostMap host_map{std::vector<int>(states.size()), {"h"}};
  return diagnose_stall(*states[0], Seconds(5), states, host_map);
}

TEST_CASE("a wait is followed through other groups to the silent rank") {
  const auto verdict = verdict_on({waiting_in(1, {0, 1}),
                                   waiting_in(2, {1, 2}),
                                   waiting_in(3, {2, 3}),
                                   {},
                                   {},
                                   waiting_in(4, {4, 5})});
  CHECK(verdict.kind == ErrorKind::timeout);
  CHECK_THAT(verdict.message, contains("5 s for rank 1 (h). The wait leads to rank 3 (h). Such") &&
                                  contains("rank 1 (h): waiting in barrier (group 2)") &&
                                  contains("rank 2 (h): waiting in barrier (group 3)") &&
                                  !contains("rank 4") && !contains("rank 5"));
}

TEST_CASE("a silent member, a cycle, a lone rank and a lost message get different advice") {
  const RankState own = waiting_in(1, {0, 1});
  CHECK_THAT(verdict_on({own, {}}).message, contains("for rank 1 (h). Such a rank is stuck"));
  CHECK_THAT(verdict_on({own, waiting_in(2, {1, 2}), waiting_in(3, {0, 2})}).message,
             contains("wait for each other"));
  CHECK_THAT(verdict_on({RankState{.peers = {0}, .is_own_peer = true}, {}}).message,
             contains("waits for itself"));
  CHECK_THAT(verdict_on({own, own, {}}).message, contains("cannot reach each other"));
}

TEST_CASE("a chain through a group too large to list still leads to the silent rank") {
  std::vector<int> members(400);
  std::iota(members.begin(), members.end(), 1);
  States states(401, RankState::decode(waiting_in(2, members).encode()));
  states[0] = waiting_in(1, {0, 1});
  states[300].reset();
  CHECK_THAT(verdict_on(states).message, contains("The wait leads to rank 300 (h)"));
}

TEST_CASE("an exit is the cause only if the wait leads to it") {
  const RankState own = waiting_in(1, {0, 1});
  const auto verdict = verdict_on({own, waiting_in(2, {1, 2}), leaving("exited")});
  CHECK(verdict.kind == ErrorKind::rank_left);
  CHECK(verdict.message.starts_with("rank 2 (h): exited while others went on"));
  CHECK(verdict_on({own, {}, leaving("exited")}).kind == ErrorKind::timeout);
}

TEST_CASE("a rank's state survives its encoding, and a long one may be cut") {
  const RankState state{.queue = UINT64_MAX,
                        .sequence = 7,
                        .activity = "3 words\nand 12 ",
                        .place = "",
                        .peers = {5, 0, 70000},
                        .is_leaving = true,
                        .failure_kind = ErrorKind::divergence,
                        .failure = "4 more",
                        .shared_error = "1 ",
                        .has_logged = true};
  const std::string bytes = state.encode();
  const RankState copy = RankState::decode(bytes);
  CHECK(copy.operation() == state.operation());
  CHECK(copy.peers == state.peers);
  CHECK((copy.shared_error == "1 " && copy.has_logged));
  CHECK((copy.is_leaving && !copy.is_optional && copy.failure_kind == state.failure_kind));
  CHECK(copy.activity + '|' + copy.place + '|' + copy.failure == "3 words\nand 12 ||4 more");
  for (std::size_t length = 0; length < bytes.size(); ++length)
    CHECK(state.activity.starts_with(RankState::decode(bytes.substr(0, length)).activity));
}

TEST_CASE("Python's frames come first, and the interpreter's own are left out") {
  const std::vector<detail::Frame> frames{{"read", "libc.so.6"},
                                          {"", "libio.so"},
                                          {"", "libio.so"},
                                          {"load()", "libio.so", "io.cpp:7"},
                                          {"cfunction_call", "python"},
                                          {"_PyEval_EvalFrameDefault", "python"},
                                          {"main", "python"}};
  const std::string dump =
      "Stack (most recent call first):\n  File \"a in b.py\", line 2 in step\n"
      "  File \"a.py\", line 9 in <module>\n";
  CHECK(describe_stack(frames, dump, false) ==
        std::vector<std::string>{R"(File "a.py", line 9, in <module>)",
                                 R"(File "a in b.py", line 2, in step)", "load() (io.cpp:7)",
                                 "? (libio.so)", "read (libc.so.6)"});
}

TEST_CASE("a report of any job is short, and begins with the late rank") {
  check_property([] {
    const int ranks = pick(1, 300);
    const int late = pick(0, ranks);
    const std::vector<detail::Frame> frames(pick(1, 300), {std::string(pick(1, 900), 'f'), "m"});
    const std::vector<std::string> lines = describe_stack(frames, "", false);
    RC_ASSERT(lines.size() <= 37U && lines.back().size() < 260U);

    std::vector<std::optional<detail::RankStack>> all(ranks);
    for (auto& rank : all) rank = {std::to_string(pick(0, 20)), std::to_string(pick(0, 20))};
    all[late] = {"stuck", "none"};
    const std::string report =
        describe_job(all, std::array{late}, {std::vector<int>(ranks), {"h"}});
    RC_ASSERT(report.starts_with(
        fmt::format("\n  rank {} (h), most recent call last:\n    stuck", late)));
    RC_ASSERT(std::ranges::count(report, '\n') < 60);
  });
}

TEST_CASE("a straggler stands out in two periods in a row, and is named once") {
  using namespace std::chrono_literals;
  const detail::Waits waiting{10s, 5s, 4s};
  const detail::Waits busy{10s, 0s, 0s};
  detail::StragglerDetector stragglers;
  const auto judge = [&](std::vector<detail::Waits> by_rank) {
    return stragglers.add_period(by_rank, {std::vector<int>(by_rank.size()), {"h"}}).value_or("");
  };
  CHECK(judge({busy, waiting, waiting}).empty());
  CHECK(judge({waiting, busy, waiting}).empty());
  CHECK_THAT(judge({waiting, busy, waiting}),
             contains("rank 1 (h) keeps") && contains("8 s or more of the last 20 s"));
  CHECK(judge({waiting, busy, waiting}).empty());
  // Most ranks are busy; or one has twice the leaves.
  for (int period = 0; period < 2; ++period) CHECK(judge({busy, waiting, busy}).empty());
  for (int period = 0; period < 2; ++period) CHECK(judge({{10s, 0s, 0s, 2}, waiting}).empty());
}

}  // namespace
}  // namespace distinit::test
