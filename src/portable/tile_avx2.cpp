#include <immintrin.h>

#include "portable/tile.hpp"

namespace distinit::portable {
namespace {

struct Avx2 {
  using Vector = __m256;
  static constexpr Index width = 8;
  static constexpr Index max_vectors = 2;

  static __m256i mask(Index count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count)),
                              _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  }
  static Vector broadcast(float value) { return _mm256_set1_ps(value); }
  static Vector fma(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
  static Vector load(const float* from) { return _mm256_loadu_ps(from); }
  static Vector load(const float* from, Index count) {
    return count == width ? load(from) : _mm256_maskload_ps(from, mask(count));
  }
  static void store(float* to, Index count, Vector value) {
    if (count == width) return _mm256_storeu_ps(to, value);
    _mm256_maskstore_ps(to, mask(count), value);
  }
};

}  // namespace

const TileKernel avx2_kernel = kernel_of<Avx2>;

}  // namespace distinit::portable
