// Winograd's minimal filtering (Lavin and Gray, 2016, equation 8). For a 6×6 patch d and a K×K filter g,
//
//   Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A
//
// is their correlation, a tile of (7 - K)×(7 - K) pixels, for 36 multiplications in place of 144 (K = 3)
// or 100 (K = 5). The matrices evaluate and interpolate polynomials at five points and infinity.
#pragma once

#include "layout.h"

constexpr int kPatch = 6;
constexpr int kPoints = kPatch * kPatch;
// These round several times less than the paper's 0, ±1, ±2.
constexpr double kNodes[kPatch - 1] = {0, 0.75, -0.75, 1.5, -1.5};

template <int Rows, int Columns>
struct Matrix {
  static constexpr int rows = Rows, columns = Columns;
  double at[Rows][Columns];

  constexpr Matrix<Columns, Rows> transposed() const {
    Matrix<Columns, Rows> result{};
    for (int i = 0; i < Rows; ++i)
      for (int j = 0; j < Columns; ++j) result.at[j][i] = at[i][j];
    return result;
  }
};

// Row i holds the powers of node i; if `lagrange`, divided by the product of its distances to the others.
template <int Terms>
constexpr Matrix<kPatch, Terms> evaluation(bool lagrange) {
  Matrix<kPatch, Terms> result{};
  for (int i = 0; i < kPatch - 1; ++i) {
    double power = 1;
    for (int other = 0; lagrange && other < kPatch - 1; ++other)
      if (other != i) power /= kNodes[i] - kNodes[other];
    for (int j = 0; j < Terms; ++j, power *= kNodes[i]) result.at[i][j] = power;
  }
  result.at[kPatch - 1][Terms - 1] = 1;
  return result;
}

// Row i holds the coefficients of the monic polynomial whose roots are all the nodes but node i.
constexpr Matrix<kPatch, kPatch> interpolation() {
  Matrix<kPatch, kPatch> result{};
  for (int i = 0; i < kPatch; ++i) {
    result.at[i][0] = 1;
    for (int root = 0; root < kPatch - 1; ++root)
      for (int j = kPatch - 1; root != i && j >= 0; --j)
        result.at[i][j] = (j ? result.at[i][j - 1] : 0) - kNodes[root] * result.at[i][j];
  }
  return result;
}

template <int K>
struct Transforms {
  static constexpr int kTile = kPatch + 1 - K;
  static constexpr auto A = evaluation<kTile>(false);
  static constexpr auto G = evaluation<K>(true);
  static constexpr auto At = A.transposed();
  static constexpr auto Gt = G.transposed();
  static constexpr auto Bt = interpolation();
};

// Row `i` of M times `v`. Once unrolled, M's zeros and ones cost nothing.
template <const auto& M>
SIMD_INLINE Vec dot(int i, const Vec* v) {
  Vec sum = -Vec{};  // the compiler may drop an addition of -0, but not of +0
  UNROLLED for (int j = M.columns - 1; j >= 0; --j) if (M.at[i][j] != 0) sum += float(M.at[i][j]) * v[j];
  return sum;
}

// Calls write(i, j, value) for every entry of M X Mᵀ, where X's entries are read(i, j).
template <const auto& M, class Read, class Write>
SIMD_INLINE void transform(Read read, Write write) {
  Vec half[M.rows][M.columns];
  UNROLLED for (int j = 0; j < M.columns; ++j) {
    Vec column[M.columns];
    UNROLLED for (int i = 0; i < M.columns; ++i) column[i] = read(i, j);
    UNROLLED for (int i = 0; i < M.rows; ++i) half[i][j] = dot<M>(i, column);
  }
  UNROLLED for (int i = 0; i < M.rows; ++i) {
    UNROLLED for (int j = 0; j < M.rows; ++j) write(i, j, dot<M>(j, half[i]));
  }
}
