// Products of matrices that fit in cache.
#pragma once

#include "layout.h"

// A matrix that is read one number at a time, so that transposing it is free.
struct Scalars {
  const float* data;
  Index row_stride, column_stride;
};

// Rows summed at once: with two vectors each, they take half of the registers.
constexpr int kPanelRows = kLanes == 16 ? 8 : 4;

template <int Vectors>
SIMD_INLINE void multiply_panel(Scalars a, const Vec* b, Vec* c, Index depth, Index stride, bool accumulate) {
  Vec sums[kPanelRows][Vectors];
  UNROLLED for (int i = 0; i < kPanelRows; ++i) {
    UNROLLED for (int j = 0; j < Vectors; ++j) sums[i][j] = accumulate ? c[i * stride + j] : Vec{};
  }
  for (Index k = 0; k < depth; ++k, a.data += a.column_stride, b += stride) {
    UNROLLED for (int i = 0; i < kPanelRows; ++i) {
      UNROLLED for (int j = 0; j < Vectors; ++j) sums[i][j] += a.data[i * a.row_stride] * b[j];
    }
  }
  UNROLLED for (int i = 0; i < kPanelRows; ++i) {
    UNROLLED for (int j = 0; j < Vectors; ++j) c[i * stride + j] = sums[i][j];
  }
}

// c = a·b, or c += a·b. A row of b or c is `vectors` long; a and c must be padded to whole panels.
COMPILED_ONCE void multiply(Scalars a, const Vec* b, Vec* c, Index rows, Index depth, Index vectors,
                            bool accumulate) {
  for (Index row = 0; row < rows; row += kPanelRows) {
    Index j = 0;
    for (; j + 2 <= vectors; j += 2) multiply_panel<2>(a, b + j, c + j, depth, vectors, accumulate);
    if (j < vectors) multiply_panel<1>(a, b + j, c + j, depth, vectors, accumulate);
    a.data += kPanelRows * a.row_stride;
    c += kPanelRows * vectors;
  }
}
