// Takes one plane, with a channel in each lane, up to the fine grid and down again.
//
// The fine grid never exists as a whole. A strip of rows is upsampled vertically; each of its rows is
// then upsampled, activated and downsampled horizontally, within the L1 cache; and a ring holds those
// rows until a block of outputs can be downsampled vertically.
#pragma once

#include "polyphase.h"

namespace polyphase {

struct Size {
  int64_t height, width;
  int64_t area() const { return height * width; }
};

struct Geometry {
  Size input, fine, output;
  Taps up_vertical, up_horizontal, down_vertical, down_horizontal;
  int64_t identity;  // whether the filters do nothing
};

class Resampler {
 public:
  explicit Resampler(const Geometry& geometry)
      : g_(geometry),
        up_y_(g_.up_vertical, Axis::kUp, Axis::kSplit, g_.input.height, g_.fine.height),
        up_x_(g_.up_horizontal, Axis::kUp, Axis::kSum, g_.input.width, g_.fine.width),
        down_x_(g_.down_horizontal, Axis::kDown, Axis::kSplit, g_.fine.width + kBlock * up_x_.factor,
                g_.output.width),
        down_y_(g_.down_vertical, Axis::kDown, Axis::kSum, g_.fine.height, g_.output.height),
        input_pitch_(g_.input.width | 1),
        strip_pitch_(g_.up_vertical.terms * up_x_.span),
        output_pitch_((g_.output.width + kBlock) | 1),
        ring_rows_((kBlock - 1) * down_y_.step + down_y_.reach),
        zeros_(std::max(input_pitch_, output_pitch_)),
        input_(g_.input.height * input_pitch_),
        strip_(kBlock * up_y_.factor * strip_pitch_),
        line_(down_x_.span),
        ring_(ring_rows_ * g_.down_vertical.terms * output_pitch_),
        output_(kBlock * output_pitch_),
        input_rows_(up_y_.span, zeros_.data()),
        fine_rows_(g_.down_vertical.terms * down_y_.span, zeros_.data()) {
    for (int64_t y = 0; y < g_.input.height; ++y) input_rows_[up_y_.before + y] = input_row(y);
    for (int64_t term = 0; term < g_.down_vertical.terms; ++term)
      for (int64_t y = 0; y < g_.fine.height; ++y)
        fine_rows_[term * down_y_.span + down_y_.before + y] = ring_row(y, term);
  }
  Resampler(const Resampler&) = delete;

  // Where the caller puts the plane before `run`.
  Vec* input_row(int64_t y) { return &input_[y * input_pitch_]; }

  // activation(y) gives the function (x, value) → value for a fine row; x may overhang by kBlock·factor.
  // finish(y, row) receives each output row.
  template <class Activation, class Finish>
  void run(Activation activation, Finish finish) {
    if (g_.identity) {
      for (int64_t y = 0; y < g_.input.height; ++y) {
        auto activate = activation(y);
        Vec* const row = input_row(y);
        for (int64_t x = 0, width = g_.input.width; x < width; ++x) row[x] = activate(x, row[x]);
        finish(y, row);
      }
      return;
    }
    const int64_t strip_rows = kBlock * up_y_.factor;
    int64_t finished = 0;
    for (int64_t y = 0; y < g_.fine.height; ++y) {
      if (y % strip_rows == 0) upsample_strip(y / up_y_.factor);
      upsample_row(&strip_[y % strip_rows * strip_pitch_], activation(y));
      downsample_row(y);
      for (; finished < g_.output.height && can_finish(finished, y); finished += kBlock) {
        const int64_t count = std::min<int64_t>(kBlock, g_.output.height - finished);
        with_factor(down_y_.factor, [&](auto down) {
          filter_rows(down_y_.filters[0], &fine_rows_[finished * down], down, count, g_.output.width,
                      output_.data(), output_pitch_);
        });
        for (int64_t i = 0; i < count; ++i) finish(finished + i, &output_[i * output_pitch_]);
      }
    }
  }

 private:
  Vec* ring_row(int64_t y, int64_t term) {
    return &ring_[(term * ring_rows_ + y % ring_rows_) * output_pitch_];
  }

  bool can_finish(int64_t block_start, int64_t last_fine_row) const {
    const int64_t end = block_start * down_y_.step - g_.down_vertical.padding + ring_rows_;
    return last_fine_row + 1 >= std::min(end, g_.fine.height);
  }

  void upsample_strip(int64_t start) {
    const int64_t up = up_y_.factor;
    const int64_t count = std::min<int64_t>(kBlock, ceil_div(g_.fine.height, up) - start);
    for (int64_t term = 0; term < g_.up_vertical.terms; ++term)
      for (int64_t phase = 0; phase < up; ++phase)
        filter_rows(up_y_.filters[term * up + phase], &input_rows_[start], Constant<1>{}, count, g_.input.width,
                    &strip_[phase * strip_pitch_ + term * up_x_.span + up_x_.before], up * strip_pitch_);
  }

  template <class Activate>
  SIMD_HOT void upsample_row(const Vec* row, Activate activate) {
    Vec* const fine = &line_[down_x_.before];
    with_factor(up_x_.factor, [&](auto up) {
      const int64_t count = ceil_div(g_.fine.width, up);
      for (int64_t phase = 0; phase < up; ++phase)
        filter_line(up_x_.filters[phase], row, Constant<1>{}, count, [=](int64_t i, Vec value) {
          fine[i * up + phase] = activate(i * up + phase, value);
        });
    });
  }

  SIMD_HOT void downsample_row(int64_t y) {
    with_factor(down_x_.factor, [&](auto down) {
      for (int64_t term = 0; term < g_.down_horizontal.terms; ++term)
        filter_line(down_x_.filters[term], line_.data(), down, g_.output.width,
                    [out = ring_row(y, term)](int64_t x, Vec value) { out[x] = value; });
    });
  }

  // Most layers resample by 2, which is worth code of its own.
  template <class Body>
  static SIMD_INLINE void with_factor(int64_t factor, Body body) {
    factor == 2 ? body(Constant<2>{}) : body(factor);
  }

  const Geometry g_;
  const Axis up_y_, up_x_, down_x_, down_y_;
  const int64_t input_pitch_, strip_pitch_, output_pitch_, ring_rows_;
  std::vector<Vec> zeros_, input_, strip_, line_, ring_, output_;
  std::vector<const Vec*> input_rows_, fine_rows_;  // rows outside the plane point at zeros_
};

}  // namespace polyphase
