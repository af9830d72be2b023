#pragma once

#include "portable/tile.hpp"

namespace distinit::portable {

struct MatrixView {
  const float* data;
  Index row_stride;
  Index column_stride;

  [[nodiscard]] const float* at(Index row, Index column) const {
    return data + row * row_stride + column * column_stride;
  }
};

/// c = alpha * a * b + beta * c, for a column-major c. One of each factor's strides is 1.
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

/// Each element's terms are added in runs of 256, and the runs one after another. So its bits
/// depend on neither the CPU, the thread count, the strides nor the other rows and columns.
void multiply(const Product& product);

}  // namespace distinit::portable
