// Convolution in Winograd's domain, where it is one matrix product, tiles by channels, at each of 36 points.
#pragma once

#include "matmul.h"
#include "transforms.h"

// One matrix per point.
class Spectrum {
 public:
  // The odd stride keeps a tile's 36 vectors out of each other's cache sets.
  Spectrum(Index rows, Index vectors)
      : vectors_(vectors), stride_(rows * vectors | 1), data_(new Vec[kPoints * stride_]) {}

  Vec* matrix(int point) const { return data_.get() + point * stride_; }
  Scalars scalars(int point) const { return {reinterpret_cast<float*>(matrix(point)), vectors_ * kLanes, 1}; }
  Scalars transposed(int point) const { return {scalars(point).data, 1, vectors_ * kLanes}; }
  Index vectors() const { return vectors_; }

  // Zeroes the rest of the last panel: whatever was there may be subnormal, and slow to multiply.
  void pad_after(Index rows) const {
    for (int point = 0; rows % kPanelRows && point < kPoints; ++point)
      std::fill_n(matrix(point) + rows * vectors_, (kPanelRows - rows % kPanelRows) * vectors_, Vec{});
  }

  // Accessors for transform(), to the 6×6 values at one place in every matrix.
  SIMD_INLINE auto reader(Index row, Index vector) const {
    return [at = &data_[row * vectors_ + vector], stride = stride_](int i, int j)
               LAMBDA_INLINE { return at[(i * kPatch + j) * stride]; };
  }
  SIMD_INLINE auto writer(Index row, Index vector) const {
    return [at = &data_[row * vectors_ + vector], stride = stride_](int i, int j, Vec value)
               LAMBDA_INLINE { at[(i * kPatch + j) * stride] = value; };
  }

 private:
  Index vectors_, stride_;
  Buffer data_;
};

template <int K>
class Winograd {
  using T = Transforms<K>;

 public:
  // The input's gradient is a convolution too: its filters are mirrored, with inputs and outputs swapped.
  struct Filters {
    Index rows, columns;
    Spectrum spectrum;

    Filters(const Call& call, bool backward)
        : rows(backward ? call.outputs : call.inputs),
          columns(backward ? call.inputs : call.outputs),
          spectrum(rows, slices_of(columns)) {
      if (backward && !call.dx) return;
      Index row_stride = K * K, lane_stride = call.inputs * K * K;
      if (backward) std::swap(row_stride, lane_stride);
      simd::parallel_for(rows, call.threads, [&](Index row) {
        for (Index slice = 0; slice < spectrum.vectors(); ++slice) {
          Vec taps[K * K];
          gather_taps(call.weight + row * row_stride + slice * kLanes * lane_stride, lane_stride,
                      lanes_in(slice, columns), K * K, taps);
          if (backward) std::reverse(taps, taps + K * K);
          transform<T::G>([&](int i, int j) LAMBDA_INLINE { return taps[i * K + j]; },
                          spectrum.writer(row, slice));
        }
      });
    }
  };

  static Index group(const Call& call) {
    return std::max<Index>(1, kChunk / (ceil_div(call.height, T::kTile) * ceil_div(call.width, T::kTile)));
  }

  Winograd(const Call& call, const Filters& filters)
      : call_(call),
        filters_(filters),
        inputs_(kChunk, slices_of(call.inputs)),
        outputs_(kChunk, call.slices()),
        dfilters_(call.dweight ? slices_of(call.inputs) * kLanes : 0, call.slices()) {
    tiles_.reserve(kChunk);
  }

  void forward(Index first, Index count, Vec* maps) {
    each_chunk(count,
               [&] { convolve(images(call_.x, first), inputs_, outputs_, Images::maps(maps, call_)); });
  }

  void backward(Index first, Index count, const Vec* dmaps, Vec* /* dfilters */) {
    const Images gradient = Images::maps(dmaps, call_);
    each_chunk(count, [&] {
      if (call_.dx) convolve(gradient, outputs_, inputs_, images(call_.dx, first));
      if (call_.dweight) add_filter_gradient(images(call_.x, first), gradient);
    });
  }

