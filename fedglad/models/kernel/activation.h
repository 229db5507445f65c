// Everything after the convolution, on one slice of one image while it is in cache: instance norm or
// bias, shortcut, ReLU and pooling. Backward recomputes from the map what it needs, so no mask is kept.
#pragma once

#include <cmath>

#include "layout.h"

struct Moments {
  Vec mean, inverse_deviation;
};

inline Moments measure(const Call& call, const Vec* map) {
  // Squares are taken about the middle row's mean, so that a large offset cannot cancel the variance.
  Vec origin{}, sum{}, squares{};
  for (Index x = 0; x < call.width; ++x) origin += map[call.height / 2 * call.width + x];
  origin /= float(call.width);

  for (const Vec* row = map; row < map + call.pixels(); row += call.width) {
    Vec sums[2]{}, row_squares[2]{};  // two chains hide the latency of an addition
    auto add = [&](int chain, Vec value) LAMBDA_INLINE {
      sums[chain] += value - origin;
      row_squares[chain] += (value - origin) * (value - origin);
    };
    for (Index x = 0; x + 1 < call.width; x += 2) add(0, row[x]), add(1, row[x + 1]);
    if (call.width % 2) add(0, row[call.width - 1]);
    sum += sums[0] + sums[1];
    squares += row_squares[0] + row_squares[1];
  }
  const Vec offset = sum / float(call.pixels());
  Vec variance = simd::max(squares / float(call.pixels()) - offset * offset, Vec{}) + float(call.epsilon);
  for (int lane = 0; lane < kLanes; ++lane) variance[lane] = std::sqrt(variance[lane]);
  return {origin + offset, 1.0f / variance};
}

class Activation {
 public:
  Activation(const Call& call, Index image, Index slice, Moments moments)
      : call_(call), image_(image), slice_(slice), moments_(moments) {
    gain_ = call.scale ? per_channel(call.scale) * moments.inverse_deviation : simd::broadcast(1);
    bias_ = (call.shift ? per_channel(call.shift) : Vec{}) - gain_ * moments.mean;
    floor_ = simd::broadcast(call.relu ? 0 : -INFINITY);
  }

  SIMD_INLINE void forward(const Vec* map) const {
    const Plane y = plane(call_.y, call_.pool != kNoPool);
    if (call_.pool == kNoPool) {
      each_pixel(map, [&](Index pixel, Vec value) LAMBDA_INLINE { y.set(pixel, relu(value)); });
    } else if (call_.pool == kAverage) {
      each_window(map, [&](Index window, const Index*, const Vec* v) LAMBDA_INLINE {
        y.set(window, ((relu(v[0]) + relu(v[1])) + (relu(v[2]) + relu(v[3]))) * 0.25f);
      });
    } else {
      each_window(map, [&](Index window, const Index*, const Vec* v)
                           LAMBDA_INLINE { y.set(window, relu(largest(v))); });
    }
  }

  // Writes the gradient of `map`, and adds those of the scale and the shift.
  SIMD_INLINE void backward(const Vec* map, Vec* dmap, Vec& dscale, Vec& dshift) const {
    const Index pixels = call_.pixels();
    const auto [mean, inverse_deviation] = moments_;
    Vec sum{}, moment{};
    each_gradient(map, dmap, [&, mean = mean](Index pixel, Vec gradient) LAMBDA_INLINE {
      dmap[pixel] = gradient;
      sum += gradient;
      moment += gradient * (map[pixel] - mean);
    });
    dshift += sum;
    dscale += moment * inverse_deviation;
    if (call_.dshortcut) {
      const Plane dshortcut = plane(call_.dshortcut, false);
      for (Index pixel = 0; pixel < pixels; ++pixel) dshortcut.set(pixel, dmap[pixel]);
    }
    if (!call_.scale) return;

    // Every pixel also moves the mean and the deviation.
    const Vec through_mean = sum / float(pixels);
    const Vec through_deviation = moment * inverse_deviation * inverse_deviation / float(pixels);
    for (Index pixel = 0; pixel < pixels; ++pixel)
      dmap[pixel] = gain_ * (dmap[pixel] - through_mean - through_deviation * (map[pixel] - mean));
  }

