#include "support/copies.hpp"

#include <algorithm>
#include <numeric>
#include <vector>

#include "support/property.hpp"

namespace distinit::test {
namespace {

std::vector<float> counting_from(float first, std::size_t count) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

TEST_CASE("a non-temporal copy writes just its bytes, at any alignment") {
  check_property([] {
    const std::vector<float> values = counting_from(1, pick(0, 100));
    const int offset = pick(0, 40);
    std::vector<float> found = counting_from(1000, 150);
    std::vector<float> expected = found;
    std::ranges::copy(values, expected.begin() + offset);
    detail::copy_non_temporal(std::as_bytes(std::span(values)), &found[offset]);
    RC_ASSERT(found == expected);
  });
}

TEST_CASE("a trade takes and gives any two lengths") {
  check_property([] {
    const std::vector<float> given = counting_from(1, pick(0, 70));
    std::vector<float> taken(pick(0, 70));
    std::vector<float> slot = counting_from(1000, 80);
    std::vector<float> expected = slot;
    std::ranges::copy(given, expected.begin());
    detail::trade_between_cores(std::as_writable_bytes(std::span(slot)).data(),
                                std::as_writable_bytes(std::span(taken)),
                                std::as_bytes(std::span(given)));
    RC_ASSERT(taken == counting_from(1000, taken.size()));
    RC_ASSERT(slot == expected);
  });
}

}  // namespace
}  // namespace distinit::test
