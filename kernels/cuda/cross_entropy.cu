/* Cross-entropy, a block for each row. A row that fits is kept in shared memory, so the logits are read once.
 * A thread touches the same elements in every pass, so neither that copy nor writing in place needs a barrier. */
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/tensor_core.cuh"

using namespace ms;

namespace {

constexpr int MOST_THREADS = 512;
constexpr size_t STATIC_SHARED_BYTES = 1024; /* a bound on what the reductions take */

/* A thread's share of a row: every blockDim.x-th pack of N, and at most one of the elements after the last pack. */
template <class T, int N>
struct Share {
    const T *packed;
    int packed_count, last_column; /* the latter is -1 if this thread has none */
    float last;

    template <class Visit>
    __device__ void each(Visit visit) const {
#pragma unroll 2
        for (int c = (int)threadIdx.x * N; c < packed_count; c += (int)blockDim.x * N) {
            float x[N];
            load(packed + c, x);
            visit(c, x);
        }
        if (last_column >= 0) {
            float x[1] = {last};
            visit(last_column, x);
        }
    }
};

template <class T, int N, bool STAGED>
__device__ inline Share<T, N> share_of(const T *logits, int classes) {
    int packed_count = classes / N * N, last_column = packed_count + (int)threadIdx.x;
    T *copy = STAGED ? dynamic_shared<T>() : nullptr;
    if (STAGED) /* these copies pass through no register, so a whole row can be on its way at once */
        for (int c = (int)threadIdx.x * N; c < packed_count; c += (int)blockDim.x * N)
            start_copy(copy + c, logits + c, false);
    bool has_last = last_column < classes;
    float last = has_last ? (float)logits[last_column] : 0;
    if (STAGED)
        wait_for_copies();
    return {STAGED ? copy : logits, packed_count, has_last ? last_column : -1, last};
}

template <class Row>
__device__ inline float log_sum_exp(const Row &share) {
    float top = -INFINITY, sum = 0;
    share.each([&](int, auto &x) {
        for (float value : x)
            top = fmaxf(top, value);
    });
    top = block_max(top);
    float shift = top == -INFINITY ? 0 : top;
    share.each([&](int, auto &x) {
        for (float value : x)
            sum += fast_exp(value - shift);
    });
    return shift + logf(block_sum(sum));
}

template <class Row>
__device__ inline float sum_of(const Row &share) {
    float sum = 0;
    share.each([&](int, auto &x) {
        for (float value : x)
            sum += value;
    });
    return block_sum(sum);
}

template <class T, int N, bool STAGED>
__global__ void __launch_bounds__(MOST_THREADS, 2) cross_entropy(const __grid_constant__ ms_cross_entropy_args a) {
    for (int64_t row = blockIdx.x; row < a.rows; row += gridDim.x) {
        const T *logits = (const T *)a.logits + row * a.pitch;
        int64_t label = a.labels[row];
        float dloss = a.dlogits ? a.dloss[row] : 0;
        Share<T, N> share = share_of<T, N, STAGED>(logits, (int)a.classes);
        bool scored = label != a.ignore && label >= 0 && label < a.vocabulary;
        if (threadIdx.x == 0 && !scored && label != a.ignore)
            raise_fault(a.guard, label, a.vocabulary);
        int target = scored && label >= a.first && label < a.first + a.classes ? (int)(label - a.first) : -1;
        float peak = 1 - a.smoothing, floor = a.smoothing > 0 ? a.smoothing / (float)a.vocabulary : 0, lse;

        if (a.whole_lse) {
            lse = a.whole_lse[row];
        } else {
            /* Read before the barriers of the reductions, after which another thread may overwrite it. */
            float picked = threadIdx.x == 0 && target >= 0 && peak != 0 ? peak * (float)logits[target] : 0;
            lse = log_sum_exp(share);
            if (scored && a.smoothing > 0)
                picked += floor * sum_of(share);
            if (threadIdx.x == 0 && a.lse)
                a.lse[row] = lse;
            if (threadIdx.x == 0 && a.picked)
                a.picked[row] = picked;
            if (threadIdx.x == 0 && a.loss)
                a.loss[row] = scored ? lse - picked : 0;
        }
        if (!a.dlogits)
            continue;

        T *dlogits = (T *)a.dlogits + row * a.dlogits_pitch;
        share.each([&](int c, auto &x) {
            constexpr int COUNT = sizeof x / sizeof *x;
#pragma unroll
            for (int j = 0; j < COUNT; j++)
                x[j] = fast_exp(x[j] - lse) - floor;
            if ((unsigned)(target - c) < COUNT) {
#pragma unroll
                for (int j = 0; j < COUNT; j++)
                    x[j] -= c + j == target ? peak : 0;
            }
#pragma unroll
            for (int j = 0; j < COUNT; j++)
                x[j] = scored ? x[j] * dloss : 0;
            store(dlogits + c, x);
        });
    }
}

template <class T>
ms_status run(ms_cuda *d, const ms_cross_entropy_args &a, ms_error *err) {
    constexpr int N = PER_16_BYTES<T>;
    Grid grid = {blocks_for(a.rows, 1), threads_for(a.classes, 4 * N, MOST_THREADS)};
    bool wide =
        a.pitch % N == 0 && aligned(a.logits) && (!a.dlogits || (a.dlogits_pitch % N == 0 && aligned(a.dlogits)));
    if (!wide)
        return launch(d, err, cross_entropy<T, 1, false>, grid, a);
    size_t row_bytes = (size_t)(a.classes / N) * 16;
    if (a.whole_lse || row_bytes + STATIC_SHARED_BYTES > d->shared_limit)
        return launch(d, err, cross_entropy<T, N, false>, grid, a);
    grid.shared_bytes = row_bytes;
    return launch(d, err, cross_entropy<T, N, true>, grid, a);
}

} // namespace

ms_status ms_cuda_cross_entropy(ms_device *device, const ms_cross_entropy_args *a, ms_error *err) {
    if (a->classes > 1 << 30)
        return ms_fail(err, MS_ESHAPE, "cross-entropy on a GPU takes up to 2^30 classes, not %lld",
                       (long long)a->classes);
    return with_float(a->dtype, [&](auto element) { return run<decltype(element)>(ms_cuda_of(device), *a, err); });
}
