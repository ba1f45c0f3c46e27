// The kernels for training, written once for any width of vector. kernels.h includes this.
//
// Each runs one task of a `Job`, on one thread. Its comment lists the job's views and numbers. training.py calls them.
// No sum's order depends on the number of threads.

#include <string.h>

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t rounded_up(int64_t x, int64_t unit) { return (x + unit - 1) / unit * unit; }

INLINE float *at(View v, int64_t row, int64_t column) {
    return (float *)v.data + row * v.row_stride + column * v.column_stride;
}

// The place may lie outside the view.
INLINE void prefetch_at(View v, int64_t row, int64_t column) {
    uintptr_t offset = (row * v.row_stride + column * v.column_stride) * sizeof(float);
    __builtin_prefetch((const void *)((uintptr_t)v.data + offset), 0, 2);
}

INLINE View part(View v, int64_t row, int64_t rows, int64_t column, int64_t columns) {
    return (View){at(v, row, column), rows, columns, v.row_stride, v.column_stride};
}

INLINE View transposed(View v) { return (View){v.data, v.columns, v.rows, v.column_stride, v.row_stride}; }
INLINE View contiguous(float *data, int64_t rows, int64_t columns) { return (View){data, rows, columns, columns, 1}; }
INLINE const int64_t *integers(View v, int64_t row) { return (const int64_t *)v.data + row * v.row_stride; }

// The first `count` numbers, or a whole vector of them. Any other lanes are `rest`.
INLINE Floats load_some(const float *from, int64_t count, float rest) {
    if (count >= LANES) return load(from);
    Floats x = broadcast(rest);
    for (int lane = 0; lane < count; lane++) x[lane] = from[lane];
    return x;
}

INLINE void store_some(float *to, int64_t count, Floats x) {
    if (count >= LANES) return store(to, x);
    for (int lane = 0; lane < count; lane++) to[lane] = x[lane];
}

// The loop over a task's rows of a view, for the kernels that work a row at a time.
#define FOR_EACH_ROW(row, view) \
    for (int64_t row = (view).rows * task / job->tasks, end = (view).rows * (task + 1) / job->tasks; row < end; row++)

#include "product.h"

// ---- Position-wise layers ----

// Views: x, weight [1, width], result, inverse RMS [rows, 1]. Numbers: epsilon.
static void norm_task(const Job *job, int task, float *scratch) {
    const View *v = job->views;
    FOR_EACH_ROW(row, v[0]) {
        const float *restrict x = at(v[0], row, 0), *restrict weight = v[1].data;
        float *restrict result = at(v[2], row, 0);
        float scale = *at(v[3], row, 0) = 1 / sqrtf(dot(x, x, v[0].columns) / v[0].columns + (float)job->numbers[0]);
        for (int64_t i = 0, width = v[0].columns; i < width; i++) result[i] = x[i] * scale * weight[i];
    }
}

// Views: x, weight, the result's gradient, inverse RMS, x's gradient, each task's part of the weight's [tasks, width].
static void norm_backward_task(const Job *job, int task, float *scratch) {
    const View *v = job->views;
    const int64_t width = v[0].columns;
    float *restrict grad_weight = memset(at(v[5], task, 0), 0, width * sizeof(float));
    FOR_EACH_ROW(row, v[0]) {
        const float *restrict x = at(v[0], row, 0), *restrict weight = v[1].data, *restrict gradient = at(v[2], row, 0);
        float *restrict grad_x = at(v[4], row, 0), scale = *at(v[3], row, 0);
        for (int64_t i = 0; i < width; i++) {
            grad_weight[i] += gradient[i] * (x[i] * scale);
            grad_x[i] = gradient[i] * weight[i];
        }
        float along = dot(grad_x, x, width) * scale / width;
        for (int64_t i = 0; i < width; i++) grad_x[i] = (grad_x[i] - x[i] * scale * along) * scale;
    }
}

// An activation that is `x * sigmoid(u)`, and its slope.
INLINE Floats sigmoid_activation(Floats x, Activation activation, Floats *slope) {
    Floats u = activation == SILU ? x : x * (x * x * 0.0713548163f + 1.59576912f);
    Floats u_slope = activation == SILU ? broadcast(1) : x * x * 0.214064449f + 1.59576912f;
    Floats sigmoid = where(u < -40.0f, broadcast(0), 1.0f / (1.0f + exponential(-u)));  // Clear of subnormal numbers.
    *slope = sigmoid + x * sigmoid * (1.0f - sigmoid) * u_slope;
    return x * sigmoid;
}

// Views: x, gate, dropout's masks [examples, width], each row's example [rows, 1], result.
// Numbers: the activation, GELU_TANH or SILU.
static void gate_task(const Job *job, int task, float *scratch) {
    const View *v = job->views;
    const Activation activation = job->numbers[0];
    FOR_EACH_ROW(row, v[0]) {
        const float *x = at(v[0], row, 0), *gate = at(v[1], row, 0), *mask = at(v[2], *integers(v[3], row), 0);
        float *result = at(v[4], row, 0);
        for (int64_t i = 0, left = v[0].columns; left > 0; i += LANES, left -= LANES) {
            Floats slope, y = sigmoid_activation(load_some(x + i, left, 0), activation, &slope);
            store_some(result + i, left, y * load_some(gate + i, left, 0) * load_some(mask + i, left, 0));
        }
    }
}

