// The kernels for x86 processors with AVX2 and FMA.

#include "t5.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#define KERNELS avx2_kernels
#define NAME "avx2"
#define LANES 8
#define TILE_ROWS 6
#include "vectors.h"

INLINE Ints widen(const int8_t *bytes) { return (Ints)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)bytes)); }

INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
    sums += (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    __asm__("" : "+x"(sums));  // Otherwise GCC takes a tile's products before its sums, and runs out of registers.
    return sums;
}

INLINE float sum_lanes(Floats x) {
    __m128 half = _mm256_castps256_ps128((__m256)x) + _mm256_extractf128_ps((__m256)x, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}

#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
