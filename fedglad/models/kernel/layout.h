// One call's arguments, and how they lie in memory. Channels always run along the vector lanes; a
// "slice" is one vector's worth of them.
#pragma once

#include <algorithm>
#include <memory>

#include "simd.h"

#define UNROLLED _Pragma("GCC unroll 16")
#define COMPILED_ONCE inline __attribute__((noinline))
#define LAMBDA_INLINE __attribute__((always_inline))

using simd::kLanes;
using simd::Vec;
using Index = int64_t;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index slices_of(Index channels) { return ceil_div(channels, kLanes); }
constexpr int lanes_in(Index slice, Index channels) {
  return std::min<Index>(kLanes, channels - slice * kLanes);
}

enum Algorithm : Index { kGiven, kDirect, kWinograd };
enum Pool : Index { kNoPool, kAverage, kMax };

// Mirrors _Call in binding.py. Images are channels-last, except x and dx of kDirect, which are planar.
// A null pointer is a part that the block lacks, or a result that nobody wants.
struct Call {
  Algorithm algorithm;
  Pool pool;
  Index relu, images, height, width, inputs, outputs, kernel, threads;
  Index per_image;  // whether dweight, dscale and dshift hold each image's gradient, and not their sum
  double epsilon;
  const float *x, *weight, *scale, *shift, *shortcut;  // a scale means instance norm
  Vec *maps, *moments;                                 // what forward keeps for backward
  float* y;
  const float* dy;
  float *dx, *dweight, *dscale, *dshift, *dshortcut;

  Index pixels() const { return height * width; }
  Index slices() const { return slices_of(outputs); }
  Index taps() const { return kernel * kernel; }
  // A "map" is one image's convolution, as [slice][pixel].
  Index map_size() const { return slices() * pixels(); }
  // Filters and their gradients are packed as [input][slice][tap].
  Index filter_size() const { return inputs * slices() * taps(); }
};

// Narrow networks fill only part of a 16-lane vector, so there a partial access must be quick too.
#if defined(__AVX512F__)
SIMD_INLINE Vec load(const float* from, int lanes) {
  return __builtin_ia32_loadups512_mask(from, Vec{}, (1 << lanes) - 1);
}
SIMD_INLINE void store(float* to, Vec value, int lanes) {
  __builtin_ia32_storeups512_mask(to, value, (1 << lanes) - 1);
}
#else
using simd::load;
using simd::store;
#endif

// A batch outgrows the cache, and slices and tiles skip about too much for the CPU to foresee.
SIMD_INLINE float* fetching_ahead(float* at) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(at) + 32 * 1024), 0, 2);
  return at;
}

// One slice of one image. It is only ever written through if its memory is an output.
struct Plane {
  float* data;
  Index stride;
  int lanes;

  SIMD_INLINE Vec operator[](Index pixel) const { return load(fetching_ahead(data + pixel * stride), lanes); }
  SIMD_INLINE void set(Index pixel, Vec value) const {
    store(fetching_ahead(data + pixel * stride), value, lanes);
  }
};

// Consecutive images, in either layout.
struct Images {
  const float* data;
  Index channels, image_stride, slice_stride, pixel_stride;

  static Images channels_last(const float* data, Index first, Index pixels, Index channels) {
    return {data + first * pixels * channels, channels, pixels * channels, kLanes, channels};
  }
  static Images maps(const Vec* data, const Call& call) {
    return {reinterpret_cast<const float*>(data), call.slices() * kLanes, call.map_size() * kLanes,
            call.pixels() * kLanes, kLanes};
  }
  Index slices() const { return slices_of(channels); }
  SIMD_INLINE Plane plane(Index image, Index slice) const {
    return {const_cast<float*>(data) + image * image_stride + slice * slice_stride, pixel_stride,
            lanes_in(slice, channels)};
  }
};

using Buffer = std::unique_ptr<Vec[]>;  // unlike a std::vector, not initialised

// Reads one vector of every tap from PyTorch's [output][input][tap], with `lane_stride` between lanes.
COMPILED_ONCE void gather_taps(const float* weight, Index lane_stride, int lanes, Index taps, Vec* into) {
  std::fill_n(into, taps, Vec{});
  for (int lane = 0; lane < lanes; ++lane)
    for (Index tap = 0; tap < taps; ++tap) into[tap][lane] = weight[lane * lane_stride + tap];
}
