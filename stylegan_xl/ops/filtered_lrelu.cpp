// The filtered leaky ReLU on channels-last maps: y = out_scale · down(clamp(lrelu(up(x·scale + bias)))).
//
// The backward pass is the same resampling with the two filters exchanged and mirrored, and with the
// activation replaced by its recorded slopes. One thread computes a whole plane, sums included, so
// results do not depend on the number of threads.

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
  int64_t batch, channels, bfloat16, threads;
  const void* source;                     // x, or the gradient of y
  void* target;                           // y, or the gradient of x
  const void* x;                          // backward only
  const float *scale, *bias, *out_scale;  // each may be null
  LaneBits* records;                      // null when no backward pass will follow
  float* gradients;                       // backward only: [scale, bias, out_scale][batch][channels]
};

namespace {

constexpr int kPixelsAhead = 16;

// What the forward pass notes about a plane. Few planes come near the clamp; the others skip its bits.
struct Record {
  LaneBits* data;
  int64_t rows, pitch;

  explicit Record(const Geometry& g, LaneBits* data = nullptr)
      : data(data),
        rows(g.fine.height),
        pitch(g.fine.width + kBlock * std::max(g.up_horizontal.factor, g.down_horizontal.factor)) {}
  int64_t size() const { return 1 + 2 * rows * pitch; }
  LaneBits& may_clamp() const { return data[0]; }
  LaneBits* positive(int64_t y) const { return data + 1 + y * pitch; }
  LaneBits* clamped(int64_t y) const { return positive(rows + y); }
};

// Up to kLanes channels of one image.
struct Plane {
  const Call& call;
  int64_t image, channel;
  int lanes;
  Vec scale, bias, out_scale;

  Plane(const Call& call, int64_t image, int64_t channel)
      : call(call),
        image(image),
        channel(channel),
        lanes(std::min<int64_t>(kLanes, call.channels - channel)) {
    scale = call.scale ? load(call.scale + index(), lanes) : broadcast(1);
    bias = call.bias ? load(call.bias + channel, lanes) : Vec{};
    out_scale = call.out_scale ? load(call.out_scale + index(), lanes) : broadcast(1);
  }

  int64_t index() const { return image * call.channels + channel; }

  // Calls visit(x, value) along row y of a tensor.
  template <class Visit>
  SIMD_INLINE void read(const void* tensor, Size size, int64_t y, Visit visit) const {
    along_row(tensor, size, y, [&](int64_t x, auto* pixel, int lanes) { visit(x, load(pixel, lanes)); });
  }

  void write(Size size, int64_t y, const Vec* row, Vec factor) const {
    along_row(call.target, size, y,
              [&](int64_t x, auto* pixel, int lanes) { store(pixel, row[x] * factor, lanes); });
  }

