// The kernels, written once for any width of vector. Each runs on one thread.
//
// A file for each instruction set includes this, after vectors.h and its own forms of:
//   widen(bytes)                     2 * LANES int8 -> LANES pairs of int16
//   add_pair_products(sums, a, b)    sums + a.low * b.low + a.high * b.high, in 32 bits
//   sum_lanes(x)

#include <math.h>

#include "t5.h"

#define PANEL (2 * LANES)  // The outputs in a panel. A tile's sums, [TILE_ROWS, PANEL], stay in registers.
#define CACHE_LINE 64
#define KEY_BLOCK 32   // The keys that stay in the first cache while a block of queries reads them.
#define KEYS_AHEAD 8   // How far ahead keys are prefetched.
#define HEAD_WIDTH 64  // Most T5s' d_kv, for which attention's loops are unrolled.

INLINE float dot(const float *a, const float *b, int width) {
    Floats even = {0}, odd = {0};
    int i = 0;
    for (; i + 2 * LANES <= width; i += 2 * LANES) {
        even += load(a + i) * load(b + i);
        odd += load(a + i + LANES) * load(b + i + LANES);
    }
    float sum = sum_lanes(even + odd);
    for (; i < width; i++) sum += a[i] * b[i];
    return sum;
}

static float dot_product(const float *a, const float *b, int width) { return dot(a, b, width); }

