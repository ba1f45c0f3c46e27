// The kernels for x86 processors with AVX-512 and VNNI.

#include "t5.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("fma,avx512f,avx512bw,avx512vnni"))), apply_to = function)
#else
#pragma GCC target("fma,avx512f,avx512bw,avx512vnni")
#endif

#define KERNELS avx512_kernels
#define NAME "avx512"
#define LANES 16
#define TILE_ROWS 12
#include "vectors.h"

INLINE Ints widen(const int8_t *bytes) { return (Ints)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)bytes)); }

INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
    return (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}

INLINE float sum_lanes(Floats x) { return _mm512_reduce_add_ps((__m512)x); }

#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
