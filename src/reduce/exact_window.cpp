#include "reduce/exact_window.hpp"

#ifdef __x86_64__

#include <immintrin.h>

#include <algorithm>

#include "support/avx2.hpp"

namespace distinit::detail {
namespace {

DISTINIT_AVX2 inline __m256i load_four(const double* values) {
  return _mm256_castpd_si256(_mm256_loadu_pd(values));
}

DISTINIT_AVX2 inline __m256i load_four(const float* values) {
  return _mm256_cvtepi32_epi64(_mm_castps_si128(_mm_loadu_ps(values)));
}

template <class T>
DISTINIT_AVX2 WindowSum sum_window_avx2(std::span<const T> block, int base) {
  constexpr int fraction_bits = std::numeric_limits<T>::digits - 1;
  constexpr auto magnitude_mask = static_cast<long long>(~0ULL >> (65 - 8 * sizeof(T)));
  constexpr long long hidden_bit = 1LL << fraction_bits;
  // Each significand is shifted to its place above `base`. The lowest `window_bits` bits of the
  // result are added to `low`, and the rest to `high`.
  __m256i low{};
  __m256i high{};
  __m256i flips{};
  __m256i greatest{};
  __m256i least = _mm256_set1_epi64x(std::numeric_limits<int>::max());
  for (std::size_t i = 0; i < block.size(); i += 4) {
    const __m256i bits = load_four(block.data() + i);
    const __m256i magnitude = bits & magnitude_mask;
    const __m256i exponent = _mm256_srli_epi64(magnitude, fraction_bits);
    const __m256i is_zero = _mm256_cmpeq_epi64(magnitude, __m256i{});
    greatest = _mm256_max_epu32(greatest, exponent);
    least = _mm256_min_epu32(least, exponent | is_zero);

    const __m256i size = _mm256_andnot_si256(is_zero, (bits & (hidden_bit - 1)) | hidden_bit);
    const __m256i below = _mm256_sllv_epi64(size, exponent - base) & ((1LL << window_bits) - 1);
    const __m256i above = _mm256_srlv_epi64(size, (base + window_bits) - exponent);
    // A negative value is added as its complement, which is 1 too small. `flips` counts those.
    const __m256i flip = _mm256_cmpgt_epi64(__m256i{}, bits);
    low = _mm256_add_epi64(low, below ^ flip);
    high = _mm256_add_epi64(high, above ^ flip);
    flips = _mm256_sub_epi64(flips, flip);
  }
  WindowSum sum;
  for (int lane = 0; lane < 4; ++lane) {
    sum.low += low[lane] + flips[lane];
    sum.high += high[lane] + flips[lane];
    sum.least_exponent = std::min(sum.least_exponent, static_cast<int>(least[lane]));
    sum.greatest_exponent = std::max(sum.greatest_exponent, static_cast<int>(greatest[lane]));
  }
  return sum;
}

}  // namespace

WindowSum sum_window(std::span<const double> block, int base) {
  return sum_window_avx2(block, base);
}

WindowSum sum_window(std::span<const float> block, int base) {
  return sum_window_avx2(block, base);
}

}  // namespace distinit::detail

#endif
