#pragma once

#include "portable/tile.hpp"

// The float32 matrix product of portable mode, which gives the same bits on any CPU with AVX2.

namespace distinit::portable {

struct MatrixView {
  const float* data;
  Index row_stride;
  Index column_stride;

  [[nodiscard]] const float* at(Index row, Index column) const {
    return data + row * row_stride + column * column_stride;
  }
};

/// Describes c = alpha * a * b + beta * c, for a column-major c. `depth` is the inner dimension.
/// Each factor has a stride of 1 in one direction.
struct Product {
  Index rows;
  Index columns;
  Index depth;
  MatrixView a;
  MatrixView b;
  float* c;
  Index c_column_stride;
  float alpha;
  float beta;
};

/// Adds each element's terms in blocks of 256, and then the blocks in order. An element's bits
/// therefore do not depend on the CPU, the thread count, the strides or the other rows and columns.
void multiply(const Product& product);

}  // namespace distinit::portable
