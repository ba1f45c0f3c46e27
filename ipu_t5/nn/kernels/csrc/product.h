// The product of two float32 matrices in any layout, for training, whose weights change too often to keep packed.
//
// The right matrix is copied into panels, a block at a time, and the left one's rows run past each block in tiles.

// The right matrix's block is DEPTH by WIDTH. HEIGHT rows of a transposed left matrix are copied at once.
enum { DEPTH = 512, WIDTH = 512, HEIGHT = 96, TILE_STRIDE = TILE_ROWS * (DEPTH + 8) };
enum { SMALL_WIDTH = 64 };  // A product no wider than this doesn't repay that copy.
_Static_assert(DEPTH * WIDTH + HEIGHT / TILE_ROWS * TILE_STRIDE <= PRODUCT_SCRATCH, "The scratch space is too small.");

// [rows, columns] -> [panels, rows, PANEL], padded with zeros.
static void pack_panels(View b, float *restrict to) {
    int64_t whole = b.columns / PANEL * PANEL;
    for (int64_t k = 0; k < b.rows && b.column_stride == 1; k++) {
        for (int64_t j = 0; j < whole; j += PANEL) {
            prefetch_at(b, k + 4, j);
            memcpy(to + j * b.rows + k * PANEL, at(b, k, j), PANEL * sizeof(float));
        }
    }
    for (int64_t j = 0; j < whole && b.column_stride != 1; j += LANES) {
        float *panel = to + j / PANEL * PANEL * b.rows + j % PANEL;
        for (int64_t k = 0; k < b.rows; k++) {
            prefetch_at(b, k, j + LANES + k % LANES);
            Floats x;
            UNROLLED for (int lane = 0; lane < LANES; lane++) x[lane] = *at(b, k, j + lane);
            store(panel + k * PANEL, x);
        }
    }
    for (int64_t k = 0; k < b.rows && whole < b.columns; k++)
        for (int64_t j = whole; j < whole + PANEL; j++)
            to[whole * b.rows + k * PANEL + j - whole] = j < b.columns ? *at(b, k, j) : 0;
}

// Copies at most HEIGHT rows of a matrix whose columns are contiguous. [rows, columns] -> [tiles, columns, TILE_ROWS]
static void pack_tiles(View a, float *restrict tiles) {
    for (int64_t k = 0; k < a.columns; k++) {
        UNROLLED for (int r = 0; r <= HEIGHT; r += CACHE_LINE / sizeof(float)) prefetch_at(a, r, k + 8);
        const float *from = at(a, 0, k);
        float *to = tiles + k * TILE_ROWS;
        if (a.rows < HEIGHT) {
            for (int r = 0; r < a.rows; r++) to[r / TILE_ROWS * TILE_STRIDE + r % TILE_ROWS] = from[r];
            continue;
        }
        UNROLLED for (int tile = 0; tile < HEIGHT / TILE_ROWS; tile++)
            memcpy(to + tile * TILE_STRIDE, from + tile * TILE_ROWS, TILE_ROWS * sizeof(float));
    }
}

// At most TILE_ROWS rows of the product. It is stored in `c`, or added to it.
static void multiply_tile(View a, const float *panels, View c, bool add) {
    const float *rows[TILE_ROWS];  // A short tile repeats its last row, and stores it once.
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) rows[r] = at(a, least(r, a.rows - 1), 0);
    for (int64_t j = 0; j < c.columns; j += PANEL) {
        Floats sums[TILE_ROWS][2];
        UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
            sums[r][0] = sums[r][1] = broadcast(0);
            prefetch_at(c, r, j + PANEL - 1);
            // The panels share the fetching of the next tile's rows.
            for (int64_t k = j; k < a.columns && a.column_stride == 1; k += c.columns) prefetch_at(a, TILE_ROWS + r, k);
        }
        _Pragma("GCC unroll 4") for (int64_t k = 0, i = 0; k < a.columns; k++, i += a.column_stride, panels += PANEL) {
            Floats left = load(panels), right = load(panels + LANES);
            UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
                Floats input = broadcast(rows[r][i]);
                sums[r][0] += left * input;
                sums[r][1] += right * input;
            }
        }
        if (j + PANEL <= c.columns) {
            UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
                if (r >= a.rows) break;
                float *to = at(c, r, j);
                store(to, add ? load(to) + sums[r][0] : sums[r][0]);
                store(to + LANES, add ? load(to + LANES) + sums[r][1] : sums[r][1]);
            }
            continue;
        }
        float edge[TILE_ROWS][PANEL];
        UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
            store(edge[r], sums[r][0]);
            store(edge[r] + LANES, sums[r][1]);
        }
        for (int r = 0; r < a.rows; r++)
            for (int64_t i = j; i < c.columns; i++) *at(c, r, i) = add ? *at(c, r, i) + edge[r][i - j] : edge[r][i - j];
    }
}

// `a @ b`, stored in `c` or added to it. The rows of `c` are contiguous, and `a` has at least one column.
static void multiply(View a, View b, View c, bool add, float *scratch) {
    float *tiles = scratch + DEPTH * WIDTH;
    bool is_transposed = a.column_stride != 1 && a.row_stride == 1;
    int64_t blocks = (a.columns + DEPTH - 1) / DEPTH;
    for (int64_t j = 0; j < c.columns; j += WIDTH) {
        int64_t width = least(WIDTH, c.columns - j);
        for (int64_t block = 0; block < blocks; block++) {
            int64_t k = a.columns * block / blocks, depth = a.columns * (block + 1) / blocks - k;
            pack_panels(part(b, k, depth, j, width), scratch);
            for (int64_t i = 0; i < c.rows; i += TILE_ROWS) {
                View left = part(a, i, least(TILE_ROWS, c.rows - i), k, depth);
                if (is_transposed && width > SMALL_WIDTH) {
                    if (i % HEIGHT == 0) pack_tiles(part(a, i, least(HEIGHT, c.rows - i), k, depth), tiles);
                    left = (View){tiles + i % HEIGHT / TILE_ROWS * TILE_STRIDE, left.rows, depth, 1, TILE_ROWS};
                }
                multiply_tile(left, scratch, part(c, i, left.rows, j, width), add || block);
            }
        }
    }
}

// Views: a, b, c. Numbers: whether to add to `c`, and the tasks across `c`. The tasks divide it as a grid.
static void product_task(const Job *job, int task, float *scratch) {
    View a = job->views[0], b = job->views[1], c = job->views[2];
    int across = job->numbers[1], down = job->tasks / across;
    int64_t rows = rounded_up((c.rows + down - 1) / down, TILE_ROWS), row = task / across * rows;
    int64_t columns = rounded_up((c.columns + across - 1) / across, PANEL), column = task % across * columns;
    if (row >= c.rows || column >= c.columns) return;
    rows = least(rows, c.rows - row);
    columns = least(columns, c.columns - column);
    multiply(part(a, row, rows, 0, a.columns), part(b, 0, b.rows, column, columns), part(c, row, rows, column, columns),
             job->numbers[0], scratch);
}
