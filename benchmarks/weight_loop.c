// The seconds that it takes just to multiply a vector by so many weights: what one token would cost with nothing else.
//
//     weight_loop WEIGHTS BYTES_EACH THREADS

#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { WIDTH = 512, TOKENS = 200, HUGE_PAGE = 2 << 20 };
float floats[WIDTH];
int16_t shorts[WIDTH];

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    long rows = atol(argv[1]) / WIDTH, size = atoi(argv[2]), bytes = (rows * WIDTH * size / HUGE_PAGE + 1) * HUGE_PAGE;
    void *weights = aligned_alloc(HUGE_PAGE, bytes);
    volatile float *out = malloc(rows * sizeof(float));
#ifdef MADV_HUGEPAGE
    madvise(weights, bytes, MADV_HUGEPAGE);
#endif
    memset(weights, 60, bytes);
    for (int i = 0; i < WIDTH; i++) floats[i] = shorts[i] = rand() % 100;
    double start = omp_get_wtime();
    for (int token = 0; token < TOKENS; token++) {
#pragma omp parallel for num_threads(atoi(argv[3]))
        for (long row = 0; row < rows; row++) {
            float sum = 0;
            int32_t exact = 0;
            if (size == 4) for (int i = 0; i < WIDTH; i++) sum += ((float *)weights)[row * WIDTH + i] * floats[i];
            else for (int i = 0; i < WIDTH; i++) exact += ((int8_t *)weights)[row * WIDTH + i] * shorts[i];
            out[row] = sum + exact;
        }
    }
    printf("%g\n", (omp_get_wtime() - start) / TOKENS);
}
