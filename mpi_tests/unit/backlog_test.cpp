#include "python/backlog.hpp"

#include "support/catch.hpp"

namespace distinit::test {
namespace {

using Numbers = std::vector<int>;

TEST_CASE("operations that wait behind a late peer are not tested again at each call") {
  constexpr int count = 40'000;
  python::Backlog<char, int> backlog;
  int tests = 0;
  bool has_peer_arrived = false;
  const auto has_finished = [&](int /*operation*/) {
    ++tests;
    return has_peer_arrived;
  };

  std::size_t taken = 0;
  for (int number = 0; number < count; ++number) {
    backlog.add('a', number, number);
    taken += backlog.take_finished(has_finished).size();
  }
  CHECK(taken == 0);
  has_peer_arrived = true;
  CHECK(backlog.take_finished(has_finished).size() == count);
  CHECK(tests == 2 * count);
}

TEST_CASE("an operation is taken once it has finished, in whatever order it was added") {
  python::Backlog<char, int> backlog;
  backlog.add('a', 9, 9);
  backlog.add('a', 1, 1);
  backlog.add('b', 2, 2);
  CHECK(backlog.take_finished([](int number) { return number == 2; }) == Numbers{2});
  CHECK(backlog.take_finished([](int number) { return number == 1; }) == Numbers{1});

  Numbers left;
  backlog.for_each([&](int number) { left.push_back(number); });
  CHECK(left == Numbers{9});
}

}  // namespace
}  // namespace distinit::test
