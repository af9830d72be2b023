#pragma once

#include <cstddef>

// The innermost loop of portable mode's matrix product. Each element is one chain of fused
// multiply-adds along the depth (the inner dimension). The vector width therefore changes only the
// speed, and not the result.

namespace distinit::portable {

using Index = std::ptrdiff_t;

constexpr Index tile_columns = 6;

/// c = alpha * a * b + beta * c, for a few rows and columns of a column-major c.
struct Tile {
  Index rows;
  Index columns;
  Index depth;
  /// For each step of the depth, the rows side by side, padded to whole vectors.
  const float* a;
  const float* b;
  Index b_depth_stride;
  Index b_column_stride;
  float* c;
  Index c_column_stride;
  float alpha;
  /// With 0, c is not read.
  float beta;
};

struct TileKernel {
  Index vector_width;
  Index max_rows;
  void (*multiply)(const Tile&);
};

extern const TileKernel avx2_kernel;
extern const TileKernel avx512_kernel;

/// Computes one tile in registers. `Simd` wraps the instructions of one vector width, and a column
/// of the tile takes `Vectors` vectors.
template <class Simd, Index Vectors = Simd::max_vectors>
void multiply_tile(const Tile& tile) {
  constexpr Index width = Simd::width;
  if constexpr (Vectors > 1) {
    if (tile.rows <= (Vectors - 1) * width) return multiply_tile<Simd, Vectors - 1>(tile);
  }
  // The loops are unrolled so that these arrays become registers.
  // NOLINTBEGIN(modernize-avoid-c-arrays): std::array would drop a vector type's attributes.
  typename Simd::Vector sums[tile_columns][Vectors] = {};
  const float* b[tile_columns];
  // NOLINTEND(modernize-avoid-c-arrays)
#pragma GCC unroll 8
  for (Index j = 0; j < tile_columns; ++j)
    b[j] = tile.b + (j < tile.columns ? j : 0) * tile.b_column_stride;

  for (Index k = 0; k < tile.depth; ++k) {
#pragma GCC unroll 8
    for (Index j = 0; j < tile_columns; ++j) {
      const auto factor = Simd::broadcast(b[j][k * tile.b_depth_stride]);
#pragma GCC unroll 8
      for (Index i = 0; i < Vectors; ++i)
        sums[j][i] = Simd::fma(Simd::load(tile.a + (k * Vectors + i) * width), factor, sums[j][i]);
    }
  }

  const auto alpha = Simd::broadcast(tile.alpha);
  const auto beta = Simd::broadcast(tile.beta);
#pragma GCC unroll 8
  for (Index j = 0; j < tile_columns; ++j) {
    if (j == tile.columns) return;
#pragma GCC unroll 8
    for (Index i = 0; i < Vectors; ++i) {
      float* const c = tile.c + j * tile.c_column_stride + i * width;
      const Index count = i + 1 < Vectors ? width : tile.rows - i * width;
      Simd::store(c, count,
                  tile.beta == 0 ? alpha * sums[j][i]
                                 : Simd::fma(alpha, sums[j][i], beta * Simd::load(c, count)));
    }
  }
}

template <class Simd>
constexpr TileKernel kernel_of{Simd::width, (Simd::width * Simd::max_vectors), multiply_tile<Simd>};

}  // namespace distinit::portable
