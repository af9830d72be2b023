// Computes the statistics of a record, which find NaNs and show how far two runs are apart.

#include "audit/statistics.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "audit/elements.hpp"
#include "audit/hasher.hpp"
#include "support/vectorize.hpp"

namespace distinit::detail {
namespace {

// Element i always goes to lane i mod 16, so the order of the sums does not depend on the vector
// width.
constexpr std::size_t lanes = 16;
// Short enough to stay in the first-level cache for the hash, and for sums in float to be accurate.
constexpr std::size_t block_elements = 1024;
constexpr std::size_t cache_line = 64;
constexpr std::size_t prefetch_bytes = 4096;

template <class Real>
using Lanes = std::array<Real, lanes>;

template <class Real>
constexpr Lanes<Real> filled_lanes(Real value) {
  Lanes<Real> result{};
  result.fill(value);
  return result;
}

template <class Real>
struct LaneSums {
  Lanes<Real> min = filled_lanes(std::numeric_limits<Real>::infinity());
  Lanes<Real> max = filled_lanes(-std::numeric_limits<Real>::infinity());
  Lanes<Real> sum{};
  Lanes<Real> sum_abs{};

  void add(std::size_t lane, Real value) {
    min[lane] = min[lane] < value ? min[lane] : value;
    max[lane] = max[lane] > value ? max[lane] : value;
    sum[lane] += value;
    sum_abs[lane] += std::abs(value);
  }
};

/// A weight from -1 to 1. Multiples of the golden ratio keep neighbours' weights far apart.
double weight_at(std::size_t position) {
  return static_cast<std::int32_t>(static_cast<std::uint32_t>(position + 1) * 0x9E3779B9U) *
         0x1p-31;
}

struct TensorSums {
  LaneSums<double> all;
  Lanes<double> weighted{};
  std::uint64_t non_finite = 0;
  std::uint64_t first_non_finite = 0;

  template <class Real>
  void add(const LaneSums<Real>& block, std::size_t first_element) {
    const double weight = weight_at(first_element / block_elements);
#pragma GCC unroll 1
    for (std::size_t lane = 0; lane < lanes; ++lane) {
      all.min[lane] = all.min[lane] < block.min[lane] ? all.min[lane] : block.min[lane];
      all.max[lane] = all.max[lane] > block.max[lane] ? all.max[lane] : block.max[lane];
      all.sum[lane] += block.sum[lane];
      all.sum_abs[lane] += block.sum_abs[lane];
      weighted[lane] += weight * block.sum[lane];
    }
  }
};

/// The vectorised path, for a whole block. Adds nothing and returns false if a sum is not finite.
template <class T>
DISTINIT_VECTOR_CLONES bool add_finite_block(const std::byte* block, std::size_t first_element,
                                             TensorSums& sums) {
  using Real = std::conditional_t<std::same_as<T, float>, float, double>;
  LaneSums<Real> partial;
  for (std::size_t row = 0; row < block_elements; row += lanes) {
    // Prefetch, since the memory bus would otherwise be idle while the block is hashed.
    for (std::size_t line = 0; line < lanes * sizeof(T); line += cache_line) {
      __builtin_prefetch(block + row * sizeof(T) + line + prefetch_bytes);
    }
#pragma GCC unroll 1
    for (std::size_t lane = 0; lane < lanes; ++lane) {
      partial.add(lane, static_cast<Real>(element_at<T>(block, row + lane)));
    }
  }
  Real total = 0;
  for (const Real sum : partial.sum_abs) total += sum;
  if (!std::isfinite(total)) return false;
  sums.add(partial, first_element);
  return true;
}

/// 16-bit floats are widened first, since the compiler does not vectorise both steps as one loop.
template <class Half>
DISTINIT_VECTOR_CLONES bool add_finite_halves(const std::byte* block, std::size_t first_element,
                                              TensorSums& sums) {
  alignas(cache_line) std::array<float, block_elements> wide;
  for (std::size_t i = 0; i < block_elements; ++i) {
    wide[i] = widened(Half{element_at<std::uint16_t>(block, i)});
  }
  return add_finite_block<float>(std::as_bytes(std::span(wide)).data(), first_element, sums);
}

template <class T>
bool add_whole_block(const std::byte* block, std::size_t first_element, TensorSums& sums) {
  if constexpr (Summable<T> && sizeof(T) == 2) {
    return add_finite_halves<T>(block, first_element, sums);
  } else {
    return add_finite_block<T>(block, first_element, sums);
  }
}

/// The scalar path, for a last block that is short or a block whose sum is not finite.
template <class T>
void add_any_block(std::span<const std::byte> block, std::size_t first_element, TensorSums& sums) {
  LaneSums<double> partial;
  for (std::size_t i = 0; i < block.size() / sizeof(T); ++i) {
    const auto value = static_cast<double>(element_at<T>(block.data(), i));
    if (std::isfinite(value)) {
      partial.add(i % lanes, value);
    } else if (sums.non_finite++ == 0) {
      sums.first_non_finite = first_element + i;
    }
  }
  sums.add(partial, first_element);
}

template <class T>
TensorSums sums_of(std::span<const std::byte> data, Hasher* hasher) {
  constexpr std::size_t block_bytes = block_elements * sizeof(T);
  TensorSums sums;
  for (std::size_t at = 0; at < data.size(); at += block_bytes) {
    const auto block = data.subspan(at, std::min(block_bytes, data.size() - at));
    if (block.size() < block_bytes || !add_whole_block<T>(block.data(), at / sizeof(T), sums)) {
      add_any_block<T>(block, at / sizeof(T), sums);
    }
    if (hasher != nullptr) hasher->add(block);
  }
  return sums;
}

/// Sums of huge doubles overflow, and JSON has no infinity.
double within_range(double value) {
  constexpr double largest = std::numeric_limits<double>::max();
  return std::isnan(value) ? 0 : std::clamp(value, -largest, largest);
}

}  // namespace

Statistics statistics_of(DType dtype, std::span<const std::byte> data, Hasher* hasher) {
  const TensorSums sums =
      with_element_type(dtype, [&]<class T>(T /*type*/) { return sums_of<T>(data, hasher); });

  Statistics result{.non_finite = sums.non_finite, .first_non_finite = sums.first_non_finite};
  const std::uint64_t finite = data.size() / size_of(dtype) - sums.non_finite;
  if (finite == 0) return result;

  result.min = std::ranges::min(sums.all.min);
  result.max = std::ranges::max(sums.all.max);
  for (std::size_t lane = 0; lane < lanes; ++lane) {
    result.mean += sums.all.sum[lane];
    result.mean_abs += sums.all.sum_abs[lane];
    result.weighted += weight_at(lane) * sums.weighted[lane];
  }
  for (double* mean : {&result.mean, &result.mean_abs, &result.weighted}) {
    *mean = within_range(*mean / static_cast<double>(finite));
  }
  return result;
}

}  // namespace distinit::detail