  // Hands over the filters' gradient from every backward() since the last flush.
  void flush(Vec* dfilters) {
    for (Index input = 0; input < call_.inputs; ++input)
      for (Index slice = 0; slice < call_.slices(); ++slice, dfilters += K * K)
        transform<T::Gt>(dfilters_.reader(input, slice),
                         [&](int i, int j, Vec value) LAMBDA_INLINE { dfilters[i * K + j] = value; });
    accumulating_ = false;
  }

 private:
  struct Tile {
    Index image, y, x;
  };

  static constexpr Index kChunk = 32;  // tiles multiplied at once, few enough to stay in cache

  // Calls work() for each filling of tiles_, until `count` images are covered.
  template <class Work>
  void each_chunk(Index count, Work work) {
    for (Tile tile{}; tile.image < count;) {
      tiles_.clear();
      for (; tile.image < count && tiles_.size() < kChunk; tile = after(tile)) tiles_.push_back(tile);
      work();
    }
  }

  Tile after(Tile tile) const {
    if (tile.x + T::kTile < call_.width) return {tile.image, tile.y, tile.x + T::kTile};
    if (tile.y + T::kTile < call_.height) return {tile.image, tile.y + T::kTile, 0};
    return {tile.image + 1, 0, 0};
  }

  COMPILED_ONCE void convolve(Images source, const Spectrum& patches, const Spectrum& products,
                              Images target) {
    gather<T::Bt>(source, K / 2, patches);
    patches.pad_after(tiles_.size());
    for (int point = 0; point < kPoints; ++point)
      multiply(patches.scalars(point), filters_.spectrum.matrix(point), products.matrix(point), tiles_.size(),
               filters_.rows, products.vectors(), false);
    scatter(products, target);
  }

  void add_filter_gradient(Images x, Images gradient) {
    gather<T::Bt>(x, K / 2, inputs_);
    gather<T::A>(gradient, 0, outputs_);
    for (int point = 0; point < kPoints; ++point)
      multiply(inputs_.transposed(point), outputs_.matrix(point), dfilters_.matrix(point), call_.inputs,
               tiles_.size(), call_.slices(), accumulating_);
    accumulating_ = true;
  }

  // Transforms by M the square that starts `margin` before each tile. Outside the image it is zero.
  template <const auto& M>
  COMPILED_ONCE void gather(Images source, int margin, const Spectrum& into) const {
    const size_t height = call_.height, width = call_.width;
    for (size_t t = 0; t < tiles_.size(); ++t)
      for (Index slice = 0; slice < source.slices(); ++slice) {
        const Plane plane = source.plane(tiles_[t].image, slice);
        const size_t y = tiles_[t].y - margin, x = tiles_[t].x - margin;  // negative ones wrap around
        auto read = [&](int i, int j) LAMBDA_INLINE {
          return y + i < height && x + j < width ? plane[(y + i) * width + x + j] : Vec{};
        };
        transform<M>(read, into.writer(t, slice));
      }
  }

  void scatter(const Spectrum& from, Images target) const {
    const Index height = call_.height, width = call_.width;
    for (size_t t = 0; t < tiles_.size(); ++t)
      for (Index slice = 0; slice < target.slices(); ++slice) {
        const Plane plane = target.plane(tiles_[t].image, slice);
        const Index y = tiles_[t].y, x = tiles_[t].x;
        transform<T::At>(from.reader(t, slice), [&](int i, int j, Vec value) LAMBDA_INLINE {
          if (y + i < height && x + j < width) plane.set((y + i) * width + x + j, value);
        });
      }
  }

  Images images(const float* data, Index first) const {
    return Images::channels_last(data, first, call_.pixels(), call_.inputs);
  }

  const Call& call_;
  const Filters& filters_;
  Spectrum inputs_, outputs_, dfilters_;
  std::vector<Tile> tiles_;
  bool accumulating_ = false;
};