// T5's layer norm of one token.
static void rms_norm(const float *x, const float *weight, float epsilon, int width, float *out) {
    float scale = 1 / sqrtf(dot(x, x, width) / width + epsilon);
    for (int i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
}

// The feed-forward layer's activation of one token, times `gate` unless that is NULL. `width` is padded.
static void activate(const float *x, const float *gate, Activation activation, int width, float *out) {
    for (int i = 0; i < width; i += LANES) {
        Floats y = load(x + i);
        switch (activation) {
        case RELU: y = maximum(broadcast(0), y); break;
        case SILU: y /= 1.0f + exponential(-y); break;
        case GELU_TANH: y /= 1.0f + exponential(y * (y * y * -0.0713548163f - 1.59576912f)); break;  // As a sigmoid.
        case GELU:
            for (int lane = 0; lane < LANES; lane++) y[lane] *= 0.5f + 0.5f * erff(y[lane] * 0.707106781f);
        }
        store(out + i, gate ? y * load(gate + i) : y);
    }
}

// ---- Products ----

// Rounds one row of `x` to int16, with a scale for each group, as a product with int8 weights needs it.
static void quantize(const Rows *x, int row, int width) {
    float *values = x->values + row * x->stride;
    int16_t *quantized = x->quantized + row * x->stride;
    for (int i = width; i < padded(width); i++) values[i] = 0;
    for (int group = 0; group * GROUP < width; group++, values += GROUP, quantized += GROUP) {
        Floats most = broadcast(1e-30f), zeros = {0};
        for (int i = 0; i < GROUP; i += LANES) {
            most = maximum((Floats)((Ints)load(values + i) & INT32_MAX), most);
            zeros += load(values + i) * 0.0f;  // NaN unless all are finite, so that a broken model doesn't look sound.
        }
        float scale = max_lane(most) / INT16_MAX, inverse = 1 / scale;
        x->scales[row * (x->stride / GROUP) + group] = scale + sum_lanes(zeros);
        for (int i = 0; i < GROUP; i++) {
            union { float value; uint32_t bits; } rounded = {values[i] * inverse + ROUNDER};
            quantized[i] = (int16_t)rounded.bits;
        }
    }
}

// Lists what isn't zero in one row of `x`, for a sparse product with `matrix`.
static void list_active(const Rows *x, int row, const Matrix *matrix) {
    const Pair *inputs = matrix->scales ? (const Pair *)(x->quantized + row * x->stride)
                                        : (const Pair *)(x->values + row * x->stride);
    int32_t *active = x->active + row * x->stride;
    int count = 0, width = matrix->scales ? padded(matrix->d_in) / 2 : matrix->d_in;
    for (int i = 0; i < width; i++) {
        active[count] = i;
        count += inputs[i] != 0;
    }
    x->active_counts[row] = count;
}

INLINE size_t panel_bytes(const Matrix *matrix) {
    return (size_t)PANEL * (matrix->scales ? (size_t)padded(matrix->d_in) : matrix->d_in * sizeof(float));
}

INLINE const void *panel_weights(const Matrix *matrix, int panel) {
    return (const char *)matrix->weights + panel * panel_bytes(matrix);
}

INLINE const float *panel_scales(const Matrix *matrix, int panel) {
    return matrix->scales + (size_t)panel * (padded(matrix->d_in) / GROUP) * PANEL;
}

// Memory to fetch during a tile, a line at each turn of its loop. It is a number, since it may pass the matrix's end.
typedef struct {
    uintptr_t address, step;
} Prefetch;

INLINE void prefetch(Prefetch *ahead) {
    __builtin_prefetch((const void *)ahead->address, 0, 2);
    ahead->address += ahead->step;
}

INLINE void float_tile(const Rows *x, int row, const int rows, const Matrix *matrix, int panel, Prefetch ahead,
                       Floats sums[TILE_ROWS][2]) {
    const float *weights = panel_weights(matrix, panel), *inputs = x->values + row * x->stride;
    const size_t stride = x->stride;
    _Pragma("GCC unroll 2") for (int i = 0, d_in = matrix->d_in; i < d_in; i++, weights += PANEL) {
        UNROLLED for (int line = 0; line < PANEL * 4; line += CACHE_LINE) prefetch(&ahead);
        Floats left = load(weights), right = load(weights + LANES);
        UNROLLED for (int r = 0; r < rows; r++) {
            Floats input = broadcast(inputs[r * stride + i]);
            sums[r][0] += left * input;
            sums[r][1] += right * input;
        }
    }
}

INLINE void int8_tile(const Rows *x, int row, const int rows, const Matrix *matrix, int panel, Prefetch ahead,
                      Floats sums[TILE_ROWS][2]) {
    const int8_t *weights = panel_weights(matrix, panel);
    const float *scales = panel_scales(matrix, panel);
    const size_t stride = x->stride;
    for (int group = 0; group * GROUP < matrix->d_in; group++, scales += PANEL) {
        const int16_t *inputs = x->quantized + row * stride + group * GROUP;
        Ints exact[TILE_ROWS][2];  // A group's sum is below 2**29.
        UNROLLED for (int r = 0; r < rows; r++) exact[r][0] = exact[r][1] = (Ints){0};
        _Pragma("GCC unroll 1") for (int line = 0; line < GROUP; line += CACHE_LINE / PANEL) {
            prefetch(&ahead);
            UNROLLED for (int i = 0; i < CACHE_LINE / PANEL; i += 2, weights += 2 * PANEL) {
                Ints left = widen(weights), right = widen(weights + PANEL);
                UNROLLED for (int r = 0; r < rows; r++) {
                    Ints input = broadcast_pair(inputs + r * stride + line + i);
                    exact[r][0] = add_pair_products(exact[r][0], left, input);
                    exact[r][1] = add_pair_products(exact[r][1], right, input);
                }
            }
        }
        UNROLLED for (int r = 0; r < rows; r++) {
            float scale = x->scales[(row + r) * (stride / GROUP) + group];
            sums[r][0] += to_floats(exact[r][0]) * (load(scales) * scale);
            sums[r][1] += to_floats(exact[r][1]) * (load(scales + LANES) * scale);
        }
    }
}

// `rows` is a constant at each call, so that the loops over it unroll.
INLINE void tile(const Rows *x, int row, const int rows, const Matrix *matrix, int panel, Prefetch ahead, float *out,
                 size_t stride, bool add) {
    Floats sums[TILE_ROWS][2];
    UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = broadcast(0);
    if (matrix->scales) {
        int8_tile(x, row, rows, matrix, panel, ahead, sums);
    } else {
        float_tile(x, row, rows, matrix, panel, ahead, sums);
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        float *to = out + (row + r) * stride + panel * PANEL;
        store(to, add ? load(to) + sums[r][0] : sums[r][0]);
        store(to + LANES, add ? load(to + LANES) + sums[r][1] : sums[r][1]);
    }
}

// One panel of `x @ matrix.T`, for `rows` rows from `row` on. It is stored in `out`, or added to it.
static void product(const Rows *x, int row, int rows, const Matrix *matrix, int panel, float *out, size_t stride,
                    bool add) {
    int tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
    // The tiles share the fetching of the next panel, so that memory is never idle while they compute.
    size_t step = (CACHE_LINE + tiles - 1) / tiles;
    Prefetch ahead = {(uintptr_t)panel_weights(matrix, panel) + panel_bytes(matrix), step};
    for (; tiles; tiles--, ahead.address += panel_bytes(matrix) / CACHE_LINE * step) {
        int count = (rows + tiles - 1) / tiles;  // Even tiles are faster than full ones and a thin one.
#define TILE_OF(n) case n: tile(x, row, n, matrix, panel, ahead, out, stride, add); break;
        switch (count) {
            TILE_OF(1) TILE_OF(2) TILE_OF(3) TILE_OF(4) TILE_OF(5) TILE_OF(6)
#if TILE_ROWS == 12
            TILE_OF(7) TILE_OF(8) TILE_OF(9) TILE_OF(10) TILE_OF(11) TILE_OF(12)
#endif
        }
        row += count;
        rows -= count;
    }
}

// Adds SPARSE_PANELS panels of one row's product to `out`, reading only the weights of its active inputs.
// Zeros add nothing, so the result is the dense product's.
static void sparse_product(const Rows *x, int row, const Matrix *matrix, int panel, float *out) {
    enum { VECTORS = 2 * SPARSE_PANELS };
    const int32_t *active = x->active + row * x->stride, *end = active + x->active_counts[row];
    const char *weights = panel_weights(matrix, panel);
    const size_t bytes = panel_bytes(matrix);
    Floats sums[VECTORS] = {{0}};
    if (!matrix->scales) {
        for (; active < end; active++) {
            Floats input = broadcast(x->values[row * x->stride + *active]);
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[v] += load((const float *)(weights + v / 2 * bytes) + *active * PANEL + v % 2 * LANES) * input;
        }
    }
    for (int group = 0; matrix->scales && group * GROUP < matrix->d_in; group++) {
        Ints exact[VECTORS] = {{0}};
        for (; active < end && *active < (group + 1) * GROUP / 2; active++) {
            Ints input = broadcast_pair(x->quantized + row * x->stride + 2 * *active);
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                const int8_t *pairs = (const int8_t *)(weights + v / 2 * bytes) + (2 * *active + v % 2) * PANEL;
                exact[v] = add_pair_products(exact[v], widen(pairs), input);
            }
        }
        float scale = x->scales[row * (x->stride / GROUP) + group];
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            const float *scales = panel_scales(matrix, panel + v / 2) + group * PANEL + v % 2 * LANES;
            sums[v] += to_floats(exact[v]) * (load(scales) * scale);
        }
    }
    out += panel * PANEL;
    UNROLLED for (int v = 0; v < VECTORS; v++) store(out + v * LANES, load(out + v * LANES) + sums[v]);
}

