/* Reductions over the middle of [outer, count, inner]. A long one with few outputs is cut into parts, whose results a
 * second launch combines in a fixed order. */
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/kernel.cuh"
#include "kernels/formulas/convert.h"
#include "kernels/formulas/functions.h"

using namespace ms;

namespace {

constexpr int THREADS = 256;
constexpr int SECTOR = 8; /* neighbouring floats that fill a 32-byte memory access */
constexpr int BLOCKS_PER_MULTIPROCESSOR = 2;

/* ---- Any reduction, in float or int64_t ---- */

template <class V>
struct Candidate {
    V value;
    int64_t index; /* for ARGMAX and ARGMIN */
};

constexpr int64_t NO_INDEX = INT64_MAX;

__device__ inline bool seeks_least(ms_reduction how) {
    return how == MS_MIN || how == MS_ARGMIN;
}

template <class V>
struct Arithmetic;

template <>
struct Arithmetic<float> {
    static __device__ float add(float x, float y) { return x + y; }
    static __device__ float multiply(float x, float y) { return x * y; }
    static __device__ float extreme(ms_dtype, bool high) { return high ? INFINITY : -INFINITY; }
    static __device__ float read(const ms_reduce_args &a, int64_t i) { return load_float(a.x, a.dtype, i); }
    static __device__ void write(const ms_reduce_args &a, int64_t i, float x) {
        if (a.how == MS_SUM)
            store_accumulator(a.out, i, x * a.scale);
        else
            store_float(a.out.data, a.out.dtype, i, x);
    }
};

template <>
struct Arithmetic<int64_t> {
    static __device__ int64_t add(int64_t x, int64_t y) { return ms_wrapping_add(x, y); }
    static __device__ int64_t multiply(int64_t x, int64_t y) { return ms_wrapping_mul(x, y); }
    static __device__ int64_t extreme(ms_dtype dtype, bool high) {
        return dtype == MS_BOOL  ? high
               : dtype == MS_I32 ? (high ? INT32_MAX : INT32_MIN)
               : high            ? INT64_MAX
                                 : INT64_MIN;
    }
    static __device__ int64_t read(const ms_reduce_args &a, int64_t i) { return ms_load_integer(a.x, a.dtype, i); }
    static __device__ void write(const ms_reduce_args &a, int64_t i, int64_t x) {
        ms_store_integer(a.out.data, a.out.dtype, i, x);
    }
};

template <class V>
__device__ inline Candidate<V> identity(const ms_reduce_args &a) {
    V value = a.how == MS_SUM ? 0 : a.how == MS_PRODUCT ? 1 : Arithmetic<V>::extreme(a.dtype, seeks_least(a.how));
    return {value, NO_INDEX};
}

template <class V>
__device__ inline bool beats(V x, V y, bool least) {
    return (x != x && y == y) || (least ? x < y : x > y);
}

template <class V>
__device__ inline Candidate<V> combine(ms_reduction how, Candidate<V> x, Candidate<V> y) {
    if (how == MS_SUM)
        return {Arithmetic<V>::add(x.value, y.value), 0};
    if (how == MS_PRODUCT)
        return {Arithmetic<V>::multiply(x.value, y.value), 0};
    bool least = seeks_least(how);
    return beats(y.value, x.value, least) || (!beats(x.value, y.value, least) && y.index < x.index) ? y : x;
}

/* `lanes` threads, a power of two, share each output, and blockIdx.y picks a part of the count. Neighbouring threads
 * read neighbouring elements. `from` stands for a.x and `to` for a.out where given: they are [outer, parts, inner]. */
template <class V>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR)
    reduce_any(const __grid_constant__ ms_reduce_args a, int lanes, const Candidate<V> *from, Candidate<V> *to) {
    __shared__ Candidate<V> of_thread[THREADS];
    int per_block = THREADS / lanes, me = (int)threadIdx.x, spacing = a.inner == 1 ? 1 : per_block;
    int lane = me / spacing % lanes, slot = a.inner == 1 ? me / lanes : me % per_block;
    int64_t outputs = a.outer * a.inner;
    for (int64_t first = (int64_t)blockIdx.x * per_block; first < outputs; first += (int64_t)gridDim.x * per_block) {
        int64_t output = first + slot, outer = output / a.inner, inner = output % a.inner;
        int64_t count = output < outputs ? a.count : 0;
        Candidate<V> best = identity<V>(a);
#pragma unroll 4
        for (int64_t i = (int64_t)blockIdx.y * lanes + lane; i < count; i += (int64_t)gridDim.y * lanes) {
            int64_t at = (outer * a.count + i) * a.inner + inner;
            best = combine(a.how, best, from ? from[at] : Candidate<V>{Arithmetic<V>::read(a, at + i * a.gap), i});
        }
        for (int half = lanes / 2; half > 0; half /= 2) {
            if (lane >= half && lane < 2 * half)
                of_thread[me] = best;
            __syncthreads();
            if (lane < half)
                best = combine(a.how, best, of_thread[me + half * spacing]);
        }
        __syncthreads();
        if (lane != 0 || output >= outputs)
            continue;
        if (to)
            to[(outer * gridDim.y + blockIdx.y) * a.inner + inner] = best;
        else if (a.how == MS_ARGMAX || a.how == MS_ARGMIN)
            ((int64_t *)a.out.data)[output] = best.index == NO_INDEX ? 0 : best.index;
        else
            Arithmetic<V>::write(a, output, best.value);
    }
}

