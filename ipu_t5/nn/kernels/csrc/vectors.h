// Vectors of LANES numbers, in the extension that GCC and Clang share, and the arithmetic that it lacks.

#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Unsigneds __attribute__((vector_size(4 * LANES)));
typedef float UnalignedFloats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Pair __attribute__((may_alias));  // Two adjacent int16.

INLINE Floats load(const float *from) { return *(const UnalignedFloats *)from; }
INLINE void store(float *to, Floats x) { *(UnalignedFloats *)to = x; }
INLINE Floats broadcast(float x) { return x - (Floats){0}; }
INLINE Ints broadcast_pair(const int16_t *pair) { return *(const Pair *)pair + (Ints){0}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats where(Ints mask, Floats a, Floats b) { return (Floats)((mask & (Ints)a) | (~mask & (Ints)b)); }

// The greater in each lane, or `b` if either is NaN.
INLINE Floats maximum(Floats a, Floats b) { return where(a > b, a, b); }

INLINE float max_lane(Floats x) {
    float most = x[0];
    UNROLLED for (int lane = 1; lane < LANES; lane++) most = x[lane] > most ? x[lane] : most;
    return most;
}

// Adding this rounds a float below 2**22 to an integer, which then stands in the sum's lowest bits.
#define ROUNDER 12582912.0f

// exp(x), within 2e-7 of it. Below -60 it is 0, which keeps what follows clear of slow subnormal numbers.
INLINE Floats exponential(Floats x) {
    Ints is_zero = x < -60.0f;
    x = where(x > 80.0f, broadcast(80.0f), x);
    Floats rounded = x * 1.44269504f + ROUNDER, power = rounded - ROUNDER;
    Floats r = x - power * 0.693359375f + power * 2.12194440e-4f;  // x - power * ln 2, in two exact parts
    Floats series = r * (1.0f / 5040) + 1.0f / 720;
    series = (((((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f) * r + 1.0f;
    return where(is_zero, broadcast(0), series * (Floats)(((Unsigneds)rounded + 127) << 23));
}
