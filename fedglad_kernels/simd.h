// What the native kernels share: a vector of floats as wide as the CPU's, and a parallel loop.
#pragma once

#include <dlfcn.h>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include <atomic>
#include <cstdint>
#include <cstring>
#include <thread>
#include <vector>

#define SIMD_INLINE inline __attribute__((always_inline))

namespace simd {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else  // NEON, SSE
constexpr int kLanes = 4;
#endif

// Arithmetic works lane by lane, also with a scalar. Comparing gives a Mask, for `mask ? a : b`.
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Mask = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfBits = uint16_t __attribute__((vector_size(2 * kLanes)));

enum class BFloat16 : uint16_t {};

SIMD_INLINE Vec broadcast(float value) { return value - Vec{}; }

// Both return `a` where it is NaN.
SIMD_INLINE Vec max(Vec a, Vec b) { return b > a ? b : a; }
SIMD_INLINE Vec min(Vec a, Vec b) { return b < a ? b : a; }

// Loads and stores touch the first `lanes` elements, at any alignment. Other lanes load as zero.
template <class Vector>
SIMD_INLINE Vector load_lanes(const void* from, int lanes) {
  if (__builtin_expect(lanes == kLanes, 1)) {
    Vector whole;
    std::memcpy(&whole, from, sizeof whole);
    return whole;
  }
  Vector part{};
  std::memcpy(&part, from, lanes * sizeof part[0]);
  return part;
}

template <class Vector>
SIMD_INLINE void store_lanes(void* to, Vector value, int lanes) {
  if (__builtin_expect(lanes == kLanes, 1)) {
    std::memcpy(to, &value, sizeof value);
  } else {
    Vector part = value;  // a copy, so that `value` can stay in a register
    std::memcpy(to, &part, lanes * sizeof part[0]);
  }
}

SIMD_INLINE Vec load(const float* from, int lanes = kLanes) {
#if defined(__AVX512F__)
  if (lanes != kLanes) return _mm512_maskz_loadu_ps((1 << lanes) - 1, from);
#endif
  return load_lanes<Vec>(from, lanes);
}

SIMD_INLINE void store(float* to, Vec value, int lanes = kLanes) {
#if defined(__AVX512F__)
  if (lanes != kLanes) return _mm512_mask_storeu_ps(to, (1 << lanes) - 1, value);
#endif
  store_lanes(to, value, lanes);
}

SIMD_INLINE Vec load(const BFloat16* from, int lanes = kLanes) {
  return (Vec)(__builtin_convertvector(load_lanes<HalfBits>(from, lanes), Bits) << 16);
}

SIMD_INLINE void store(BFloat16* to, Vec value, int lanes = kLanes) {
  const Bits bits = (Bits)value;
  const Bits nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  const Bits rounded = value == value ? nearest_even : Bits{} + 0x7fc0;
  store_lanes(to, __builtin_convertvector(rounded, HalfBits), lanes);
}

// Calls body(index) for every index below `count`, in any order. `body` must not throw.
//
// A second thread pool would fight PyTorch's, whose idle workers spin. So this borrows the OpenMP
// runtime that the process has already loaded, through the entry point that GNU's, LLVM's and Intel's
// all export, and starts plain threads only where there is none.
template <class Body>
void parallel_for(int64_t count, int threads, Body body) {
  std::atomic<int64_t> next{0};
  auto work = [&] {
    for (int64_t index; (index = next.fetch_add(1, std::memory_order_relaxed)) < count;) body(index);
  };
  if (threads <= 1 || count <= 1) return work();

  using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
  static const auto openmp = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  if (openmp) return openmp([](void* task) { (*static_cast<decltype(work)*>(task))(); }, &work, threads, 0);

  std::vector<std::thread> workers;
  for (int started = 1; started < threads && started < count; ++started) workers.emplace_back(work);
  work();
  for (auto& worker : workers) worker.join();
}

}  // namespace simd
