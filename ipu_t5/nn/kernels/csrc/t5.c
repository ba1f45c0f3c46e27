// A whole pass through T5's encoder or decoder, and training's kernels, divided among threads.
// These are the functions that Python calls.
//
// The threads are OpenMP's, and so the same ones that torch uses. Every thread runs each function below, and takes its
// share of each loop. A loop ends when all have finished it.

#include "t5.h"

#include <omp.h>
#include <stdlib.h>
#include <string.h>

// The inputs of a product that stay in a core's second cache while the weights stream past.
#define BLOCK_BYTES (192 * 1024)
// Above this share of active inputs, the dense product is the faster.
#define MAX_ACTIVE_SHARE 0.2

// A pass and its working memory.
typedef struct {
    const Kernels *kernels;
    const Stack *stack;
    const Pass *pass;
    float *residual;   // [tokens, residual_stride]
    float *projected;  // [tokens, projected_stride]: the result of any product that isn't added to the residual
    Rows x;            // The input of the next product.
    float *scores;     // [threads, QUERY_BLOCK, score_stride]
    size_t residual_stride, projected_stride, score_stride;
} State;

// One layer's keys and values, [2, heads, page, d_kv] from each page's start on, and the slots that spans refer to.
typedef struct {
    float *entries;
    size_t page;
    const int32_t *slots;
} LayerCache;

static size_t larger(size_t a, size_t b) { return a > b ? a : b; }

static void *allocate(size_t count, size_t size) { return aligned_alloc(64, (count * size + 63) / 64 * 64); }

static void release(State *s) {
    void *blocks[] = {s->residual, s->projected, s->x.values,        s->x.quantized,
                      s->x.scales, s->x.active,  s->x.active_counts, s->scores};
    for (size_t i = 0; i < sizeof blocks / sizeof *blocks; i++) free(blocks[i]);
}

// Returns false if memory has run out. Either way, `release` must follow.
static bool start(State *s, const Kernels *kernels, const Stack *stack, const Pass *pass) {
    size_t count = pass->count, most_keys = 0, d_attention = (size_t)stack->heads * stack->d_kv;
    for (size_t t = 0; t < count; t++)
        most_keys = larger(most_keys, larger(pass->tokens[t].self.count, pass->tokens[t].cross.count));
    *s = (State){.kernels = kernels, .stack = stack, .pass = pass};
    // Rows whose distance is a power of two would compete for the same few lines of the cache.
    s->residual_stride = padded(stack->d_model) + 16;
    s->projected_stride = larger(padded(3 * d_attention), padded(stack->blocks->wi.d_out)) + 16;
    s->x.stride = padded(larger(larger(stack->d_model, stack->d_ff), d_attention)) + 32;
    s->score_stride = padded(most_keys) + 16;
    return (s->residual = allocate(count * s->residual_stride, sizeof(float))) &&
           (s->projected = allocate(count * s->projected_stride, sizeof(float))) &&
           (s->x.values = allocate(count * s->x.stride, sizeof(float))) &&
           (s->x.quantized = allocate(count * s->x.stride, sizeof(int16_t))) &&
           (s->x.scales = allocate(count * (s->x.stride / GROUP), sizeof(float))) &&
           (s->x.active = allocate(count * s->x.stride, sizeof(int32_t))) &&
           (s->x.active_counts = allocate(count, sizeof(int32_t))) &&
           (s->scores = allocate(pass->threads * QUERY_BLOCK * s->score_stride, sizeof(float)));
}

static float *input_row(const State *s, int row) { return s->x.values + row * s->x.stride; }

// Makes a row of `x`, whose values have been written, ready for a product with `matrix`.
static void prepare(const State *s, int row, const Matrix *matrix) {
    if (matrix->scales) s->kernels->quantize(&s->x, row, matrix->d_in);
}