int lanes_for(const ms_reduce_args &a) {
    int most = a.inner == 1 || a.outer * a.inner == 1 ? THREADS : THREADS / SECTOR, lanes = 1;
    while (lanes < most && lanes * 4 < a.count)
        lanes *= 2;
    return lanes;
}

unsigned blocks_of(const ms_reduce_args &a) {
    return blocks_for(a.outer * a.inner, THREADS / lanes_for(a));
}

template <class V>
ms_status launch_any(ms_cuda *d, const ms_reduce_args &a, int64_t parts, const void *from, void *to, ms_error *err) {
    return launch(d, err, reduce_any<V>, {dim3(blocks_of(a), (unsigned)parts), THREADS}, a, lanes_for(a),
                  (const Candidate<V> *)from, (Candidate<V> *)to);
}

/* Enough parts to fill the GPU, each of at least `least` items. */
int64_t parts_for(const ms_cuda *d, int64_t blocks, int64_t count, int64_t least) {
    return greater<int64_t>(lesser(d->multiprocessors * BLOCKS_PER_MULTIPROCESSOR / blocks, count / least), 1);
}

template <class V>
ms_status reduce_in(ms_cuda *d, ms_reduce_args a, ms_error *err) {
    int64_t parts = parts_for(d, blocks_of(a), a.count, 16 * lanes_for(a));
    void *partials = nullptr;
    if (parts > 1) {
        MS_TRY(ms_cuda_scratch(d, (size_t)(a.outer * parts * a.inner) * sizeof(Candidate<V>), &partials, err));
        MS_TRY(launch_any<V>(d, a, parts, nullptr, partials, err));
        a.count = parts;
    }
    return launch_any<V>(d, a, 1, partials, nullptr, err);
}

/* ---- Sums of a matrix's columns, which is what a bias's gradient is ---- */

constexpr int WIDE = 8, WARPS = THREADS / WARP, TILE = WARP * WIDE, ROWS_AT_ONCE = 8;

/* A block sums TILE columns over every gridDim.y-th group of rows, into partials [gridDim.y, columns]. */
template <class T>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR)
    sum_columns(const T *x, int64_t rows, int64_t columns, int64_t pitch, float *partials) {
    __shared__ float of_warp[WARPS][WIDE][WARP + 1];
    unsigned lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    int64_t column = (int64_t)blockIdx.x * TILE + lane * WIDE, step = (int64_t)gridDim.y * WARPS;
    float sums[WIDE] = {}, values[WIDE];
    int64_t row = column < columns ? blockIdx.y * WARPS + warp : rows;
    for (; row + (ROWS_AT_ONCE - 1) * step < rows; row += ROWS_AT_ONCE * step) {
        Pack<T, WIDE> packs[ROWS_AT_ONCE];
#pragma unroll
        for (int r = 0; r < ROWS_AT_ONCE; r++)
            packs[r] = load_pack<WIDE>(x + (row + r * step) * pitch + column);
#pragma unroll
        for (int r = 0; r < ROWS_AT_ONCE; r++) {
            widen(packs[r], values);
            accumulate(sums, values);
        }
    }
#pragma unroll 4
    for (; row < rows; row += step) {
        load(x + row * pitch + column, values);
        accumulate(sums, values);
    }
#pragma unroll
    for (int j = 0; j < WIDE; j++)
        of_warp[warp][j][lane] = sums[j];
    __syncthreads();
    static_assert(TILE == THREADS, "a thread finishes one column");
    float total = 0;
    for (int w = 0; w < WARPS; w++)
        total += of_warp[w][threadIdx.x % WIDE][threadIdx.x / WIDE];
    column = (int64_t)blockIdx.x * TILE + threadIdx.x;
    if (column < columns)
        partials[blockIdx.y * columns + column] = total;
}

