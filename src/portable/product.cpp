// The float32 matrix product of portable mode, which gives the same bits on any CPU with AVX2. It
// splits the result among threads, then into cache-sized blocks, and then into register-sized
// tiles.

#include "portable/product.hpp"

#include <dlfcn.h>
#include <xmmintrin.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

namespace distinit::portable {
namespace {

/// `block_depth` sets the order of the additions, so it may never change. The other sizes affect
/// only the speed.
constexpr Index block_depth = 256;
constexpr Index block_elements = 192 * block_depth;
constexpr Index block_columns = 8 * tile_columns;

/// Fewer multiplications than this are not worth waking threads for.
constexpr double least_parallel_work = 1 << 20;

Index round_up(Index count, Index unit) { return (count + unit - 1) / unit * unit; }

void transpose_4x4(const float* from, Index from_stride, float* to, Index to_stride) {
  __m128 first = _mm_loadu_ps(from);
  __m128 second = _mm_loadu_ps(from + from_stride);
  __m128 third = _mm_loadu_ps(from + 2 * from_stride);
  __m128 fourth = _mm_loadu_ps(from + 3 * from_stride);
  _MM_TRANSPOSE4_PS(first, second, third, fourth);
  _mm_storeu_ps(to, first);
  _mm_storeu_ps(to + to_stride, second);
  _mm_storeu_ps(to + 2 * to_stride, third);
  _mm_storeu_ps(to + 3 * to_stride, fourth);
}

/// Copies a block column by column, and pads each column with zeros to `padded_rows`.
void pack(MatrixView from, Index rows, Index columns, Index padded_rows, float* to) {
  const bool is_transposed = from.row_stride != 1;
  const Index fast_rows = is_transposed ? rows / 4 * 4 : 0;
  const Index fast_columns = columns / 4 * 4;
  for (Index i = 0; i < fast_rows; i += 4) {
    for (Index j = 0; j < fast_columns; j += 4)
      transpose_4x4(from.at(i, j), from.row_stride, to + j * padded_rows + i, padded_rows);
  }
  for (Index j = 0; j < columns; ++j, to += padded_rows) {
    if (is_transposed) {
      for (Index i = j < fast_columns ? fast_rows : 0; i < rows; ++i) to[i] = *from.at(i, j);
    } else {
      std::copy_n(from.at(0, j), rows, to);
    }
    std::fill(to + rows, to + padded_rows, 0.0F);
  }
}

/// Needs a depth of at most `block_depth`, and a first factor of at most `block_elements`.
void multiply_block(const Product& block, const TileKernel& kernel, float* packed_a,
                    float* packed_b) {
  const Index depth = block.depth;
  for (Index i = 0; i < block.rows; i += kernel.max_rows) {
    const Index rows = std::min(kernel.max_rows, block.rows - i);
    pack({block.a.at(i, 0), block.a.row_stride, block.a.column_stride}, rows, depth,
         round_up(rows, kernel.vector_width), packed_a + i * depth);
  }
  for (Index first = 0; first < block.columns; first += block_columns) {
    const Index columns = std::min(block_columns, block.columns - first);
    MatrixView b{block.b.at(0, first), block.b.row_stride, block.b.column_stride};
    // Rows that lie far apart would evict each other from the cache.
    if (b.row_stride != 1) {
      pack({b.data, 1, b.row_stride}, columns, depth, block_columns, packed_b);
      b = {packed_b, block_columns, 1};
    }
    for (Index j = 0; j < columns; j += tile_columns) {
      for (Index i = 0; i < block.rows; i += kernel.max_rows) {
        kernel.multiply({std::min(kernel.max_rows, block.rows - i),
                         std::min(tile_columns, columns - j), depth, packed_a + i * depth,
                         b.at(0, j), b.row_stride, b.column_stride,
                         block.c + (first + j) * block.c_column_stride + i, block.c_column_stride,
                         block.alpha, block.beta});
      }
    }
  }
}

Product rows_of(Product product, Index first, Index count) {
  product.rows = std::min(count, product.rows - first);
  product.a.data = product.a.at(first, 0);
  product.c += first;
  return product;
}

Product columns_of(Product product, Index first, Index count) {
  product.columns = std::min(count, product.columns - first);
  product.b.data = product.b.at(0, first);
  product.c += first * product.c_column_stride;
  return product;
}

void multiply_serially(const Product& product) {
  const TileKernel& kernel = __builtin_cpu_supports("avx512f") ? avx512_kernel : avx2_kernel;
  // The buffers are on the heap, since the caller may be a thread or a fiber with a small stack.
  auto* const packed = static_cast<float*>(
      std::aligned_alloc(64, (block_elements + block_columns * block_depth) * sizeof(float)));
  if (packed == nullptr) {
    std::fputs("distinit: out of memory in a matrix product\n", stderr);
    std::abort();
  }
  const Index block_rows =
      block_elements / std::min(block_depth, product.depth) / kernel.max_rows * kernel.max_rows;
  for (Index i = 0; i < product.rows; i += block_rows) {
    for (Index k = 0; k < product.depth; k += block_depth) {
      Product block = rows_of(product, i, block_rows);
      block.depth = std::min(block_depth, product.depth - k);
      block.a.data = block.a.at(0, k);
      block.b.data = block.b.at(k, 0);
      if (k > 0) block.beta = 1;
      multiply_block(block, kernel, packed, packed + block_elements);
    }
  }
  std::free(packed);
}

/// The OpenMP runtime that the program has loaded, so that its threads are reused. Every runtime
/// has GCC's entry point GOMP_parallel.
struct OpenMp {
  template <class Function>
  static Function* find(const char* name) {
    return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
  }

  using Parallel = void(void (*)(void*), void*, unsigned, unsigned);
  Parallel* parallel = find<Parallel>("GOMP_parallel");
  int (*thread)() = find<int()>("omp_get_thread_num");
  int (*threads)() = find<int()>("omp_get_num_threads");
};

struct SharedProduct {
  const Product& product;
  OpenMp openmp{};
};

void multiply_own_share(void* argument) {
  const auto& [product, openmp] = *static_cast<SharedProduct*>(argument);
  const bool by_rows = product.rows >= product.columns;
  const Index whole = by_rows ? product.rows : product.columns;
  const Index share =
      round_up(whole, openmp.threads() * (by_rows ? Index{16} : tile_columns)) / openmp.threads();
  const Index first = share * openmp.thread();
  if (first < whole) multiply_serially((by_rows ? rows_of : columns_of)(product, first, share));
}

/// As in BLAS, a zero factor also removes NaNs.
void only_scale(const Product& product) {
  for (Index j = 0; j < product.columns; ++j) {
    float* const c = product.c + j * product.c_column_stride;
    for (Index i = 0; i < product.rows; ++i) c[i] = product.beta == 0 ? 0 : product.beta * c[i];
  }
}

}  // namespace

void multiply(const Product& product) {
  if (product.depth == 0 || product.alpha == 0) return only_scale(product);
  const auto elements = static_cast<double>(product.rows * product.columns);
  if (elements * static_cast<double>(product.depth) < least_parallel_work)
    return multiply_serially(product);
  SharedProduct shared{product};
  if (shared.openmp.parallel == nullptr) return multiply_serially(product);
  shared.openmp.parallel(multiply_own_share, &shared, /*threads=*/0, /*flags=*/0);
}

}  // namespace distinit::portable