// Puts the layer norm of `count` tokens in `x`, for a product with `matrix`. With no `tokens`, they are the first.
static void normalize(const State *s, const float *weight, const Matrix *matrix, const int32_t *tokens, int count) {
#pragma omp for schedule(static)
    for (int row = 0; row < count; row++) {
        const float *residual = s->residual + (tokens ? tokens[row] : row) * s->residual_stride;
        s->kernels->rms_norm(residual, weight, s->stack->epsilon, s->stack->d_model, input_row(s, row));
        prepare(s, row, matrix);
    }
}

// `x @ matrix.T`, for `count` rows, stored in `out` or added to it. It writes the padded width.
static void multiply(const State *s, const Matrix *matrix, int count, float *out, size_t stride, bool add) {
    size_t row_bytes = matrix->d_in * (matrix->scales ? sizeof(int16_t) : sizeof(float));
    int most = larger(48, BLOCK_BYTES / row_bytes), blocks = (count + most - 1) / most;
    int panels = padded(matrix->d_out) / s->kernels->panel;
    for (int block = 0; block < blocks; block++) {
        int row = (size_t)count * block / blocks, end = (size_t)count * (block + 1) / blocks;
#pragma omp for schedule(static) nowait
        for (int panel = 0; panel < panels; panel++)
            s->kernels->product(&s->x, row, end - row, matrix, panel, out, stride, add);
    }
#pragma omp barrier
}

static void project(const State *s, const Matrix *matrix) {
    multiply(s, matrix, s->pass->count, s->projected, s->projected_stride, false);
}

static void add_to_residual(const State *s, const Matrix *matrix) {
    multiply(s, matrix, s->pass->count, s->residual, s->residual_stride, true);
}

static LayerCache layer_cache(const Stack *decoder, const Pass *pass, int layer) {
    size_t size = (size_t)2 * decoder->heads * pass->page * decoder->d_kv;
    return (LayerCache){pass->cache + layer * size, pass->page, pass->slots};
}

// Stores each token's keys and values, which are in `projected` from `column` on, at its position in one of its spans.
static void store_keys_and_values(const State *s, size_t column, LayerCache cache, bool is_cross) {
    size_t d_kv = s->stack->d_kv;
#pragma omp for schedule(static)
    for (int plane = 0; plane < 2 * s->stack->heads; plane++) {
        for (int t = 0; t < s->pass->count; t++) {
            const Token *token = s->pass->tokens + t;
            size_t slot = cache.slots[(is_cross ? token->cross : token->self).start + token->position];
            const float *from = s->projected + t * s->projected_stride + column + plane * d_kv;
            memcpy(cache.entries + (plane * cache.page + slot) * d_kv, from, d_kv * sizeof(float));
        }
    }
}

// Attends with the queries in `projected`, and adds the result's projection by `out` to the residual.
// Self-attention has a `position_bias`, and cross-attention has none.
static void attend(const State *s, LayerCache cache, const float *position_bias, const Matrix *out) {
    const Stack *stack = s->stack;
    size_t d_kv = stack->d_kv, distances = 2 * stack->max_distance + 1;
    int count = s->pass->count;
    float *scores = s->scores + omp_get_thread_num() * QUERY_BLOCK * s->score_stride;
#pragma omp for collapse(2) schedule(static)
    for (int h = 0; h < stack->heads; h++) {
        for (int first = 0; first < count; first += QUERY_BLOCK) {
            AttentionHead head = {
                .queries = s->projected + h * d_kv,
                .results = s->x.values + h * d_kv,
                .keys = cache.entries + h * cache.page * d_kv,
                .values = cache.entries + (stack->heads + h) * cache.page * d_kv,
                .bias = position_bias ? position_bias + h * distances + stack->max_distance : NULL,
                .slots = cache.slots,
                .tokens = s->pass->tokens,
                .query_stride = s->projected_stride,
                .result_stride = s->x.stride,
                .d_kv = stack->d_kv,
                .max_distance = stack->max_distance,
                .is_cross = !position_bias,
            };
            s->kernels->attend(&head, first, smaller(QUERY_BLOCK, count - first), scores, s->score_stride);
        }
    }
    if (out->scales) {
#pragma omp for schedule(static)
        for (int t = 0; t < count; t++) prepare(s, t, out);
    }
    add_to_residual(s, out);
}

