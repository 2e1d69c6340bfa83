/* Embeddings. The gradient sorts the positions by id and sums each id's rows in that order: atomic additions would give
 * different bits on every run. */
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/merge.cuh"

using namespace ms;

namespace {

constexpr int THREADS = 256, WIDE = 8;

/* The table's row for an id, or -1. */
__device__ inline int64_t row_of(const ms_embedding_args &a, int64_t id) {
    return id >= a.first && id < a.first + a.rows ? id - a.first : -1;
}

/* Copies rows of `words` Words, a warp for each. */
template <class Word>
__global__ void __launch_bounds__(THREADS) gather(const __grid_constant__ ms_embedding_args a, int64_t words) {
    unsigned lane = threadIdx.x % WARP;
    for (int64_t i = thread_index() / WARP; i < a.count; i += thread_count() / WARP) {
        int64_t id = a.ids[i], row = row_of(a, id);
        if (lane == 0 && (id < 0 || id >= a.vocabulary))
            raise_fault(a.guard, id, a.vocabulary);
#pragma unroll 4
        for (int64_t w = lane; w < words; w += WARP)
            ((Word *)a.y)[i * words + w] = row < 0 ? Word() : ((const Word *)a.table)[row * words + w];
    }
}

/* ---- Sorting. A key is a row above a position, so no two are equal. ---- */

using Key = uint64_t;
constexpr uint32_t ELSEWHERE = UINT32_MAX; /* the row of an id that this table does not hold */

__device__ inline uint32_t row_in(Key key) {
    return (uint32_t)(key >> 32);
}

__device__ inline uint32_t position_in(Key key) {
    return (uint32_t)key;
}

/* Sorts each run of THREADS keys, by counting the smaller ones. */
__global__ void __launch_bounds__(THREADS) make_runs(const __grid_constant__ ms_embedding_args a, Key *keys) {
    __shared__ Key run[THREADS];
    int64_t i = thread_index();
    Key key = i < a.count ? (Key)row_of(a, a.ids[i]) << 32 | (Key)i : UINT64_MAX;
    run[threadIdx.x] = key;
    __syncthreads();
    int smaller = 0;
    for (int j = 0; j < THREADS; j++)
        smaller += run[j] < key;
    if (i < a.count)
        keys[i - threadIdx.x + smaller] = key;
}

__global__ void __launch_bounds__(THREADS) merge_runs(const Key *from, Key *to, int64_t count, int64_t length) {
    if (thread_index() < count)
        merge_element(from, to, thread_index(), count, length, [](Key x, Key y) { return x < y; });
}

/* `keys` has room for twice the count. */
ms_status sort(ms_cuda *d, const ms_embedding_args &a, Key *keys, const Key **sorted, ms_error *err) {
    Grid grid = {blocks_for(a.count, THREADS), THREADS};
    MS_TRY(launch(d, err, make_runs, grid, a, keys));
    Key *spare = keys + a.count;
    for (int64_t length = THREADS; length < a.count; length *= 2) {
        MS_TRY(launch(d, err, merge_runs, grid, keys, spare, a.count, length));
        Key *merged = spare;
        spare = keys;
        keys = merged;
    }
    *sorted = keys;
    return MS_OK;
}

/* ---- Summing. The sorted keys are cut into chunks, so that many blocks share the work of a frequent id. ---- */

constexpr int CHUNK = 32;

/* Sums the rows of dy from key `first` to the end of its id or of its chunk. Returns that end. */
template <int N>
__device__ inline int64_t sum_piece(const ms_embedding_args &a, const Key *keys, int64_t first, int64_t column,
                                    float (&sums)[N]) {
    int64_t end = first + 1;
    while (end < a.count && end % CHUNK != 0 && row_in(keys[end]) == row_in(keys[first]))
        end++;
#pragma unroll 4
    for (int64_t i = first; i < end; i++) {
        float dy[N];
        load(a.dy, a.dtype, position_in(keys[i]) * a.width + column, dy);
        accumulate(sums, dy);
    }
    return end;
}

/* For each chunk that starts in the middle of an id, that id's sum within the chunk. */
template <int N>
__global__ void __launch_bounds__(THREADS)
    sum_carries(const __grid_constant__ ms_embedding_args a, const Key *keys, float *carries) {
    int64_t first = (int64_t)blockIdx.x * CHUNK;
    if (first == 0 || row_in(keys[first]) == ELSEWHERE || row_in(keys[first - 1]) != row_in(keys[first]))
        return;
    for (int64_t column = threadIdx.x * N; column < a.width; column += blockDim.x * N) {
        float sums[N] = {};
        sum_piece(a, keys, first, column, sums);
        store(carries + blockIdx.x * a.width + column, sums);
    }
}

/* The block of an id's first key adds that id's total to the table, which already holds the addend. */
template <int N>
__global__ void __launch_bounds__(THREADS)
    sum_rows(const __grid_constant__ ms_embedding_args a, const Key *keys, const float *carries) {
    int64_t first = blockIdx.x;
    uint32_t row = row_in(keys[first]);
    if (row == ELSEWHERE || (first > 0 && row_in(keys[first - 1]) == row))
        return;
    for (int64_t column = threadIdx.x * N; column < a.width; column += blockDim.x * N) {
        float sums[N] = {}, carry[N];
        for (int64_t i = sum_piece(a, keys, first, column, sums); i < a.count && row_in(keys[i]) == row; i += CHUNK) {
            load(carries + i / CHUNK * a.width + column, carry);
            accumulate(sums, carry);
        }
        store(ms_accumulator{a.dtable.data, a.dtable.data, a.dtable.dtype}, row * a.width + column, sums);
    }
}

} // namespace

