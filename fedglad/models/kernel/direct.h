// The convolution of a network's first layer, whose few input channels would not fill a vector. It is
// so cheap that backward repeats it, and its map, the network's largest, never reaches main memory.
#pragma once

#include "layout.h"

template <int K>
class Direct {
 public:
  struct Filters {
    Buffer packed;

    Filters(const Call& call, bool /* backward */) : packed(new Vec[call.filter_size()]) {
      for (Index input = 0; input < call.inputs; ++input)
        for (Index slice = 0; slice < call.slices(); ++slice)
          gather_taps(call.weight + (slice * kLanes * call.inputs + input) * K * K, call.inputs * K * K,
                      lanes_in(slice, call.outputs), K * K, &packed[(input * call.slices() + slice) * K * K]);
    }
  };

  static Index group(const Call&) { return 1; }

  Direct(const Call& call, const Filters& filters)
      : call_(call),
        filters_(filters.packed.get()),
        pitch_(ceil_div(call.width, kRun) * kRun + K - 1),
        padded_(call.inputs * (call.height + K - 1) * pitch_) {}

  COMPILED_ONCE void forward(Index image, Index /* count */, Vec* map) {
    for (Index input = 0; input < call_.inputs; ++input)
      for (Index y = 0; y < call_.height; ++y)
        std::copy_n(call_.x + planar(image, input, y), call_.width, padded(input, y + K / 2) + K / 2);
    for (Index slice = 0; slice < call_.slices(); ++slice)
      for (Index y = 0; y < call_.height; ++y)
        convolve_row(slice, y, map + slice * call_.pixels() + y * call_.width);
  }

  // Follows forward() on the same image.
  void backward(Index image, Index /* count */, const Vec* dmap, Vec* dfilters) {
    for (Index input = 0; input < call_.inputs; ++input) {
      if (call_.dx)
        for (Index y = 0; y < call_.height; ++y)
          input_gradient_row(dmap, input, y, call_.dx + planar(image, input, y));
      if (call_.dweight)
        for (Index slice = 0; slice < call_.slices(); ++slice)
          add_filter_gradient(dmap + slice * call_.pixels(), input, dfilters + filter(input, slice));
    }
  }

  void flush(Vec* /* dfilters */) {}

 private:
  static constexpr int kRun = 8;       // neighbouring pixels that are summed at once, each in a register
  static constexpr int kShortRun = 4;  // where the taps need the registers

  void convolve_row(Index slice, Index y, Vec* row) {
    const Index width = call_.width;
    for (Index x = 0; x < width; x += kRun) {
      Vec sums[kRun]{};
      for (Index input = 0; input < call_.inputs; ++input) {
        const Vec* taps = filters_ + filter(input, slice);
        const float* source = padded(input, y) + x;
        for (int ky = 0; ky < K; ++ky, taps += K, source += pitch_) {
          UNROLLED for (int kx = 0; kx < K; ++kx) {
            UNROLLED for (int i = 0; i < kRun; ++i) sums[i] += taps[kx] * source[i + kx];
          }
        }
      }
      UNROLLED for (int i = 0; i < kRun; ++i) if (x + i < width) row[x + i] = sums[i];
    }
  }

  void input_gradient_row(const Vec* dmap, Index input, Index y, float* dx) {
    const Index width = call_.width;
    for (Index x = 0; x < width; x += kRun) {
      Vec sums[kRun]{};
      for (Index slice = 0; slice < call_.slices(); ++slice)
        for (int ky = 0; ky < K; ++ky) {
          const Index row = y + K / 2 - ky;
          if (row < 0 || row >= call_.height) continue;
          const Vec* taps = filters_ + filter(input, slice) + ky * K;
          const Vec* source = dmap + slice * call_.pixels() + row * width;
          UNROLLED for (int j = 0; j < kRun + K - 1; ++j) {
            const Index column = x + j - K / 2;
            if ((j < K / 2 && column < 0) || column >= width) continue;
            UNROLLED for (int kx = 0; kx < K; ++kx) {
              const int i = j + kx - (K - 1);
              if (i >= 0 && i < kRun) sums[i] += taps[kx] * source[column];
            }
          }
        }
      UNROLLED for (int i = 0; i < kRun; ++i) if (x + i < width) dx[x + i] = sum_of_lanes(sums[i]);
    }
  }

  void add_filter_gradient(const Vec* dmap, Index input, Vec* dtaps) {
    const Index width = call_.width;
    Vec sums[K][K]{};
    for (Index y = 0; y < call_.height; ++y, dmap += width) {
      const float* source = padded(input, y);
      for (Index x = 0; x < width; x += kShortRun) {
        Vec run[kShortRun];
        UNROLLED for (int i = 0; i < kShortRun; ++i) run[i] = x + i < width ? dmap[x + i] : Vec{};
        UNROLLED for (int ky = 0; ky < K; ++ky) {
          UNROLLED for (int i = 0; i < kShortRun; ++i) {
            UNROLLED for (int kx = 0; kx < K; ++kx) sums[ky][kx] += run[i] * source[ky * pitch_ + x + i + kx];
          }
        }
      }
    }
    UNROLLED for (int ky = 0; ky < K; ++ky) {
      UNROLLED for (int kx = 0; kx < K; ++kx) dtaps[ky * K + kx] += sums[ky][kx];
    }
  }

  SIMD_INLINE static float sum_of_lanes(Vec value) {
    using Quad = float __attribute__((vector_size(16)));
    Quad quads[kLanes / 4];
    std::memcpy(quads, &value, sizeof value);
    UNROLLED for (int i = 1; i < kLanes / 4; ++i) quads[0] += quads[i];
    return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
  }

  Index filter(Index input, Index slice) const { return (input * call_.slices() + slice) * K * K; }
  Index planar(Index image, Index input, Index y) const {
    return ((image * call_.inputs + input) * call_.height + y) * call_.width;
  }
  float* padded(Index input, Index y) { return &padded_[(input * (call_.height + K - 1) + y) * pitch_]; }

  const Call& call_;
  const Vec* filters_;
  Index pitch_;
  std::vector<float> padded_;  // the current image inside a border of zeros
};