static void self_attention(const State *s, const Block *block, LayerCache cache) {
    normalize(s, block->self_norm, &block->qkv, NULL, s->pass->count);
    project(s, &block->qkv);
    store_keys_and_values(s, block->qkv.d_out / 3, cache, false);
    attend(s, cache, block->position_bias, &block->self_out);
}

static void cross_attention(const State *s, const Block *block, LayerCache cache) {
    normalize(s, block->cross_norm, &block->cross_q, NULL, s->pass->count);
    project(s, &block->cross_q);
    attend(s, cache, NULL, &block->cross_out);
}

// Whether so few of the listed inputs are active that the product with `matrix` should skip the rest.
static bool is_sparse(const State *s, const Matrix *matrix) {
    double active = 0;
    for (int t = 0; t < s->pass->count; t++) active += s->x.active_counts[t];
    return active * (matrix->scales ? 2 : 1) <= MAX_ACTIVE_SHARE * s->pass->count * matrix->d_in;
}

static void feed_forward(const State *s, const Block *block) {
    const Stack *stack = s->stack;
    int count = s->pass->count, width = padded(stack->d_ff);
    bool has_zeros = stack->activation == RELU && !stack->is_gated;  // In T5 1.0, 19 in 20 are.
    normalize(s, block->feed_forward_norm, &block->wi, NULL, count);
    project(s, &block->wi);
#pragma omp for schedule(static)
    for (int t = 0; t < count; t++) {
        const float *hidden = s->projected + t * s->projected_stride;
        s->kernels->activate(hidden, stack->is_gated ? hidden + width : NULL, stack->activation, width, input_row(s, t));
        prepare(s, t, &block->wo);
        if (has_zeros) s->kernels->list_active(&s->x, t, &block->wo);
    }
    if (!has_zeros || !is_sparse(s, &block->wo)) {
        add_to_residual(s, &block->wo);
        return;
    }
    int panels = padded(stack->d_model) / s->kernels->panel;
#pragma omp for collapse(2) schedule(static)
    for (int panel = 0; panel < panels; panel += SPARSE_PANELS)
        for (int t = 0; t < count; t++)
            s->kernels->sparse_product(&s->x, t, &block->wo, panel, s->residual + t * s->residual_stride);
}

static void copy_embeddings(const State *s) {
    size_t d_model = s->stack->d_model;
#pragma omp for schedule(static)
    for (int t = 0; t < s->pass->count; t++) {
        float *residual = s->residual + t * s->residual_stride;
        memcpy(residual, s->pass->embedded + t * d_model, d_model * sizeof(float));
        memset(residual + d_model, 0, (s->residual_stride - d_model) * sizeof(float));
    }
}

// Writes the encoder's output to `memory`, [tokens, d_model], and its keys and values for each of the decoder's layers
// to the cache. The tokens' own spans count from the pass's first token. Returns false if memory has run out.
bool t5_encode(const Kernels *kernels, const Stack *encoder, const Stack *decoder, const Pass *pass, float *memory) {
    State state, *s = &state;
    size_t count = pass->count, d_model = encoder->d_model;
    int32_t *slots = allocate(count, sizeof(int32_t));
    LayerCache own = {allocate(2 * count * encoder->heads * encoder->d_kv, sizeof(float)), count, slots};
    bool has_memory = start(s, kernels, encoder, pass) && slots && own.entries;
    if (has_memory) {
        for (size_t t = 0; t < count; t++) slots[t] = t;
#pragma omp parallel num_threads(pass->threads)
        {
            copy_embeddings(s);
            for (int layer = 0; layer < encoder->depth; layer++) {
                self_attention(s, encoder->blocks + layer, own);
                feed_forward(s, encoder->blocks + layer);
            }
            // Any matrix of this width and precision serves to prepare for.
            normalize(s, encoder->final_norm, &encoder->blocks->qkv, NULL, count);
#pragma omp for schedule(static) nowait
            for (size_t t = 0; t < count; t++) memcpy(memory + t * d_model, input_row(s, t), d_model * sizeof(float));
            for (int layer = 0; layer < decoder->depth && decoder->blocks->cross_norm; layer++) {
                project(s, &decoder->blocks[layer].cross_kv);
                store_keys_and_values(s, 0, layer_cache(decoder, pass, layer), true);
            }
        }
    }
    release(s);
    free(own.entries);
    free(slots);
    return has_memory;
}