// Views: the first four of `gate_task`, the result's gradient, x's, the gate's. Numbers: the activation.
static void gate_backward_task(const Job *job, int task, float *scratch) {
    const View *v = job->views;
    const Activation activation = job->numbers[0];
    FOR_EACH_ROW(row, v[0]) {
        const float *x = at(v[0], row, 0), *gate = at(v[1], row, 0), *mask = at(v[2], *integers(v[3], row), 0);
        float *gradient = at(v[4], row, 0), *grad_x = at(v[5], row, 0), *grad_gate = at(v[6], row, 0);
        for (int64_t i = 0, left = v[0].columns; left > 0; i += LANES, left -= LANES) {
            Floats slope, y = sigmoid_activation(load_some(x + i, left, 0), activation, &slope);
            Floats kept = load_some(gradient + i, left, 0) * load_some(mask + i, left, 0);
            store_some(grad_x + i, left, kept * load_some(gate + i, left, 0) * slope);
            store_some(grad_gate + i, left, kept * y);
        }
    }
}

// Views: x, dropout's masks [examples, width], each row's example [rows, 1], a residual to add or none, result.
static void dropout_task(const Job *job, int task, float *scratch) {
    const View *v = job->views;
    const int64_t width = v[0].columns;
    FOR_EACH_ROW(row, v[0]) {
        const float *restrict x = at(v[0], row, 0), *restrict mask = at(v[1], *integers(v[2], row), 0);
        const float *restrict residual = v[3].data ? at(v[3], row, 0) : NULL;
        float *restrict result = at(v[4], row, 0);
        for (int64_t i = 0; i < width && residual; i++) result[i] = residual[i] + x[i] * mask[i];
        for (int64_t i = 0; i < width && !residual; i++) result[i] = x[i] * mask[i];
    }
}

// ---- Attention and the loss ----

INLINE float row_maximum(const float *x, int64_t width) {
    Floats most = broadcast(-INFINITY);
    for (int64_t i = 0; i < width; i += LANES) most = maximum(load_some(x + i, width - i, -INFINITY), most);
    return max_lane(most);
}

// Replaces `x` by `exp(x - shift)`, or by `floor` if that is more. Returns the sum.
INLINE float exponentiate(float *x, int64_t width, float shift, float floor) {
    double sum = 0;  // In float32, thousands of small terms would be lost beside the largest.
    for (int64_t start = 0; start < width; start += GROUP) {
        Floats sums = {0};
        for (int64_t i = start; i < least(start + GROUP, width); i += LANES) {
            Floats y = maximum(broadcast(floor), exponential(load_some(x + i, width - i, -INFINITY) - shift));
            store_some(x + i, width - i, y);
            sums += y;
        }
        sum += sum_lanes(sums);
    }
    return sum;
}

// One head of one example. The views that both of attention's kernels begin with are:
//   queries, keys, values  [tokens, heads * d_kv]
//   spans                  [examples, 5]: first query, queries, first key, keys, and one head's scores before its own
//   weights                [1, all scores]: the softmax's results, for each example [heads, queries, keys]
//   bias                   [heads, 2 * longest - 1], by the key's position less the query's, or none
// Their number is the heads.
typedef struct {
    int64_t index, first_query, first_key, d_kv;
    View weights;  // [queries, keys]
} Head;

INLINE Head head_of(const Job *job, int task) {
    int64_t heads = job->numbers[0], index = task % heads;
    const int64_t *span = integers(job->views[3], task / heads);
    float *weights = at(job->views[4], 0, span[4] * heads + index * span[1] * span[3]);
    return (Head){index, span[0], span[2], job->views[0].columns / heads, contiguous(weights, span[1], span[3])};
}

INLINE View of_queries(View v, Head h) { return part(v, h.first_query, h.weights.rows, h.index * h.d_kv, h.d_kv); }
INLINE View of_keys(View v, Head h) { return part(v, h.first_key, h.weights.columns, h.index * h.d_kv, h.d_kv); }

// Further views: result.
static void attention_task(const Job *job, int task, float *scratch) {
    const View *v = job->views;
    Head h = head_of(job, task);
    const int64_t keys = h.weights.columns;
    multiply(of_queries(v[0], h), transposed(of_keys(v[1], h)), h.weights, false, scratch);
    for (int64_t query = 0; query < h.weights.rows; query++) {
        float *restrict scores = at(h.weights, query, 0);
        const float *restrict bias = v[5].data ? at(v[5], h.index, v[5].columns / 2 - query) : NULL;
        for (int64_t i = 0; i < keys && bias; i++) scores[i] += bias[i];
        float inverse = 1 / exponentiate(scores, keys, row_maximum(scores, keys), 0);
        for (int64_t i = 0; i < keys; i++) scores[i] *= inverse;
    }
    multiply(h.weights, of_keys(v[2], h), of_queries(v[6], h), false, scratch);
}

