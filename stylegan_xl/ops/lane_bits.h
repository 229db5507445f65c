// One bit for each lane of a vector: all that the backward pass needs to know about an activation.
#pragma once

#include <type_traits>

#include "simd.h"

namespace simd {

// An enum, because a store through a character type could alias anything, and would force reloads.
enum class LaneBits : std::conditional_t<(kLanes > 8), uint16_t, uint8_t> {};

#if defined(__AVX512F__)

SIMD_INLINE LaneBits greater(Vec a, Vec b) { return LaneBits(_mm512_cmp_ps_mask(a, b, _CMP_GT_OQ)); }
SIMD_INLINE Vec select(LaneBits bits, Vec set, Vec clear) {
  return _mm512_mask_blend_ps(__mmask16(bits), clear, set);
}

#elif defined(__AVX2__)

SIMD_INLINE LaneBits greater(Vec a, Vec b) { return LaneBits(_mm256_movemask_ps((Vec)(a > b))); }
SIMD_INLINE Vec select(LaneBits bits, Vec set, Vec clear) {
  return (Mask{1, 2, 4, 8, 16, 32, 64, 128} & int(bits)) == 0 ? clear : set;
}

#else

SIMD_INLINE LaneBits greater(Vec a, Vec b) {
  const Mask bits = (a > b) & Mask{1, 2, 4, 8};
  return LaneBits(bits[0] | bits[1] | bits[2] | bits[3]);
}
SIMD_INLINE Vec select(LaneBits bits, Vec set, Vec clear) {
  return (Mask{1, 2, 4, 8} & int(bits)) == 0 ? clear : set;
}

#endif

SIMD_INLINE Vec abs(Vec value) { return (Vec)((Bits)value & 0x7fffffff); }

}  // namespace simd