/* A block takes SECTOR columns of partials [gridDim.y, parts, columns]. */
__global__ void __launch_bounds__(THREADS) sum_partials(const float *partials, int64_t parts, int64_t columns,
                                                        float scale, ms_accumulator first, ms_accumulator second) {
    __shared__ float of_thread[THREADS];
    int64_t column = (int64_t)blockIdx.x * SECTOR + threadIdx.x % SECTOR;
    float sum = 0;
#pragma unroll 8
    for (int64_t part = column < columns ? threadIdx.x / SECTOR : parts; part < parts; part += THREADS / SECTOR)
        sum += partials[(blockIdx.y * parts + part) * columns + column];
    of_thread[threadIdx.x] = sum;
    __syncthreads();
    ms_accumulator out = blockIdx.y == 0 ? first : second;
    if (threadIdx.x >= SECTOR || column >= columns || !out.data)
        return;
#pragma unroll
    for (int other = SECTOR; other < THREADS; other += SECTOR)
        sum += of_thread[threadIdx.x + other];
    store_accumulator(out, column, sum * scale);
}

/* For a few parts of many elements: a thread takes one element. */
__global__ void __launch_bounds__(THREADS)
    add_parts(const float *parts, int64_t count, int64_t size, int64_t width, int64_t gap, ms_accumulator out) {
    for (int64_t i = thread_index(); i < size; i += thread_count()) {
        float sum = 0;
#pragma unroll 4
        for (int64_t part = 0; part < count; part++)
            sum += parts[part * size + i];
        store_accumulator(out, gap ? i + i / width * gap : i, sum);
    }
}

bool is_column_sum(const ms_reduce_args &a) {
    return a.how == MS_SUM && ms_is_float(a.dtype) && a.outer == 1 && a.count >= WARPS && a.inner >= TILE / 4 &&
           a.inner % WIDE == 0 && a.gap % WIDE == 0 && aligned(a.x);
}

ms_status launch_column_sum(ms_cuda *d, const ms_reduce_args &a, ms_error *err) {
    unsigned tiles = blocks_for(a.inner, TILE);
    int64_t parts = parts_for(d, tiles, a.count, WARPS * ROWS_AT_ONCE);
    void *partials = nullptr;
    MS_TRY(ms_cuda_scratch(d, (size_t)(parts * a.inner) * sizeof(float), &partials, err));
    MS_TRY(with_float(a.dtype, [&](auto element) {
        using T = decltype(element);
        return launch(d, err, sum_columns<T>, {dim3(tiles, (unsigned)parts), THREADS}, (const T *)a.x, a.count, a.inner,
                      a.inner + a.gap, (float *)partials);
    }));
    return launch(d, err, sum_partials, {blocks_for(a.inner, SECTOR), THREADS}, (const float *)partials, parts, a.inner,
                  a.scale, a.out, ms_accumulator{});
}

} // namespace

ms_status ms_cuda_sum_pair(ms_cuda *d, const float *partials, int64_t parts, int64_t columns, ms_accumulator first,
                           ms_accumulator second, ms_error *err) {
    return launch(d, err, sum_partials, {dim3(blocks_for(columns, SECTOR), 2), THREADS}, partials, parts, columns, 1.0f,
                  first, second);
}

ms_status ms_cuda_add_parts(ms_cuda *d, const float *parts, int64_t count, int64_t rows, int64_t width,
                            ms_accumulator out, int64_t pitch, ms_error *err) {
    return launch(d, err, add_parts, {blocks_for(rows * width, THREADS), THREADS}, parts, count, rows * width, width,
                  pitch - width, out);
}

ms_status ms_cuda_reduce(ms_device *device, const ms_reduce_args *a, ms_error *err) {
    ms_cuda *d = ms_cuda_of(device);
    if (a->outer == 0 || a->inner == 0)
        return MS_OK;
    if (is_column_sum(*a))
        return launch_column_sum(d, *a, err);
    return ms_is_float(a->dtype) ? reduce_in<float>(d, *a, err) : reduce_in<int64_t>(d, *a, err);
}