// The bias is each task's part of its gradient, [tasks, 2 * longest - 1], which starts as zeros, or none.
// Further views: the result's gradient, and those of the queries, keys and values.
// `scratch` has room for one head's scores after the product's space.
static void attention_backward_task(const Job *job, int task, float *scratch) {
    const View *v = job->views;
    Head h = head_of(job, task);
    const int64_t keys = h.weights.columns;
    View gradient = of_queries(v[6], h), grad_scores = contiguous(scratch + PRODUCT_SCRATCH, h.weights.rows, keys);
    multiply(transposed(h.weights), gradient, of_keys(v[9], h), false, scratch);
    multiply(gradient, transposed(of_keys(v[2], h)), grad_scores, false, scratch);
    for (int64_t query = 0; query < h.weights.rows; query++) {
        const float *restrict weights = at(h.weights, query, 0);
        float *restrict row = at(grad_scores, query, 0), mean = dot(weights, row, keys);
        float *restrict grad_bias = v[5].data ? at(v[5], task, v[5].columns / 2 - query) : NULL;
        for (int64_t i = 0; i < keys; i++) row[i] = weights[i] * (row[i] - mean);
        for (int64_t i = 0; i < keys && grad_bias; i++) grad_bias[i] += row[i];
    }
    multiply(grad_scores, of_keys(v[1], h), of_queries(v[7], h), false, scratch);
    multiply(transposed(grad_scores), of_queries(v[0], h), of_keys(v[8], h), false, scratch);
}

// Views: logits, which become their gradient; and targets, weights and weighted losses, each [rows, 1].
// Numbers: z-loss, label smoothing.
static void loss_task(const Job *job, int task, float *scratch) {
    const View *v = job->views;
    const int64_t width = v[0].columns;
    const float z_loss = job->numbers[0], smoothing = job->numbers[1];
    FOR_EACH_ROW(row, v[0]) {
        float *x = at(v[0], row, 0), weight = *at(v[2], row, 0), shift = row_maximum(x, width);
        int64_t target = *integers(v[1], row);
        double total = 0;
        for (int64_t i = 0; i < width && smoothing; i++) total += x[i] - shift;
        float expected = (1 - smoothing) * (x[target] - shift) + smoothing * (float)(total / width);
        // The floor, exp(-50), keeps subnormal numbers, which are very slow, out of the products that follow.
        float sum = exponentiate(x, width, shift, 2e-22f), log_sum = logf(sum), log_z = shift + log_sum;
        *at(v[3], row, 0) = weight * (log_sum - expected + z_loss * log_z * log_z);
        float scale = weight * (1 + 2 * z_loss * log_z) / sum, spread = weight * smoothing / width;
        for (int64_t i = 0; i < width; i++) x[i] = x[i] * scale - spread;
        x[target] -= weight * (1 - smoothing);
    }
}

// ---- Adafactor ----

// Views: x, the sum of each row's squares [rows, 1], each task's part of the columns' [tasks, width].
static void square_sums_task(const Job *job, int task, float *scratch) {
    const View *v = job->views;
    const int64_t width = v[0].columns;
    float *restrict columns = memset(at(v[2], task, 0), 0, width * sizeof(float));
    FOR_EACH_ROW(row, v[0]) {
        const float *restrict x = at(v[0], row, 0);
        for (int64_t i = 0; i < width; i++) columns[i] += x[i] * x[i];
        *at(v[1], row, 0) = dot(x, x, width);
    }
}

// Views: x, a scale for each column [1, width] or none, the L2 norm of each scaled row [rows, 1].
// `scratch` has room for a row.
static void row_norms_task(const Job *job, int task, float *restrict scratch) {
    const View *v = job->views;
    const int64_t width = v[0].columns;
    FOR_EACH_ROW(row, v[0]) {
        const float *restrict x = at(v[0], row, 0), *restrict scales = v[1].data;
        for (int64_t i = 0; i < width && scales; i++) scratch[i] = x[i] * scales[i];
        *at(v[2], row, 0) = sqrtf(scales ? dot(scratch, scratch, width) : dot(x, x, width));
    }
}

// Views: x, a scale for each column [1, width], one for each row [rows, 1], the weights to subtract the scaled x from.
static void subtract_scaled_task(const Job *job, int task, float *scratch) {
    const View *v = job->views;
    FOR_EACH_ROW(row, v[0]) {
        const float *restrict x = at(v[0], row, 0), *restrict scales = v[1].data, scale = *at(v[2], row, 0);
        float *restrict weights = at(v[3], row, 0);
        for (int64_t i = 0, width = v[0].columns; i < width; i++) weights[i] -= x[i] * scales[i] * scale;
    }
}

#define NAMED(name) {#name, name##_task}
static const NamedTask tasks[] = {
    NAMED(product),       NAMED(norm),        NAMED(norm_backward), NAMED(gate),
    NAMED(gate_backward), NAMED(dropout),     NAMED(attention),     NAMED(attention_backward),
    NAMED(loss),          NAMED(square_sums), NAMED(row_norms),     NAMED(subtract_scaled),
    {NULL, NULL},
};
