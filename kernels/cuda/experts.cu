/* A mixture's rows: their sort by expert, and their ways to the experts and back. */
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/kernel.cuh"
#include "vm/device/expert_kernels.h"

using namespace ms;

namespace {

constexpr int THREADS = 256, WARPS = THREADS / WARP, WIDE = 8;

/* ---- Sorting: by expert, then by chunk, then by place in the chunk ---- */

constexpr int CHUNK = THREADS;

__device__ inline int expert_of(const ms_route_args &a, int64_t slot) {
    return slot < a.slots && a.choices[slot] >= 0 && a.choices[slot] < a.experts ? (int)a.choices[slot] : MS_NO_EXPERT;
}

/* Leaves in `place` how many earlier slots of the chunk chose alike. `counts` is [experts, chunks], and starts as 0. */
__global__ void __launch_bounds__(THREADS) count_chunks(const __grid_constant__ ms_route_args a, int64_t *counts) {
    __shared__ int chosen[CHUNK];
    int64_t slot = thread_index();
    int expert = chosen[threadIdx.x] = expert_of(a, slot);
    __syncthreads();
    if (slot >= a.slots)
        return;
    a.order[slot] = MS_NO_EXPERT;
    if (expert == MS_NO_EXPERT) {
        if (a.choices[slot] != MS_NO_EXPERT)
            raise_fault(a.guard, a.choices[slot], a.experts);
        return;
    }
    int earlier = 0, alike = 0;
    for (unsigned i = 0; i < CHUNK; i++) {
        alike += chosen[i] == expert;
        earlier += chosen[i] == expert && i < threadIdx.x;
    }
    a.place[slot] = earlier;
    if (earlier == 0)
        counts[(int64_t)expert * gridDim.x + blockIdx.x] = alike;
}

/* A warp for each row of `length` counts, each of which becomes the sum of those before it. */
__global__ void __launch_bounds__(WARP) sum_earlier(int64_t *counts, int64_t length, int64_t *totals) {
    int64_t *row = counts + blockIdx.x * length, total = 0;
    for (int64_t i = threadIdx.x; i - threadIdx.x < length; i += WARP) {
        int64_t own = i < length ? row[i] : 0, sum = own;
        for (unsigned distance = 1; distance < WARP; distance *= 2) {
            int64_t below = __shfl_up_sync(ALL_LANES, sum, distance);
            sum += threadIdx.x >= distance ? below : 0;
        }
        if (i < length)
            row[i] = total + sum - own;
        total += __shfl_sync(ALL_LANES, sum, WARP - 1);
    }
    if (threadIdx.x == 0)
        totals[blockIdx.x] = total;
}

__global__ void __launch_bounds__(THREADS) place_slots(const __grid_constant__ ms_route_args a, const int64_t *starts) {
    int64_t slot = thread_index(), expert = expert_of(a, slot), row = MS_NO_EXPERT;
    if (expert != MS_NO_EXPERT) {
        row = a.offsets[expert] + starts[expert * gridDim.x + blockIdx.x] + a.place[slot];
        a.order[row] = slot;
    }
    if (slot < a.slots)
        a.place[slot] = row;
}

/* ---- Moving rows ---- */

/* Copies rows of `words` Words, a warp for each. Without x it only clears. */
template <class Word>
__global__ void __launch_bounds__(THREADS) gather(const __grid_constant__ ms_dispatch_args a, int64_t words) {
    for (int64_t row = thread_index() / WARP; row < a.rows; row += thread_count() / WARP) {
        int64_t slot = a.order[row], token = slot / a.k;
        if (slot < 0 ? !a.clear : !a.x)
            continue;
#pragma unroll 4
        for (int64_t w = threadIdx.x % WARP; w < words; w += WARP)
            ((Word *)a.y)[row * words + w] = slot < 0 ? Word() : ((const Word *)a.x)[token * words + w];
    }
}

/* A block for each token. */
template <int N>
__global__ void __launch_bounds__(THREADS) combine(const __grid_constant__ ms_combine_args a) {
    for (int64_t token = blockIdx.x; token < a.tokens; token += gridDim.x) {
        for (int64_t column = threadIdx.x * N; column < a.width; column += blockDim.x * N) {
            float sums[N] = {};
#pragma unroll 2
            for (int64_t slot = token * a.k; slot < (token + 1) * a.k; slot++) {
                int64_t row = a.place[slot];
                if (row < 0)
                    continue;
                float x[N], weight = a.weights ? a.weights[slot] : 1;
                load(a.x, a.dtype, row * a.width + column, x);
#pragma unroll
                for (int i = 0; i < N; i++)
                    sums[i] += weight * x[i];
            }
            store(a.y, token * a.width + column, sums);
        }
    }
}

/* A warp for each slot. A lane reads its part of x before it writes that of dx, which may be the same. */
template <int N>
__global__ void __launch_bounds__(THREADS) combine_grad(const __grid_constant__ ms_combine_args a) {
    unsigned lane = threadIdx.x % WARP;
    for (int64_t slot = thread_index() / WARP; slot < a.tokens * a.k; slot += thread_count() / WARP) {
        int64_t row = a.place[slot], token = slot / a.k;
        float weight = a.weights ? a.weights[slot] : 1, dot = 0;
        for (int64_t column = lane * N; row >= 0 && column < a.width; column += WARP * N) {
            float dy[N], x[N] = {};
            load(a.dy, a.dtype, token * a.width + column, dy);
            if (a.dweights)
                load(a.x, a.dtype, row * a.width + column, x);
#pragma unroll
            for (int i = 0; i < N; i++) {
                dot += dy[i] * x[i];
                dy[i] *= weight;
            }
            if (a.dx)
                store(a.dx, a.dtype, row * a.width + column, dy);
        }
        dot = warp_sum(dot);
        if (a.dweights && lane == 0)
            a.dweights[slot] = dot;
    }
}

} // namespace