 private:
  // Calls visit(pixel, gradient) with dy taken back through pooling and ReLU.
  template <class Visit>
  SIMD_INLINE void each_gradient(const Vec* map, Vec* dmap, Visit visit) const {
    const Plane dy = plane(call_.dy, call_.pool != kNoPool);
    if (call_.pool == kNoPool)
      return each_pixel(map,
                        [&](Index pixel, Vec value) LAMBDA_INLINE { visit(pixel, gate(value, dy[pixel])); });

    if (call_.height % 2 || call_.width % 2) std::fill_n(dmap, call_.pixels(), Vec{});  // edges in no window
    if (call_.pool == kAverage) {
      each_window(map, [&](Index window, const Index* pixels, const Vec* v) LAMBDA_INLINE {
        const Vec share = dy[window] * 0.25f;
        UNROLLED for (int i = 0; i < 4; ++i) visit(pixels[i], gate(v[i], share));
      });
    } else {
      each_window(map, [&](Index window, const Index* pixels, const Vec* v) LAMBDA_INLINE {
        const Vec top = largest(v);
        Vec unclaimed = gate(top, dy[window]);  // in a tie the first pixel takes it all, as in PyTorch
        UNROLLED for (int i = 0; i < 4; ++i) {
          visit(pixels[i], v[i] == top ? unclaimed : Vec{});
          unclaimed = v[i] == top ? Vec{} : unclaimed;
        }
      });
    }
  }

  // Calls visit(pixel, value before ReLU).
  template <class Visit>
  SIMD_INLINE void each_pixel(const Vec* map, Visit visit) const {
    const Index pixels = call_.pixels();
    if (call_.shortcut) {
      const Plane shortcut = plane(call_.shortcut, false);
      for (Index pixel = 0; pixel < pixels; ++pixel) visit(pixel, affine(map[pixel]) + shortcut[pixel]);
    } else {
      for (Index pixel = 0; pixel < pixels; ++pixel) visit(pixel, affine(map[pixel]));
    }
  }

  // Calls visit(window, its four pixels, their values before ReLU).
  template <class Visit>
  SIMD_INLINE void each_window(const Vec* map, Visit visit) const {
    const Index width = call_.width, rows = call_.height / 2, columns = width / 2;
    for (Index row = 0; row < rows; ++row)
      for (Index column = 0; column < columns; ++column) {
        const Index corner = 2 * (row * width + column);
        const Index pixels[] = {corner, corner + 1, corner + width, corner + width + 1};
        Vec values[4];
        UNROLLED for (int i = 0; i < 4; ++i) values[i] = affine(map[pixels[i]]);
        visit(row * columns + column, pixels, values);
      }
  }

  SIMD_INLINE Vec affine(Vec value) const { return value * gain_ + bias_; }
  SIMD_INLINE Vec relu(Vec value) const { return simd::max(value, floor_); }
  SIMD_INLINE Vec gate(Vec value, Vec gradient) const { return value <= floor_ ? Vec{} : gradient; }
  SIMD_INLINE static Vec largest(const Vec* v) {
    return simd::max(simd::max(v[0], v[1]), simd::max(v[2], v[3]));
  }

  SIMD_INLINE Vec per_channel(const float* values) const {
    return load(values + slice_ * kLanes, lanes_in(slice_, call_.outputs));
  }
  SIMD_INLINE Plane plane(const float* data, bool pooled) const {
    const Index pixels = pooled ? (call_.height / 2) * (call_.width / 2) : call_.pixels();
    return Images::channels_last(data, image_, pixels, call_.outputs).plane(0, slice_);
  }

  const Call& call_;
  Index image_, slice_;
  Moments moments_;
  Vec gain_, bias_, floor_;
};
