// Instantiates the inner loop of portable mode's matrix product for AVX2.

#include <immintrin.h>

#include <cstring>

#include "portable/tile.hpp"

namespace distinit::portable {
namespace {

struct Avx2 {
  using Vector = __m256;
  static constexpr Index width = 8;
  static constexpr Index max_vectors = 2;

  static Vector broadcast(float value) { return _mm256_set1_ps(value); }
  static Vector fma(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
  static Vector load(const float* from) { return _mm256_loadu_ps(from); }
  // Loads the first `count` lanes. It avoids a masked load, which QEMU lets fault on the other
  // lanes.
  static Vector load(const float* from, Index count) {
    if (count == width) return load(from);
    Vector value{};
    std::memcpy(&value, from, count * sizeof(float));
    return value;
  }
  static void store(float* to, Index count, Vector value) {
    if (count == width) return _mm256_storeu_ps(to, value);
    std::memcpy(to, &value, count * sizeof(float));
  }
};

}  // namespace

const TileKernel avx2_kernel = kernel_of<Avx2>;

}  // namespace distinit::portable
