// The filtered leaky ReLU on channels-last maps: y = out_scale · down(clamp(lrelu(up(x·scale + bias)))).
//
// The backward pass is the same resampling with the two filters exchanged and mirrored, and with the
// activation replaced by its recorded slopes. One thread computes a whole plane, sums included, so
// results do not depend on the number of threads.

#include <deque>

#include "plane.h"

namespace {

SIMD_HOT void forward(const Plane& plane, Resampler& resampler) {
  const Pass& pass = *plane.call.pass;
  const Record record = plane.record();
  unsigned unsafe = 0;
  plane.fill(resampler, [&unsafe, scale = plane.scale, bias = plane.bias, safe = pass.safe_input](Vec value) {
    value = value * scale + bias;
    unsafe |= unsigned(greater(abs(value), broadcast(safe)));
    return value;
  });
  record.may_clamp() = LaneBits(unsafe);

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
  auto finish = [&](int64_t y, const Vec* row) { plane.write(y, row, plane.out_scale); };
  unsafe ? resampler.run(clamping, finish) : resampler.run(leaky, finish);
}

// The gradient of out_scale is <dy, y / out_scale>. Away from the clamp the operation is homogeneous in
// z = x·scale + bias, so this equals <dz, z> plus the share of the clamped values, and y need not be kept.
SIMD_HOT void backward(const Plane& plane, Resampler& resampler) {
  const Call& call = plane.call;
  const Size size = call.pass->geometry.output;
  const Record record = plane.record();
  plane.fill(resampler, [](Vec value) { return value; });

  const Vec slope = broadcast(call.pass->slope), limit = broadcast(call.pass->clamp);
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
    plane.along_row(call.x, size, y, [&](int64_t x, auto* pixel, int lanes) {
      row_sum += row[x];
      row_sum_with_x += row[x] * load(pixel, lanes);
    });
    sum += row_sum;
    sum_with_x += row_sum_with_x;
    plane.write(y, row, plane.scale * plane.out_scale);
  };
  if (plane.mixer && !call.weight)  // the styles that begin a chain
    for (int64_t y = 0; y < size.height; ++y) finish(y, resampler.input_row(y));
  else
    record.may_clamp() == LaneBits{} ? resampler.run(leaky, finish) : resampler.run(clamping, finish);

  const Vec gradients[] = {sum_with_x * plane.out_scale, sum * plane.out_scale,
                           sum_with_x * plane.scale + sum * plane.bias + clamped_share};
  for (int i = 0; i < 3; ++i)
    store(call.gradients + i * call.batch * call.channels + plane.index(), gradients[i], plane.lanes);
}

// Threads share the planes of a single step.
void run_planes(const Call& call, int64_t worker, int64_t workers) {
  const int64_t groups = call.groups(), planes = call.batch * groups;
  Resampler resampler(call.pass->geometry);
  for (int64_t i = planes * worker / workers; i < planes * (worker + 1) / workers; ++i)
    (call.gradients ? backward : forward)(Plane(call, i / groups, i % groups * kLanes), resampler);
}

// Threads share the images of a chain, and take each through all its steps in cache.
// The first step only applies styles, which the forward pass folds into the first convolution.
void run_chain(const Call* calls, int count, int64_t worker, int64_t workers) {
  std::deque<Resampler> resamplers;
  int64_t largest = 0;
  for (int i = 0; i < count; ++i) {
    resamplers.emplace_back(calls[i].pass->geometry);
    largest = std::max(largest, calls[i].pass->geometry.output.area() * calls[i].groups());
  }
  std::vector<Vec> input(largest), output(largest);
  const bool back = calls->gradients;
  for (int64_t image = calls->batch * worker / workers; image < calls->batch * (worker + 1) / workers; ++image)
    for (int i = back ? 0 : 1; i < count; ++i, input.swap(output))
      for (int64_t channel = 0; channel < calls[i].channels; channel += kLanes) {
        Plane plane(calls[i], image, channel);
        Mixer mixer{(float*)input.data(), i ? calls[i - 1].channels : 0, {}};
        for (int64_t k = 0; k < mixer.inputs; ++k)
          for (int lane = 0; lane < plane.lanes; ++lane)
            mixer.weights[k][lane] = back ? calls[i - 1].weight[k * calls[i].channels + channel + lane]
                                          : calls[i].weight[(channel + lane) * mixer.inputs + k];
        if (!back && i == 1) {
          mixer.image = (float*)calls->x + image * calls->pass->geometry.input.area() * mixer.inputs;
          for (int64_t k = 0; k < mixer.inputs; ++k) mixer.weights[k] *= calls->scale[image * mixer.inputs + k];
        }
        plane.mixer = i ? &mixer : nullptr;
        plane.scratch = (float*)output.data();
        (back ? backward : forward)(plane, resamplers[i]);
      }
}

}  // namespace

extern "C" {

int64_t record_bytes(const Call* call) {
  return call->batch * call->groups() * Record(call->pass->geometry).size() * sizeof(LaneBits);
}

// The calls are in the order in which they run. Returns false if memory ran out.
int run(const Call* calls, int count, int threads) {
  const int64_t workers = std::min<int64_t>(threads, calls->batch * (count > 1 ? 1 : calls->groups()));
  std::atomic<bool> complete{true};
  parallel_for(workers, threads, [&](int64_t worker) {
    try {
      count > 1 ? run_chain(calls, count, worker, workers) : run_planes(*calls, worker, workers);
    } catch (const std::exception&) {
      complete = false;
    }
  });
  return complete;
}
}