// ---- Attention ----

// Replaces `count` scores by their softmax, after a relative position bias unless `bias` is NULL.
INLINE void softmax(float *scores, int count, const float *bias, int position, int max_distance) {
    if (bias) {
        int near = position > max_distance ? position - max_distance : 0, far = smaller(count, position + max_distance);
        for (int i = 0; i < near; i++) scores[i] += bias[-max_distance];
        for (int i = near; i < far; i++) scores[i] += bias[i - position];
        for (int i = far; i < count; i++) scores[i] += bias[max_distance];
    }
    store(scores + count, broadcast(-INFINITY));
    Floats most = load(scores), sums = {0};
    for (int i = LANES; i < count; i += LANES) most = maximum(load(scores + i), most);
    float shift = max_lane(most);
    for (int i = 0; i < count; i += LANES) {
        Floats weights = exponential(load(scores + i) - shift);
        store(scores + i, weights);
        sums += weights;
    }
    float inverse = 1 / sum_lanes(sums);
    for (int i = 0; i < count; i += LANES) store(scores + i, load(scores + i) * inverse);
}

// Adds the values in `count` of `slots` to `result`, each times its weight.
INLINE void add_values(float *result, const float *weights, const float *values, const int32_t *slots, int count,
                       const int d_kv) {
    int d = 0;
    for (; d + HEAD_WIDTH <= d_kv; d += HEAD_WIDTH) {
        Floats sums[HEAD_WIDTH / LANES];
        UNROLLED for (int v = 0; v < HEAD_WIDTH / LANES; v++) sums[v] = load(result + d + v * LANES);
        for (int i = 0; i < count; i++) {
            const float *value = values + (size_t)slots[i] * d_kv + d;
            UNROLLED for (int v = 0; v < HEAD_WIDTH / LANES; v++) sums[v] += load(value + v * LANES) * weights[i];
        }
        UNROLLED for (int v = 0; v < HEAD_WIDTH / LANES; v++) store(result + d + v * LANES, sums[v]);
    }
    for (int i = 0; i < count && d < d_kv; i++)
        for (int j = d; j < d_kv; j++) result[j] += values[(size_t)slots[i] * d_kv + j] * weights[i];
}

