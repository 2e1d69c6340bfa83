/* The first k elements of each line: a few by a scan of the line for each, and more by a merge sort. */
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/merge.cuh"
#include "kernels/formulas/lines.h"

using namespace ms;

namespace {

constexpr int THREADS = 256, MOST_SCANS = 32;
constexpr int64_t LONG_LINE = 1024; /* from here on a line has a block, and below it a warp */

struct Least {
    __device__ long long operator()(long long a, long long b) const { return lesser(a, b); }
};

__device__ inline int64_t least(long long value, bool with_block) {
    return with_block ? block_reduce(value, (long long)INT64_MAX, Least()) : warp_reduce(value, Least());
}

__global__ void __launch_bounds__(THREADS) select_by_scans(const __grid_constant__ ms_topk_args a, bool with_block) {
    int team = with_block ? THREADS : WARP, member = (int)threadIdx.x % team;
    for (int64_t line = thread_index() / team; line < a.outer * a.inner; line += thread_count() / team) {
        int64_t start = ms_line_start(line, a.count, a.inner);
        ms_ranked taken = {INT64_MIN, -1};
        for (int64_t place = 0; place < a.k; place++) {
            ms_ranked next = {INT64_MAX, INT64_MAX};
            for (int64_t i = member; i < a.count; i += team) {
                ms_ranked element = ms_rank_element(&a, start, i);
                if (ms_precedes(taken, element) && ms_precedes(element, next))
                    next = element;
            }
            taken.key = least(next.key, with_block);
            taken.index = least(next.key == taken.key ? next.index : INT64_MAX, with_block);
            if (member == 0)
                ms_topk_store(&a, line, place, taken.index);
        }
    }
}

/* ---- Sorting, in arrays of [lines, count] ---- */

__global__ void __launch_bounds__(THREADS) rank_elements(const __grid_constant__ ms_topk_args a, ms_ranked *to) {
    for (int64_t i = thread_index(); i < a.outer * a.inner * a.count; i += thread_count())
        to[i] = ms_rank_element(&a, ms_line_start(i / a.count, a.count, a.inner), i % a.count);
}

__global__ void __launch_bounds__(THREADS)
    merge_lines(const ms_ranked *from, ms_ranked *to, int64_t total, int64_t count, int64_t length) {
    for (int64_t at = thread_index(); at < total; at += thread_count()) {
        int64_t i = at % count, start = at - i;
        merge_element(from + start, to + start, i, count, length,
                      [](ms_ranked x, ms_ranked y) { return ms_precedes(x, y); });
    }
}

__global__ void __launch_bounds__(THREADS)
    store_first(const __grid_constant__ ms_topk_args a, const ms_ranked *sorted) {
    for (int64_t i = thread_index(); i < a.outer * a.inner * a.k; i += thread_count())
        ms_topk_store(&a, i / a.k, i % a.k, sorted[i / a.k * a.count + i % a.k].index);
}

ms_status select_by_sorting(ms_cuda *d, const ms_topk_args &a, ms_error *err) {
    int64_t lines = a.outer * a.inner, total = lines * a.count;
    void *scratch = nullptr;
    MS_TRY(ms_cuda_scratch(d, 2 * (size_t)total * sizeof(ms_ranked), &scratch, err));
    ms_ranked *arrays[2] = {(ms_ranked *)scratch, (ms_ranked *)scratch + total};
    Grid grid = {blocks_for(total, THREADS), THREADS};
    MS_TRY(launch(d, err, rank_elements, grid, a, arrays[0]));
    int sorted = 0;
    for (int64_t length = 1; length < a.count; length *= 2, sorted ^= 1)
        MS_TRY(launch(d, err, merge_lines, grid, arrays[sorted], arrays[sorted ^ 1], total, a.count, length));
    return launch(d, err, store_first, {blocks_for(lines * a.k, THREADS), THREADS}, a, arrays[sorted]);
}

__global__ void __launch_bounds__(THREADS) return_gradients(const __grid_constant__ ms_topk_args a) {
    for (int64_t i = thread_index(); i < a.outer * a.inner * a.k; i += thread_count())
        ms_topk_return(&a, i / a.k, i % a.k);
}

} // namespace

ms_status ms_cuda_topk(ms_device *device, const ms_topk_args *a, ms_error *err) {
    int64_t lines = a->outer * a->inner;
    if (lines * a->k == 0)
        return MS_OK;
    if (a->k > MOST_SCANS)
        return select_by_sorting(ms_cuda_of(device), *a, err);
    bool with_block = a->count >= LONG_LINE;
    return launch(ms_cuda_of(device), err, select_by_scans,
                  {blocks_for(lines, with_block ? 1 : THREADS / WARP), THREADS}, *a, with_block);
}

ms_status ms_cuda_topk_grad(ms_device *device, const ms_topk_args *a, ms_error *err) {
    int64_t lines = a->outer * a->inner;
    MS_TRY(device->ops->zero(device, a->dx, (size_t)(lines * a->count) * ms_dtype_size(a->dtype), err));
    return launch(ms_cuda_of(device), err, return_gradients, {blocks_for(lines * a->k, THREADS), THREADS}, *a);
}
