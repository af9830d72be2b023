// Instantiates the inner loop of portable mode's matrix product for AVX-512.

#include <immintrin.h>

#include "portable/tile.hpp"

namespace distinit::portable {
namespace {

struct Avx512 {
  using Vector = __m512;
  static constexpr Index width = 16;
  static constexpr Index max_vectors = 4;

  static __mmask16 mask(Index count) { return static_cast<__mmask16>((1U << count) - 1); }
  static Vector broadcast(float value) { return _mm512_set1_ps(value); }
  static Vector fma(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
  static Vector load(const float* from) { return _mm512_loadu_ps(from); }
  static Vector load(const float* from, Index count) {
    return _mm512_maskz_loadu_ps(mask(count), from);
  }
  static void store(float* to, Index count, Vector value) {
    _mm512_mask_storeu_ps(to, mask(count), value);
  }
};

}  // namespace

const TileKernel avx512_kernel = kernel_of<Avx512>;

}  // namespace distinit::portable