INLINE void prefetch_row(const float *row, const int d_kv) {
    for (int d = 0; d < d_kv; d += CACHE_LINE / sizeof(float)) __builtin_prefetch(row + d, 0, 2);
}

INLINE void attend_with_width(const AttentionHead *head, int first, int count, float *scores, size_t stride,
                              const int d_kv) {
    const Token *tokens = head->tokens + first;
    Span spans[QUERY_BLOCK];
    int longest = 0;
    for (int q = 0; q < count; q++) {
        spans[q] = head->is_cross ? tokens[q].cross : tokens[q].self;
        longest = spans[q].count > longest ? spans[q].count : longest;
    }
    for (int start = 0; start < longest; start += KEY_BLOCK) {
        for (int q = 0; q < count; q++) {
            const float *restrict query = head->queries + (first + q) * head->query_stride;
            const int32_t *slots = head->slots + spans[q].start;
            bool is_first_reader = !q || spans[q].start != spans[q - 1].start;
            for (int i = start, end = smaller(start + KEY_BLOCK, spans[q].count); i < end; i++) {
                if (is_first_reader) {  // A page is too short for the processor to prefetch by itself.
                    prefetch_row(head->keys + (size_t)slots[smaller(i + KEYS_AHEAD, spans[q].count - 1)] * d_kv, d_kv);
                    prefetch_row(head->values + (size_t)slots[i] * d_kv, d_kv);
                }
                scores[q * stride + i] = dot(query, head->keys + (size_t)slots[i] * d_kv, d_kv);
            }
        }
    }
    for (int q = 0; q < count; q++) {
        softmax(scores + q * stride, spans[q].count, head->bias, tokens[q].position, head->max_distance);
        for (int d = 0; d < d_kv; d++) head->results[(first + q) * head->result_stride + d] = 0;
    }
    for (int start = 0; start < longest; start += KEY_BLOCK) {
        for (int q = 0; q < count; q++) {
            if (start >= spans[q].count) continue;
            add_values(head->results + (first + q) * head->result_stride, scores + q * stride + start, head->values,
                       head->slots + spans[q].start + start, smaller(KEY_BLOCK, spans[q].count - start), d_kv);
        }
    }
}

// One head's attention for `count` tokens from `first` on, at most QUERY_BLOCK.
// `scores` is scratch space, [QUERY_BLOCK, stride], with a vector to spare after each token's keys.
static void attend(const AttentionHead *head, int first, int count, float *scores, size_t stride) {
    if (head->d_kv == HEAD_WIDTH) {
        attend_with_width(head, first, count, scores, stride, HEAD_WIDTH);
    } else {
        attend_with_width(head, first, count, scores, stride, head->d_kv);
    }
}

// ---- The choice of tokens ----

// Adds `offset` to one token's `logits`, and finds the `best` of them, from 1 to `width`. Returns their normalizer.
static float choose(float *logits, int width, float offset, int best, int32_t *ids, float *log_probs) {
    for (int i = width; i < padded(width); i++) logits[i] = -INFINITY;
    for (int rank = 0; rank < best; rank++) {
        ids[rank] = rank;
        log_probs[rank] = -INFINITY;
    }
    for (int start = 0; start < width; start += GROUP) {
        Floats most = broadcast(-INFINITY);
        for (int i = start; i < start + GROUP; i += LANES) {
            store(logits + i, load(logits + i) + offset);
            most = maximum(load(logits + i), most);
        }
        if (max_lane(most) <= log_probs[best - 1]) continue;
        for (int i = start; i < start + GROUP; i++) {
            if (!(logits[i] > log_probs[best - 1])) continue;
            int rank = best - 1;
            for (; rank && logits[i] > log_probs[rank - 1]; rank--) {
                ids[rank] = ids[rank - 1];
                log_probs[rank] = log_probs[rank - 1];
            }
            ids[rank] = i;
            log_probs[rank] = logits[i];
        }
    }
    float shift = log_probs[0];
    double sum = 0;  // In float32, thousands of small terms would be lost beside the largest.
    for (int start = 0; start < width; start += GROUP) {
        Floats sums = {0};
        for (int i = start; i < start + GROUP; i += LANES) sums += exponential(load(logits + i) - shift);
        sum += sum_lanes(sums);
    }
    float log_sum = (float)log(sum);
    for (int rank = 0; rank < best; rank++) log_probs[rank] = log_probs[rank] - shift - log_sum;
    return shift + log_sum;
}

#include "training.h"

const Kernels KERNELS = {
    NAME, PANEL, rms_norm, activate, quantize, list_active, product, sparse_product, attend, dot_product, choose, tasks,
};