 private:
  template <class Visit>
  SIMD_INLINE void along_row(const void* tensor, Size size, int64_t y, Visit visit) const {
    const int64_t stride = call.channels, start = (image * size.height + y) * size.width * stride + channel;
    auto walk = [&](auto* pixel, int lanes) __attribute__((always_inline)) {
      for (int64_t x = 0; x < size.width; ++x, pixel += stride) {
        // With many channels each pixel has a page of its own, where hardware prefetchers give up.
        __builtin_prefetch((void*)(uintptr_t(pixel) + kPixelsAhead * stride * sizeof *pixel), 0, 2);
        visit(x, pixel, lanes);
      }
    };
    if (call.bfloat16)
      walk((BFloat16*)tensor + start, lanes);
    else if (lanes == kLanes)
      walk((float*)tensor + start, kLanes);
    else
      walk((float*)tensor + start, lanes);
  }
};

void forward(const Pass& pass, const Plane& plane, Record record, Resampler& resampler) {
  const Geometry& g = pass.geometry;
  Vec largest{};
  for (int64_t y = 0; y < g.input.height; ++y)
    plane.read(plane.call.source, g.input, y, [&, row = resampler.input_row(y)](int64_t x, Vec value) {
      row[x] = value = value * plane.scale + plane.bias;
      largest = max(largest, abs(value));
    });
  record.may_clamp() = greater(largest, broadcast(pass.safe_input));

  const Vec slope = broadcast(pass.slope), limit = broadcast(pass.clamp);
  auto leaky = [=](int64_t y) {
    return [=, positive = record.positive(y)](int64_t x, Vec value) {
      return select(positive[x] = greater(value, Vec{}), value, value * slope);
    };
  };
  auto clamping = [=](int64_t y) {
    return [=, activate = leaky(y), clamped = record.clamped(y)](int64_t x, Vec value) {
      value = activate(x, value);
      clamped[x] = greater(abs(value), limit);
      return max(min(value, limit), -limit);
    };
  };
  auto finish = [&](int64_t y, const Vec* row) { plane.write(g.output, y, row, plane.out_scale); };
  record.may_clamp() == LaneBits{} ? resampler.run(leaky, finish) : resampler.run(clamping, finish);
}

// The gradient of out_scale is <dy, y / out_scale>. Away from the clamp the operation is homogeneous in
// z = x·scale + bias, so this equals <dz, z> plus the share of the clamped values, and y need not be kept.
void backward(const Pass& pass, const Plane& plane, Record record, Resampler& resampler) {
  const Geometry& g = pass.geometry;
  const Call& call = plane.call;
  for (int64_t y = 0; y < g.input.height; ++y)
    plane.read(call.source, g.input, y,
               [row = resampler.input_row(y)](int64_t x, Vec value) { row[x] = value; });

  const Vec slope = broadcast(pass.slope), limit = broadcast(pass.clamp);
  Vec sum{}, sum_with_x{}, clamped_share{};
  auto leaky = [=](int64_t y) {
    return [=, positive = record.positive(y)](int64_t x, Vec value) {
      return select(positive[x], value, value * slope);
    };
  };
  auto clamping = [&](int64_t y) {
    return [&, positive = record.positive(y), clamped = record.clamped(y)](int64_t x, Vec value) {
      clamped_share += select(clamped[x], value * select(positive[x], limit, -limit), Vec{});
      return select(clamped[x], Vec{}, select(positive[x], value, value * slope));
    };
  };
  auto finish = [&](int64_t y, const Vec* row) {
    Vec row_sum{}, row_sum_with_x{};  // summing by rows loses fewer digits
    plane.read(call.x, g.output, y, [&](int64_t x, Vec value) {
      row_sum += row[x];
      row_sum_with_x += row[x] * value;
    });
    sum += row_sum;
    sum_with_x += row_sum_with_x;
    plane.write(g.output, y, row, plane.scale * plane.out_scale);
  };
  record.may_clamp() == LaneBits{} ? resampler.run(leaky, finish) : resampler.run(clamping, finish);

  const Vec gradients[] = {sum_with_x * plane.out_scale, sum * plane.out_scale,
                           sum_with_x * plane.scale + sum * plane.bias + clamped_share};
  for (int i = 0; i < 3; ++i)
    store(call.gradients + i * call.batch * call.channels + plane.index(), gradients[i], plane.lanes);
}

// Returns false if memory ran out.
template <class Compute>
bool for_each_plane(const Pass& pass, const Call& call, Compute compute) {
  const int64_t groups = ceil_div(call.channels, kLanes), planes = call.batch * groups;
  const int64_t workers = std::min(call.threads, planes), record_size = Record(pass.geometry).size();
  std::atomic<bool> complete{true};
  parallel_for(workers, call.threads, [&](int64_t worker) {
    try {
      Resampler resampler(pass.geometry);
      std::vector<LaneBits> discarded(call.records ? 0 : record_size);
      for (int64_t i = planes * worker / workers; i < planes * (worker + 1) / workers; ++i) {
        const Record record(pass.geometry, call.records ? call.records + i * record_size : discarded.data());
        compute(pass, Plane(call, i / groups, i % groups * kLanes), record, resampler);
      }
    } catch (const std::exception&) {
      complete = false;
    }
  });
  return complete;
}

}  // namespace

extern "C" {

int64_t record_bytes(const Pass* pass, int64_t batch, int64_t channels) {
  return batch * ceil_div(channels, kLanes) * Record(pass->geometry).size() * sizeof(LaneBits);
}

int run_forward(const Pass* pass, const Call* call) { return for_each_plane(*pass, *call, forward); }
int run_backward(const Pass* pass, const Call* call) { return for_each_plane(*pass, *call, backward); }
}