ms_status ms_cuda_embedding(ms_device *device, const ms_embedding_args *a, ms_error *err) {
    int64_t bytes = a->width * (int64_t)ms_dtype_size(a->dtype);
    bool wide = bytes % 16 == 0 && aligned(a->table, a->y);
    return launch(ms_cuda_of(device), err, wide ? gather<uint4> : gather<uint16_t>,
                  {blocks_for(a->count, THREADS / WARP), THREADS}, *a, bytes / (wide ? 16 : 2));
}

ms_status ms_cuda_embedding_grad(ms_device *device, const ms_embedding_args *a, ms_error *err) {
    ms_cuda *d = ms_cuda_of(device);
    if (a->count > INT32_MAX || a->rows > INT32_MAX)
        return ms_fail(err, MS_ESHAPE,
                       "an embedding's gradient on a GPU takes under 2^31 ids and rows, not %lld and %lld",
                       (long long)a->count, (long long)a->rows);
    const ms_accumulator &table = a->dtable;
    size_t table_bytes = (size_t)(a->rows * a->width) * ms_dtype_size(table.dtype);
    MS_TRY(table.addend ? device->ops->copy(device, table.data, table.addend, table_bytes, err)
                        : device->ops->zero(device, table.data, table_bytes, err));
    if (a->count == 0 || table_bytes == 0)
        return MS_OK;

    unsigned chunks = blocks_for(a->count, CHUNK);
    size_t key_bytes = 2 * (size_t)a->count * sizeof(Key);
    void *scratch = nullptr;
    MS_TRY(ms_cuda_scratch(d, key_bytes + chunks * (size_t)a->width * sizeof(float), &scratch, err));
    float *carries = (float *)((char *)scratch + key_bytes);
    const Key *keys = nullptr;
    MS_TRY(sort(d, *a, (Key *)scratch, &keys, err));
    bool wide = a->width % WIDE == 0 && aligned(a->dy, table.data);
    unsigned threads = threads_for(a->width, wide ? WIDE : 1, THREADS);
    MS_TRY(launch(d, err, wide ? sum_carries<WIDE> : sum_carries<1>, {chunks, threads}, *a, keys, carries));
    return launch(d, err, wide ? sum_rows<WIDE> : sum_rows<1>, {(unsigned)a->count, threads}, *a, keys, carries);
}
