// Takes a few images at a time through convolution, norm, ReLU and pooling while they are in cache.
//
// A convolution class (Given, Direct, Winograd) has Filters that all threads share, and one instance per
// thread whose forward() and backward() take up to group() images.
#include "activation.h"
#include "direct.h"
#include "winograd.h"

namespace {

// Stands in where PyTorch has convolved already, and x is the result.
struct Given {
  struct Filters {
    Filters(const Call&, bool /* backward */) {}
  };

  static Index group(const Call&) { return 1; }
  Given(const Call& call, const Filters&) : call(call) {}

  void forward(Index image, Index /* count */, Vec* map) { copy(in(call.x, image), Images::maps(map, call)); }
  void backward(Index image, Index /* count */, const Vec* dmap, Vec* /* dfilters */) {
    if (call.dx) copy(Images::maps(dmap, call), in(call.dx, image));
  }
  void flush(Vec* /* dfilters */) {}

  Images in(const float* data, Index image) const {
    return Images::channels_last(data, image, call.pixels(), call.outputs);
  }
  void copy(Images source, Images target) const {
    for (Index slice = 0, pixels = call.pixels(); slice < call.slices(); ++slice) {
      const Plane from = source.plane(0, slice), to = target.plane(0, slice);
      for (Index pixel = 0; pixel < pixels; ++pixel) to.set(pixel, from[pixel]);
    }
  }

  const Call& call;
};

// The parameters' gradients, summed over one shard of the batch.
struct Gradients {
  std::vector<Vec> filters, scale, shift;

  explicit Gradients(const Call& call)
      : filters(call.dweight ? call.filter_size() : 0), scale(call.slices()), shift(call.slices()) {}

  void add(const Gradients& other) {
    for (auto part : {&Gradients::filters, &Gradients::scale, &Gradients::shift})
      for (size_t i = 0; i < (this->*part).size(); ++i) (this->*part)[i] += (other.*part)[i];
  }

  void clear() {
    for (auto* part : {&filters, &scale, &shift}) std::fill(part->begin(), part->end(), Vec{});
  }

  void write(const Call& call, Index image = 0) const {
    const Index first = image * call.outputs;
    if (call.dscale) std::memcpy(call.dscale + first, scale.data(), call.outputs * sizeof(float));
    if (call.dshift) std::memcpy(call.dshift + first, shift.data(), call.outputs * sizeof(float));
    if (!call.dweight) return;
    const Vec* taps = filters.data();
    for (Index input = 0; input < call.inputs; ++input)
      for (Index slice = 0; slice < call.slices(); ++slice, taps += call.taps())
        for (int lane = 0; lane < lanes_in(slice, call.outputs); ++lane) {
          float* into = call.dweight + ((first + slice * kLanes + lane) * call.inputs + input) * call.taps();
          for (Index tap = 0; tap < call.taps(); ++tap) into[tap] = taps[tap][lane];
        }
  }
};

Moments& moments(const Call& call, Index image, Index slice) {
  return reinterpret_cast<Moments*>(call.moments)[image * call.slices() + slice];
}

COMPILED_ONCE void activate(const Call& call, Index first, Index count, const Vec* map) {
  for (Index image = first; image < first + count; ++image)
    for (Index slice = 0; slice < call.slices(); ++slice, map += call.pixels()) {
      moments(call, image, slice) = call.scale ? measure(call, map) : Moments{};
      Activation(call, image, slice, moments(call, image, slice)).forward(map);
    }
}

COMPILED_ONCE void differentiate(const Call& call, Index first, Index count, const Vec* map, Vec* dmap,
                                 Gradients& sums) {
  for (Index image = first; image < first + count; ++image)
    for (Index slice = 0; slice < call.slices(); ++slice, map += call.pixels(), dmap += call.pixels())
      Activation(call, image, slice, moments(call, image, slice))
          .backward(map, dmap, sums.scale[slice], sums.shift[slice]);
}

template <class Convolution>
class Worker {
 public:
  Worker(const Call& call, const typename Convolution::Filters& filters)
      : call_(call),
        convolution_(call, filters),
        group_(Convolution::group(call)),
        maps_(new Vec[call.maps ? 0 : group_ * call.map_size()]),
        dmaps_(new Vec[call.dy ? group_ * call.map_size() : 0]) {}

  void forward(Index begin, Index end) {
    for (Index first = begin; first < end; first += group_) {
      const Index count = std::min(group_, end - first);
      convolution_.forward(first, count, maps(first));
      activate(call_, first, count, maps(first));
    }
  }

  void backward(Index begin, Index end, Gradients& sums) {
    if (!call_.per_image) return add_gradients(begin, end, sums);
    for (Index image = begin; image < end; ++image) {
      sums.clear();
      add_gradients(image, image + 1, sums);
      sums.write(call_, image);
    }
  }

 private:
  void add_gradients(Index begin, Index end, Gradients& sums) {
    for (Index first = begin; first < end; first += group_) {
      const Index count = std::min(group_, end - first);
      if (!call_.maps) convolution_.forward(first, count, maps(first));
      differentiate(call_, first, count, maps(first), dmaps_.get(), sums);
      convolution_.backward(first, count, dmaps_.get(), sums.filters.data());
    }
    if (call_.dweight) convolution_.flush(sums.filters.data());
  }

  Vec* maps(Index first) const { return call_.maps ? call_.maps + first * call_.map_size() : maps_.get(); }

  const Call& call_;
  Convolution convolution_;
  Index group_;
  Buffer maps_, dmaps_;
};

// Shards follow the batch alone and are summed in order, so the number of threads changes no result.
// In backward each has gradients of its own, which must not outweigh its work.
constexpr Index kMaxShards = 16;
constexpr Index kMinShardPixels = 2048;

template <class Convolution>
void run(const Call& call) {
  const bool backward = call.dy != nullptr;
  const Index group = Convolution::group(call);
  const Index least = std::max(ceil_div(call.images, kMaxShards), ceil_div(kMinShardPixels, call.pixels()));
  const Index shard_size = backward ? ceil_div(least, group) * group : group;
  const Index shards = ceil_div(call.images, shard_size), threads = std::min(call.threads, shards);

  // Everything is allocated here, because the threads must not throw.
  const typename Convolution::Filters filters(call, backward);
  std::vector<Gradients> sums(backward ? shards : 0, Gradients(call));
  std::vector<Worker<Convolution>> workers;
  workers.reserve(threads);
  for (Index thread = 0; thread < threads; ++thread) workers.emplace_back(call, filters);

  std::atomic<Index> next{0};
  simd::parallel_for(threads, call.threads, [&](Index thread) {
    for (Index shard; (shard = next++) < shards;) {
      const Index begin = shard * shard_size, end = std::min(begin + shard_size, call.images);
      backward ? workers[thread].backward(begin, end, sums[shard]) : workers[thread].forward(begin, end);
    }
  });
  if (!backward || call.per_image) return;
  for (Index shard = 1; shard < shards; ++shard) sums[0].add(sums[shard]);
  sums[0].write(call);
}

}  // namespace

// Runs backward if the call has a dy, and otherwise forward. Returns 1 if memory ran out, else 0.
extern "C" int conv_block(const Call* call) try {
  switch (call->algorithm) {
    case kGiven: run<Given>(*call); break;
    case kDirect: call->kernel == 3 ? run<Direct<3>>(*call) : run<Direct<5>>(*call); break;
    case kWinograd: call->kernel == 3 ? run<Winograd<3>>(*call) : run<Winograd<5>>(*call); break;
  }
  return 0;
} catch (const std::bad_alloc&) {
  return 1;
}
