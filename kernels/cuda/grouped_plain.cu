/* Grouped products in fp32 arithmetic. */
#include "kernels/cuda/fp32_tile.cuh"
#include "kernels/cuda/grouped.cuh"

using namespace ms;
using namespace ms::fp32_tile;
using namespace ms::grouped;

namespace {

/* Neighbouring threads read neighbouring elements. */
__device__ inline void fetch(Panel &panel, const Factor &f, ms_dtype dtype, int first, int depth) {
#pragma unroll
    for (int n = threadIdx.x; n < STEP * SIDE; n += THREADS) {
        int i = f.turned ? n % SIDE : n / STEP, k = f.turned ? n / SIDE : n % STEP;
        int64_t at = f.turned ? (int64_t)(first + k) * f.pitch + i : (int64_t)i * f.pitch + first + k;
        panel[k][i] = i < f.size && first + k < depth ? load_float(f.data, dtype, f.start + at) : 0;
    }
}

__global__ void __launch_bounds__(THREADS, 2)
    multiply(const __grid_constant__ Tiling<SIDE> tiling, ms_grouped_kind kind) {
    const Tile tile = tiling.own_tile(kind);
    if (tile.is_empty())
        return;
    Panel &left = dynamic_shared<Panel>()[0], &right = dynamic_shared<Panel>()[1];
    int row = threadIdx.x / ACROSS * OWN, column = threadIdx.x % ACROSS * OWN;
    bool has_work = row < tile.left.size && column < tile.right.size;
    float sums[OWN][OWN] = {};
    for (int first = 0; first < tile.depth; first += STEP) {
        fetch(left, tile.left, tiling.a.dtype, first, tile.depth);
        fetch(right, tile.right, tiling.a.dtype, first, tile.depth);
        __syncthreads();
#pragma unroll
        for (int k = 0; k < STEP && has_work; k++)
            add_outer_product(sums, &left[k][row], &right[k][column]);
        __syncthreads();
    }
#pragma unroll
    for (int n = 0; n < OWN * OWN; n++) {
        int i = row + n / OWN, j = column + n % OWN;
        if (i < tile.left.size && j < tile.right.size)
            store_accumulator(tiling.a.result, tile.start + i * tile.pitch + j, sums[n / OWN][n % OWN]);
    }
}

} // namespace

ms_status ms_cuda_plain_grouped(ms_cuda *d, const ms_grouped_args *a, ms_grouped_kind kind, ms_error *err) {
    Tiling<SIDE> tiling = {*a, 0, 0};
    MS_TRY(tiling.cover(kind, err));
    return launch(d, err, multiply, {tiling.blocks(), THREADS, 2 * sizeof(Panel)}, tiling, kind);
}
