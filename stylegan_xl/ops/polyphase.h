// Resampling along one axis, as sums of short filters.
//
// Upsampling by U is U plain filters whose outputs interleave; downsampling by D is the sum of D plain
// filters over every D-th sample. So no inserted zero is multiplied and no dropped sample is computed.
// A long filter is a sum of short ones, and a 2-D filter a sum of separable terms, so one inner loop
// of kTaps taps serves every shape.
#pragma once

#include <algorithm>
#include <type_traits>

#include "simd.h"

// One function with every lambda inlined, so that its loops have the registers to themselves.
#define SIMD_HOT __attribute__((flatten, noinline))

namespace polyphase {

using simd::Vec;

constexpr int kTaps = 6;   // what every StyleGAN filter has per phase
constexpr int kBlock = 8;  // outputs at a time: with the taps and one input, 15 of AVX2's 16 registers

// The taps of a correlation along one axis, [terms][count], after `padding` zeros.
struct Taps {
  const float* values;
  int64_t terms, count, factor, padding;
};

struct Part {
  int64_t offset;
  float taps[kTaps];
};
using Filter = std::vector<Part>;

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Filters that read lines of `span` samples, one for each term, whose data starts after `before` zeros.
struct Axis {
  enum Direction { kUp, kDown };
  enum Terms { kSplit, kSum };  // one line in and one out for each term, or the reverse

  int64_t factor, step, reach, before, span;
  std::vector<Filter> filters;  // [term, if split][phase, if up]

  Axis(const Taps& taps, Direction direction, Terms terms, int64_t inputs, int64_t outputs)
      : factor(taps.factor), step(direction == kUp ? 1 : factor) {
    const int64_t phases = factor / step;
    reach = ceil_div(taps.count, kTaps * factor) * kTaps * step;
    before = ceil_div(std::max<int64_t>(taps.padding, 0), phases);
    const int64_t last_read = (ceil_div(outputs, phases) + kBlock) * step + reach - taps.padding / phases;
    span = (before + std::max(inputs, last_read)) | 1;  // odd, to spread lines over the cache's sets
    filters.resize((terms == kSplit ? taps.terms : 1) * phases);

    for (int64_t term = 0; term < taps.terms; ++term) {
      const int64_t origin = before + (terms == kSum ? term * span : 0);
      for (int64_t first = 0; first < factor; ++first) {
        const int64_t phase = ((taps.padding - first) % phases + phases) % phases;
        Filter& filter = filters[(terms == kSplit ? term * phases : 0) + phase];
        const int64_t offset = origin + (phase + first - taps.padding) / phases;
        append(filter, taps.values + term * taps.count + first, taps.count - first, offset);
      }
    }
  }

 private:
  void append(Filter& filter, const float* taps, int64_t count, int64_t offset) const {
    for (int64_t k = 0; k < count; offset += kTaps * step) {
      Part part{offset, {}};
      for (int t = 0; t < kTaps && k < count; ++t, k += factor) part.taps[t] = taps[k];
      filter.push_back(part);
    }
  }
};

template <int N>
using Constant = std::integral_constant<int, N>;

// Calls emit(i, output i) for i < N, where sample(offset, i) is the input i steps past an offset.
template <int N, class Sample, class Emit>
SIMD_INLINE void filter_block(const Filter& filter, Sample sample, Emit emit) {
  Vec sums[N];
#pragma GCC unroll 16
  for (int i = 0; i < N; ++i) sums[i] = Vec{};
  for (const Part& part : filter) {
#pragma GCC unroll 16
    for (int i = 0; i < N + kTaps - 1; ++i) {
      const Vec value = sample(part.offset, i);
#pragma GCC unroll 16
      for (int t = 0; t < kTaps; ++t)
        if (i - t >= 0 && i - t < N) sums[i - t] += part.taps[t] * value;
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < N; ++i) emit(i, sums[i]);
}

// Calls block(size, start) to cover `count` outputs. The last block may overhang.
template <class Block>
SIMD_INLINE void for_blocks(int64_t count, Block block) {
  int64_t start = 0;
  for (; count - start > kBlock / 2; start += kBlock) block(Constant<kBlock>{}, start);
  if (start < count) block(Constant<kBlock / 2>{}, start);
}

// Filters along a line. `step` is a number or, for faster addressing, a Constant.
template <class Step, class Emit>
SIMD_INLINE void filter_line(const Filter& filter, const Vec* line, Step step, int64_t count, Emit emit) {
  for_blocks(count, [&](auto size, int64_t start) {
    filter_block<size.value>(
        filter, [&](int64_t offset, int i) { return (line + start * step + offset)[i * step]; },
        [&](int i, Vec value) { emit(start + i, value); });
  });
}

// Filters across rows, giving `count` ≤ kBlock rows that lie `pitch` apart, in room for kBlock.
template <class Step>
SIMD_HOT void filter_rows(const Filter& filter, const Vec* const* rows, Step step, int64_t count,
                          int64_t width, Vec* out, int64_t pitch) {
  for_blocks(count, [&](auto size, int64_t) {
    for (int64_t x = 0; x < width; ++x)
      filter_block<size.value>(
          filter, [&](int64_t offset, int i) { return (rows + offset)[i * step][x]; },
          [&](int i, Vec value) { out[i * pitch + x] = value; });
  });
}

}  // namespace polyphase
