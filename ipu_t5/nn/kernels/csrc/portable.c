// The kernels for any processor, in the 128-bit vectors that compilers turn into NEON or SSE2.

#define KERNELS portable_kernels
#define NAME "portable"
#define LANES 4
#define TILE_ROWS 6
#include "vectors.h"

typedef int8_t Bytes __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

INLINE Ints widen(const int8_t *bytes) { return (Ints) __builtin_convertvector(*(const Bytes *)bytes, Shorts); }

INLINE Ints low_halves(Ints pairs) { return (Ints)((Unsigneds)pairs << 16) >> 16; }

INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
    return sums + low_halves(a) * low_halves(b) + (a >> 16) * (b >> 16);
}

INLINE float sum_lanes(Floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }

#include "kernels.h"
