/* A block's tile of a product in fp32 arithmetic. The factors pass through shared memory, STEP of the depth at a time,
 * and a thread makes OWN x OWN of the tile. */
#ifndef MS_CUDA_FP32_TILE_CUH
#define MS_CUDA_FP32_TILE_CUH

#include "kernels/cuda/kernel.cuh"

namespace ms::fp32_tile {

constexpr int SIDE = 64, STEP = 16, OWN = 4, ACROSS = SIDE / OWN, THREADS = ACROSS * ACROSS;

using Panel = float[STEP][SIDE + OWN]; /* the padding spreads a column over the banks */

/* `left` and `right` are the thread's OWN elements of a row of each panel. */
__device__ inline void add_outer_product(float (&sums)[OWN][OWN], const float *left, const float *right) {
    float x[OWN], y[OWN];
    load(left, x);
    load(right, y);
#pragma unroll
    for (int n = 0; n < OWN * OWN; n++)
        sums[n / OWN][n % OWN] += x[n / OWN] * y[n % OWN];
}

} // namespace ms::fp32_tile
#endif