ms_status ms_cuda_route(ms_device *device, const ms_route_args *a, ms_error *err) {
    ms_cuda *d = ms_cuda_of(device);
    if (a->slots > INT32_MAX || a->experts > INT32_MAX)
        return ms_fail(err, MS_ESHAPE, "routing on a GPU takes under 2^31 choices and experts, not %lld and %lld",
                       (long long)a->slots, (long long)a->experts);
    unsigned chunks = blocks_for(a->slots, CHUNK);
    size_t bytes = (size_t)a->experts * chunks * sizeof(int64_t);
    void *counts = nullptr;
    MS_TRY(ms_cuda_scratch(d, bytes, &counts, err));
    MS_TRY(device->ops->zero(device, counts, bytes, err));
    MS_TRY(launch(d, err, count_chunks, {chunks, THREADS}, *a, counts));
    MS_TRY(launch(d, err, sum_earlier, {(unsigned)a->experts, WARP}, counts, chunks, a->offsets));
    MS_TRY(launch(d, err, sum_earlier, {1, WARP}, a->offsets, a->experts, a->offsets + a->experts));
    return launch(d, err, place_slots, {chunks, THREADS}, *a, counts);
}

ms_status ms_cuda_dispatch(ms_device *device, const ms_dispatch_args *a, ms_error *err) {
    int64_t bytes = a->width * (int64_t)ms_dtype_size(a->dtype);
    bool wide = bytes % 16 == 0 && aligned(a->x, a->y);
    return launch(ms_cuda_of(device), err, wide ? gather<uint4> : gather<uint16_t>,
                  {blocks_for(a->rows, WARPS), THREADS}, *a, bytes / (wide ? 16 : 2));
}

ms_status ms_cuda_combine(ms_device *device, const ms_combine_args *a, ms_error *err) {
    bool wide = a->width % WIDE == 0 && aligned(a->x, a->y.data, a->y.addend);
    return launch(ms_cuda_of(device), err, wide ? combine<WIDE> : combine<1>,
                  {blocks_for(a->tokens, 1), threads_for(a->width, wide ? WIDE : 1, THREADS)}, *a);
}

ms_status ms_cuda_combine_grad(ms_device *device, const ms_combine_args *a, ms_error *err) {
    if (a->dx && a->clear) {
        ms_dispatch_args spare = {a->rows, 1, a->width, a->dtype, a->order, nullptr, a->dx, true};
        MS_TRY(ms_cuda_dispatch(device, &spare, err));
    }
    bool wide = a->width % WIDE == 0 && aligned(a->x, a->dy, a->dx);
    return launch(ms_cuda_of(device), err, wide ? combine_grad<WIDE> : combine_grad<1>,
                  {blocks_for(a->tokens * a->k, WARPS), THREADS}, *a);
}
