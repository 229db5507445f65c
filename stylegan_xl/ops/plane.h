// What a call describes, and how one plane of it is read and written.
#pragma once

#include "lane_bits.h"
#include "resampler.h"

using namespace polyphase;
using namespace simd;

// Both structures are mirrored in native.py.
struct Pass {
  Geometry geometry;
  float slope, clamp;
  float safe_input;  // inputs up to this magnitude cannot reach the clamp
};

struct Call {
  const Pass* pass;
  int64_t batch, channels, bfloat16;
  void* x;
  const float *scale, *bias, *out_scale;  // each may be null
  const float* weight;                    // in a chain, of the 1×1 convolution that gives x
  float* gradients;                       // backward only: [scale, bias, out_scale][batch][channels]
  LaneBits* records;
  void *source, *target;  // x and y, or the gradients of y and x; null inside a chain

  int64_t groups() const { return ceil_div(channels, kLanes); }
};

constexpr int kPixelsAhead = 16;

// The address may lie outside the map.
template <class Value>
SIMD_INLINE void prefetch(const Value* map, int64_t offset) {
  __builtin_prefetch((void*)(uintptr_t(map) + offset * sizeof *map), 0, 2);
}

// What the forward pass notes about a plane. Few planes come near the clamp; the others skip its bits.
struct Record {
  int64_t rows, pitch;
  LaneBits* data;

  Record(const Geometry& g, LaneBits* records = nullptr, int64_t plane = 0)
      : rows(g.fine.height),
        pitch(g.fine.width + kBlock * std::max(g.up_horizontal.factor, g.down_horizontal.factor)),
        data(records + plane * size()) {}
  int64_t size() const { return 1 + 2 * rows * pitch; }
  LaneBits& may_clamp() const { return data[0]; }
  LaneBits* positive(int64_t y) const { return data + 1 + y * pitch; }
  LaneBits* clamped(int64_t y) const { return positive(rows + y); }
};

// One plane of a 1×1 convolution of an image with few channels.
struct Mixer {
  const float* image;
  int64_t inputs;
  Vec weights[64];  // the limit is mirrored in dispatch.py

  // Calls visit(pixel, value) for each pixel in turn.
  template <class Visit>
  SIMD_HOT void run(int64_t pixels, Visit visit) const {
    auto block = [&](auto size, int64_t start) {
      Vec sums[size.value];
#pragma GCC unroll 16
      for (int p = 0; p < size.value; ++p) sums[p] = Vec{};
      for (int64_t i = 0; i < inputs; ++i) {
        if (i % 2 == 0) prefetch(image, (start + 2 * kPixelsAhead) * inputs + i * kBlock);
#pragma GCC unroll 16
        for (int p = 0; p < size.value; ++p) sums[p] += image[(start + p) * inputs + i] * weights[i];
      }
#pragma GCC unroll 16
      for (int p = 0; p < size.value; ++p) visit(start + p, sums[p]);
    };
    int64_t start = 0;
    for (; start + kBlock <= pixels; start += kBlock) block(Constant<kBlock>{}, start);
    for (; start < pixels; ++start) block(Constant<1>{}, start);
  }
};

// Up to kLanes channels of one image.
struct Plane {
  const Call& call;
  const int64_t image, channel;
  const int lanes = std::min<int64_t>(kLanes, call.channels - channel);
  const Vec scale = call.scale ? load(call.scale + index(), lanes) : broadcast(1);
  const Vec bias = call.bias ? load(call.bias + channel, lanes) : Vec{};
  const Vec out_scale = call.out_scale ? load(call.out_scale + index(), lanes) : broadcast(1);
  const Mixer* mixer = nullptr;  // inside a chain, this stands in for the source,
  float* scratch = nullptr;      // and this one image for the target

  Plane(const Call& call, int64_t image, int64_t channel) : call(call), image(image), channel(channel) {}

  int64_t index() const { return image * call.channels + channel; }
  Record record() const { return {call.pass->geometry, call.records, image * call.groups() + channel / kLanes}; }

  // Gives the resampler prepare(value) for each value of the source.
  template <class Prepare>
  SIMD_INLINE void fill(Resampler& resampler, Prepare prepare) const {
    const Geometry& g = call.pass->geometry;
    if (!mixer) {
      for (int64_t y = 0; y < g.input.height; ++y)
        along_row(call.source, g.input, y, [&, row = resampler.input_row(y)](int64_t x, auto* at, int lanes) {
          row[x] = prepare(load(at, lanes));
        });
      return;
    }
    // The forward pass keeps the convolution's result in x. The backward pass will soon read that.
    const bool keeps = !call.gradients;
    int64_t x = 0, y = 0, width = g.input.width, stride = call.channels;
    float* const kept = (float*)call.x + image * (keeps ? g.input : g.output).area() * stride + channel;
    Vec* row = resampler.input_row(0);
    mixer->run(g.input.area(), [=, &resampler, lanes = lanes](int64_t pixel, Vec value) mutable {
      prefetch(kept, (pixel + kPixelsAhead) * stride);
      if (keeps) store(kept + pixel * stride, value, lanes);
      if (x == width) row = resampler.input_row(++y), x = 0;
      row[x++] = prepare(value);
    });
  }

  void write(int64_t y, const Vec* row, Vec factor) const {
    along_row(call.target, call.pass->geometry.output, y,
              [&](int64_t x, auto* pixel, int lanes) { store(pixel, row[x] * factor, lanes); });
  }

  // Calls visit(x, pixel, lanes) along row y of a tensor.
  template <class Visit>
  SIMD_INLINE void along_row(void* tensor, Size size, int64_t y, Visit visit) const {
    const int64_t stride = call.channels, row = tensor ? image * size.height + y : y;
    auto walk = [&](auto* pixel, int lanes) __attribute__((always_inline)) {
      pixel += row * size.width * stride + channel;
      for (int64_t x = 0; x < size.width; ++x, pixel += stride) {
        // With many channels each pixel has a page of its own, where hardware prefetchers give up.
        prefetch(pixel, kPixelsAhead * stride);
        prefetch(pixel, kLanes);  // for the next plane, while this page's address is at hand
        visit(x, pixel, lanes);
      }
    };
    if (call.bfloat16) return walk((BFloat16*)tensor, lanes);
    float* const floats = tensor ? (float*)tensor : scratch;
    lanes == kLanes ? walk(floats, kLanes) : walk(floats, lanes);
  }
};
