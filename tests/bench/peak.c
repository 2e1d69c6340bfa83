/* Prints the GFLOP/s of fp32 multiply-adds on registers alone, over all OpenMP threads: what no kernel can pass.
 * It is compiled for the processor that builds it. */
#include "kernels/cpu/vector.h"

#include <omp.h>
#include <stdio.h>

enum { SUMS = 12 /* enough to hide the latency */, STEPS = 10000000, ROUNDS = 9 };

static float spin(float factor) {
    ms_vector sums[SUMS], x = (ms_vector){0} + factor;
#pragma GCC unroll 12
    for (int i = 0; i < SUMS; i++)
        sums[i] = x * (float)i;
    for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 12
        for (int i = 0; i < SUMS; i++)
            sums[i] = sums[i] * x + x;
    }
#pragma GCC unroll 12
    for (int i = 0; i < SUMS; i++)
        x += sums[i];
    return ms_add_lanes(x);
}

int main(void) {
    static volatile float factor = 0.5f;
    double best = INFINITY;
    float total = 0;
    for (int round = 0; round < ROUNDS; round++) {
        double start = omp_get_wtime();
#pragma omp parallel reduction(+ : total)
        total += spin(factor);
        best = fmin(best, omp_get_wtime() - start);
    }
    printf("%.1f\n", 2e-9 * MS_LANES * SUMS * STEPS * omp_get_max_threads() / best);
    return !(total > 0);
}