// One step of the decoder, which stores the tokens' keys and values, and fills in `output`.
// Returns false if memory has run out.
bool t5_decode(const Kernels *kernels, const Stack *decoder, const Pass *pass, const Output *output) {
    State state, *s = &state;
    size_t width = padded(decoder->head.d_out);
    bool has_memory = start(s, kernels, decoder, pass);
    if (has_memory) {
#pragma omp parallel num_threads(pass->threads)
        {
            copy_embeddings(s);
            for (int layer = 0; layer < decoder->depth; layer++) {
                const Block *block = decoder->blocks + layer;
                self_attention(s, block, layer_cache(decoder, pass, layer));
                if (block->cross_norm) cross_attention(s, block, layer_cache(decoder, pass, layer));
                feed_forward(s, block);
            }
            normalize(s, decoder->final_norm, &decoder->head, output->tokens, output->count);
            multiply(s, &decoder->head, output->count, output->logits, width, false);
#pragma omp for schedule(static) nowait
            for (int row = 0; row < output->count; row++) {
                const float *mean = decoder->head_mean;
                float offset = mean ? kernels->dot(input_row(s, row), mean, decoder->d_model) : 0;
                size_t first = (size_t)row * output->best;
                output->normalizers[row] = kernels->choose(output->logits + row * width, decoder->head.d_out, offset,
                                                           output->best, output->best_ids + first,
                                                           output->best_log_probs + first);
            }
        }
    }
    release(s);
    return has_memory;
}

// Runs the training kernel of this `name`. Each thread has `scratch` floats besides a product's.
// Returns false if memory has run out.
bool t5_run(const Kernels *kernels, const char *name, const View *views, const double *numbers, int tasks,
            size_t scratch, int threads) {
    const NamedTask *kernel = kernels->tasks;
    while (strcmp(kernel->name, name)) kernel++;
    Job job = {views, numbers, tasks};
    size_t stride = PRODUCT_SCRATCH + (scratch + 15) / 16 * 16;
    // OpenMP would end and restart its threads for a team of another size, so it is all of them or one.
    if (tasks == 1) threads = 1;
    float *memory = allocate(threads * stride, sizeof(float));
    if (!memory) return false;
#pragma omp parallel for schedule(guided) num_threads(threads)
    for (int task = 0; task < tasks; task++) kernel->run(&job, task, memory + omp_get_thread_num() * stride);
    free(memory);
    return true;
}

// Whether another library's function says that it is in a parallel region when this one is, and so has the same threads.
bool t5_shares_threads(bool (*is_in_parallel_region)(void), int threads) {
    bool is_shared = false;
#pragma omp parallel num_threads(threads)
#pragma omp master
    is_shared = is_in_parallel_region();
    return is_shared;
}

// The kernels that this processor can run, fastest first. Past the last `index` it returns NULL.
const Kernels *t5_kernels(int index) {
    const Kernels *usable[3];
    int count = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni")) usable[count++] = &avx512_kernels;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) usable[count++] = &avx2_kernels;
#endif
    usable[count++] = &portable_kernels;
    return index < count ? usable[index] : NULL;
}
