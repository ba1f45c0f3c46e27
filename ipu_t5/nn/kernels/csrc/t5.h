// The structures that Python fills in for a pass through a stack, and the kernels that a pass is made of.
// native.py declares the same structures, field for field.
//
// Every sum is taken in one order, whatever else is in the pass and however threads divide it. So a token's result
// doesn't depend on its neighbours, to the bit.

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The inputs that share a scale in int8. Widths are padded with zeros to a multiple of it.
#define GROUP 128
// The panels that the sparse product covers at once. That many fit in a GROUP for every instruction set.
#define SPARSE_PANELS 4
// The queries that attention takes together, so that those of one text read its keys from the cache.
#define QUERY_BLOCK 8

static inline int padded(int width) { return (width + GROUP - 1) / GROUP * GROUP; }
static inline int smaller(int a, int b) { return a < b ? a : b; }

// A matrix, cut into panels of adjacent outputs. A product reads a panel once, from its start to its end.
typedef struct {
    const void *weights;  // float [panels, d_in, panel], or int8 [panels, padded d_in / 2, panel, 2]
    const float *scales;  // [panels, groups, panel] in int8, and otherwise NULL
    int32_t d_in, d_out;
} Matrix;

typedef struct {
    const float *self_norm;      // [d_model], as the other norms are
    const float *position_bias;  // [heads, 2 * max_distance + 1], by the key's position less the query's
    Matrix qkv, self_out;
    const float *cross_norm;  // NULL where there is no cross-attention
    Matrix cross_q, cross_kv, cross_out;
    const float *feed_forward_norm;
    Matrix wi, wo;  // With a gate, `wi` has the activation's inputs and then, from the padded d_ff on, the gate's.
} Block;

typedef enum { RELU, GELU, GELU_TANH, SILU } Activation;

typedef struct {
    const Block *blocks;
    const float *final_norm;
    Matrix head;             // The decoder's alone.
    const float *head_mean;  // [d_model]: a row that was taken from each of the head's, or NULL
    int32_t depth, d_model, d_ff, heads, d_kv, max_distance, activation, is_gated;
    float epsilon;
} Stack;

// A run of `Pass.slots`, which lists the keys that a token sees, in order of position.
typedef struct {
    int32_t start, count;
} Span;

typedef struct {
    int32_t position;
    Span self, cross;  // The encoder has no cross-attention. There, `cross` says where to store its text's keys.
} Token;

typedef struct {
    const float *embedded;  // [count, d_model]
    const Token *tokens;    // [count]
    const int32_t *slots;
    float *cache;  // [pages, decoder layers, 2, heads, page, d_kv]. A slot is the index of its first [d_kv].
    int32_t count, page, threads;
} Pass;

// What the decoder gives for the tokens that need logits.
typedef struct {
    const int32_t *tokens;  // [count]: indices into the pass
    float *logits;          // [count, padded vocabulary]
    float *normalizers;     // [count]: the logarithm of the softmax's denominator
    int32_t *best_ids;      // [count, best], best first, and of equals the first
    float *best_log_probs;  // [count, best]
    int32_t count, best;
} Output;

// The left side of a product. Only the parts that the product needs are filled in.
typedef struct {
    float *values;       // [rows, stride]
    int16_t *quantized;  // [rows, stride]. With 16 bits, T5's few huge features don't drown the rest.
    float *scales;       // [rows, stride / GROUP]
    int32_t *active;     // [rows, stride]: the inputs that aren't zero, or in int8 the pairs of them
    int32_t *active_counts;
    size_t stride;
} Rows;

// One head of one attention layer.
typedef struct {
    const float *queries;  // [tokens, query_stride]
    float *results;        // [tokens, result_stride]
    const float *keys, *values;  // [slots, d_kv]
    const float *bias;           // At a distance of 0, or NULL
    const int32_t *slots;
    const Token *tokens;
    size_t query_stride, result_stride;
    int d_kv, max_distance;
    bool is_cross;
} AttentionHead;

// ---- Training ----

// The floats that a thread needs for a product's copies of its matrices.
#define PRODUCT_SCRATCH (320 * 1024)

// A matrix of float, or of int64 if it holds indices. Strides are in elements. An absent one's data is NULL.
typedef struct {
    void *data;
    int64_t rows, columns, row_stride, column_stride;
} View;

// One call of a training kernel. Its tasks write to different places, and so can run in any order.
typedef struct {
    const View *views;
    const double *numbers;
    int tasks;
} Job;

typedef struct {
    const char *name;
    void (*run)(const Job *job, int task, float *scratch);
} NamedTask;

// The kernels of one instruction set. kernels.h defines and describes them.
typedef struct {
    const char *name;
    int32_t panel;
    void (*rms_norm)(const float *x, const float *weight, float epsilon, int width, float *out);
    void (*activate)(const float *x, const float *gate, Activation activation, int width, float *out);
    void (*quantize)(const Rows *x, int row, int width);
    void (*list_active)(const Rows *x, int row, const Matrix *matrix);
    void (*product)(const Rows *x, int row, int rows, const Matrix *matrix, int panel, float *out, size_t stride, bool add);
    void (*sparse_product)(const Rows *x, int row, const Matrix *matrix, int panel, float *out);
    void (*attend)(const AttentionHead *head, int first, int count, float *scores, size_t stride);
    float (*dot)(const float *a, const float *b, int width);
    float (*choose)(float *logits, int width, float offset, int best, int32_t *ids, float *log_probs);
    const NamedTask *tasks;  // The last has no name.
} Kernels;

extern const Kernels avx512_kernels, avx2_kernels, portable_kernels;
