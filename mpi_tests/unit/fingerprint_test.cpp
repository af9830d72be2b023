#include <algorithm>
#include <cmath>
#include <distinit/fingerprint.hpp>
#include <limits>
#include <numeric>

#include "audit/hasher.hpp"
#include "audit/statistics.hpp"
#include "support/property.hpp"

namespace distinit::test {
namespace {

using detail::Hasher;
using detail::Statistics;

std::vector<std::byte> patterned_bytes(std::size_t count) {
  std::vector<std::byte> bytes(count);
  for (std::size_t i = 0; i < count; ++i)
    bytes[i] = static_cast<std::byte>((i * i + i / 256) % 251);
  return bytes;
}

/// Exactly the same floats everywhere, whose sums round.
std::vector<float> patterned_floats(std::size_t count) {
  std::vector<float> values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = (static_cast<float>(i * i % 2003) - 900) / 7;
  return values;
}

template <class T>
Statistics statistics_for(const std::vector<T>& values) {
  return detail::statistics_of(dtype_of<T>(), std::as_bytes(std::span(values)));
}

TEST_CASE("fingerprints are those of the reference XXH3-128, with every vector width") {
  const auto [size, hex] = GENERATE(table<std::size_t, std::string>({
      {0, "99aa06d3014798d86001c324468d497f"},
      {3, "b9a0eea252597bb137892f624f40b19c"},
      {200, "6e960a30b1c0c3d9dc85ddbbbb82a3b8"},
      {1000, "6fe1b04c532dd3f5c293647075939e2c"},
      {100003, "01b63cc776963f1ed422296a5f6225bb"},
  }));
  const std::vector<std::byte> bytes = patterned_bytes(size);
  CHECK(fingerprint(bytes).hex() == hex);
  for (const Hasher::Kernel kernel : Hasher::kernels()) {
    Hasher hasher(kernel);
    hasher.add(bytes);
    CHECK(hasher.result().hex() == hex);
  }
}

TEST_CASE("a fingerprint ignores how the bytes are cut, and notices any one bit") {
  check_property([] {
    std::vector<std::byte> bytes = patterned_bytes(pick(1, 20000));
    const std::size_t cut = pick<std::size_t>(0, bytes.size());
    const Fingerprint whole = fingerprint(bytes);
    const std::vector parts{view_of("a", std::span(bytes).first(cut)),
                            view_of("b", std::span(bytes).subspan(cut))};
    RC_ASSERT(fingerprint(parts) == whole);

    Hasher along;
    static_cast<void>(detail::statistics_of(DType::uint8, bytes, &along));
    RC_ASSERT(along.result() == whole);

    bytes[cut] ^= std::byte{1} << pick(0, 8);
    RC_ASSERT(fingerprint(bytes) != whole);
  });
}

TEST_CASE("statistics keep their exact values") {
  const Statistics found = statistics_for(patterned_floats(5000));
  CHECK(found.min == -900.0F / 7);
  CHECK(found.max == 157.2857208251953);
  CHECK(found.mean == 13.236113637498022);
  CHECK(found.mean_abs == 71.84874287906587);
  CHECK(found.weighted == 0.2671875159753745);
}

TEST_CASE("statistics agree with a plain loop, at any alignment") {
  check_property([] {
    const std::vector<float> values = patterned_floats(pick(1, 5000));
    const Statistics found = statistics_for(values);
    const double mean =
        std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
    RC_ASSERT(found.min == std::ranges::min(values));
    RC_ASSERT(found.max == std::ranges::max(values));
    RC_ASSERT(std::abs(found.mean - mean) < 1e-6 * found.mean_abs);

    const auto bytes = std::as_bytes(std::span(values));
    std::vector<std::byte> shifted(pick(1, 64));
    shifted.insert(shifted.end(), bytes.begin(), bytes.end());
    RC_ASSERT(detail::statistics_of(DType::float32, std::span(shifted).last(bytes.size())) ==
              found);
  });
}

TEST_CASE("statistics read every type as its numbers") {
  constexpr std::size_t count = 1500;
  const Statistics expected = statistics_for(std::vector<double>(count, -3));
  CHECK(expected.mean == -3);
  CHECK(expected.mean_abs == 3);
  CHECK(statistics_for(std::vector<float>(count, -3)) == expected);
  CHECK(statistics_for(std::vector<Float16>(count, {0xC200})) == expected);
  CHECK(statistics_for(std::vector<BFloat16>(count, {0xC040})) == expected);
  CHECK(statistics_for(std::vector<std::int8_t>(count, -3)) == expected);
  CHECK(statistics_for(std::vector<std::int16_t>(count, -3)) == expected);
  CHECK(statistics_for(std::vector<std::int32_t>(count, -3)) == expected);
  CHECK(statistics_for(std::vector<std::int64_t>(count, -3)) == expected);
  CHECK(statistics_for(std::vector<std::uint8_t>(count, 253)).max == 253);
  CHECK(statistics_for(std::vector<std::uint64_t>(count, std::uint64_t{1} << 63U)).min == 0x1p63);
  CHECK(statistics_for(std::vector<float>()) == Statistics{});
}

TEST_CASE("statistics find the first NaN or infinity, and cover the other elements") {
  const std::size_t first = GENERATE(0, 1023, 1024, 2990);
  const float odd =
      GENERATE(std::numeric_limits<float>::quiet_NaN(), -std::numeric_limits<float>::infinity());
  std::vector<float> values(3000, 2);
  values[first] = values.back() = odd;
  const Statistics found = statistics_for(values);
  CHECK(found.non_finite == 2);
  CHECK(found.first_non_finite == first);
  CHECK((found.min == 2 && found.max == 2 && found.mean == 2));

  std::vector<Float16> halves(3000, {0x4000});
  halves[first] = {0x7C00};
  CHECK(statistics_for(halves).first_non_finite == first);
  CHECK(statistics_for(halves).non_finite == 1);
}

TEST_CASE("huge finite values are not taken for infinities") {
  const Statistics floats = statistics_for(std::vector<float>(2048, 0x1p127F));
  CHECK((floats.non_finite == 0 && floats.mean == 0x1p127));
  const Statistics doubles = statistics_for(std::vector<double>(2048, 0x1p1023));
  CHECK(
      (doubles.non_finite == 0 && std::isfinite(doubles.mean) && std::isfinite(doubles.weighted)));
}

TEST_CASE("the weighted mean notices reordered elements") {
  std::vector<double> values{1, 2, 3, 4};
  const Statistics before = statistics_for(values);
  std::swap(values[1], values[2]);
  CHECK(statistics_for(values).mean == before.mean);
  CHECK(std::abs(statistics_for(values).weighted - before.weighted) > 0.01);
}

}  // namespace
}  // namespace distinit::test
