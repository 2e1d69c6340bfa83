/* Convolutions as products whose right factor is gathered from a grid, a tile at a time, in fp32 arithmetic.
 *
 *                     rows      columns               depth                 left     grid
 *   conv              outputs   batch, y's positions  inputs, taps          weight   x
 *   conv_weight_grad  outputs   inputs, taps          batch, y's positions  y        x
 *   conv_transpose    inputs    batch, x's positions  outputs, taps         weight   y
 *
 * A block sums over its depth in order. conv_transpose is one product for each remainder of x's positions by the
 * stride, since those meet the same taps. */
#include "kernels/cuda/conv.h"
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/fp32_tile.cuh"

#include <numeric>

using namespace ms;
using namespace ms::fp32_tile;

namespace {

constexpr int AXES = MS_CONV_AXES;

/* What a column, or an index of the depth, adds to an element's place. */
struct Site {
    int64_t dense; /* to its offset in the result, or in the left factor */
    int64_t plane; /* to its plane's offset in the grid */
    int at[AXES];
};

/* The columns or the depth: planes, each of positions. */
struct Walk {
    unsigned count, sizes[AXES];
    int64_t dense_plane, grid_plane, dense_steps[AXES];
    int steps[AXES], origin[AXES];

    __device__ Site site(unsigned index) const {
        Site s = {};
#pragma unroll
        for (int i = AXES - 1; i >= 0; i--) {
            int digit = (int)(index % sizes[i]);
            index /= sizes[i];
            s.at[i] = origin[i] + digit * steps[i];
            s.dense += digit * dense_steps[i];
        }
        s.dense += index * dense_plane;
        s.plane = index * grid_plane;
        return s;
    }
};

/* Where the rows of the left factor, or of the result, start. */
struct Rows {
    int64_t start, group, row;

    __device__ int64_t of(unsigned g, int i) const { return start + g * group + i * row; }
};

struct Product {
    int groups, rows;
    Walk columns, depth;
    const void *left, *grid, *bias;
    ms_dtype dtype;
    Rows left_rows, result_rows;
    int64_t grid_group;
    int sizes[AXES]; /* of the grid */
    bool circular[AXES];
    bool turned; /* neighbours in the grid are neighbours in depth */
    ms_accumulator result;
    unsigned share;    /* of the depth, for each blockIdx.y */
    int64_t part_size; /* and how far apart their results are */
};

struct Tile {
    Panel left, right;
    Site columns[SIDE], depths[STEP];
};

__device__ inline float gather(const Product &p, unsigned group, const Site &column, const Site &depth) {
    int64_t offset = 0;
#pragma unroll
    for (int i = 0; i < AXES; i++) {
        int at = column.at[i] + depth.at[i], size = p.sizes[i];
        if ((unsigned)at >= (unsigned)size) {
            if (!p.circular[i])
                return 0;
            at = (at % size + size) % size;
        }
        offset = offset * size + at;
    }
    return load_float(p.grid, p.dtype, group * p.grid_group + column.plane + depth.plane + offset);
}

/* Neighbouring blocks share their columns, which cost more to read. */
__global__ void __launch_bounds__(THREADS, 2) multiply(const __grid_constant__ Product p) {
    Tile &tile = *dynamic_shared<Tile>();
    unsigned down = (unsigned)ceil_div(p.rows, SIDE), group = blockIdx.x / down % p.groups;
    unsigned first_row = blockIdx.x % down * SIDE, first_column = blockIdx.x / down / p.groups * SIDE;
    int rows = lesser<int>(p.rows - first_row, SIDE), columns = lesser<int>(p.columns.count - first_column, SIDE);
    int own = threadIdx.x, row = own / ACROSS * OWN, column = own % ACROSS * OWN;
    unsigned start = blockIdx.y * p.share, end = lesser(start + p.share, p.depth.count);
    if (own < columns)
        tile.columns[own] = p.columns.site(first_column + own);
    float sums[OWN][OWN] = {};
    for (unsigned first = start; first < end; first += STEP) {
        int depth = lesser<int>(end - first, STEP);
        if (own < depth)
            tile.depths[own] = p.depth.site(first + own);
        __syncthreads();
        for (int i = own / STEP, k = own % STEP; i < round_up(rows, OWN) && k < depth; i += THREADS / STEP)
            tile.left[k][i] =
                i < rows ? load_float(p.left, p.dtype, p.left_rows.of(group, first_row + i) + tile.depths[k].dense) : 0;
#pragma unroll
        for (int n = own; n < STEP * SIDE; n += THREADS) {
            int j = p.turned ? n / STEP : n % SIDE, k = p.turned ? n % STEP : n / SIDE;
            if (k < depth && j < round_up(columns, OWN))
                tile.right[k][j] = j < columns ? gather(p, group, tile.columns[j], tile.depths[k]) : 0;
        }
        __syncthreads();
        for (int k = 0; k < depth && row < rows && column < columns; k++)
            add_outer_product(sums, &tile.left[k][row], &tile.right[k][column]);
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < OWN * OWN; n++) {
        int i = row + n / OWN, j = column + n % OWN;
        if (i >= rows || j >= columns)
            continue;
        int64_t at = blockIdx.y * p.part_size + p.result_rows.of(group, first_row + i) + tile.columns[j].dense;
        float bias = p.bias ? load_float(p.bias, p.dtype, group * p.rows + first_row + i) : 0;
        store_accumulator(p.result, at, sums[n / OWN][n % OWN] + bias);
    }
}

/* The elements between neighbours along an axis of x, y or the weight. Axis -1 gives those of a plane. */
int64_t pitch_of(const ms_conv_args &a, ms_conv_kind of, int axis = -1) {
    int64_t pitch = 1;
    for (int i = axis + 1; i < AXES; i++)
        pitch *= ms_conv_size(&a.axes[i], of);
    return pitch;
}

Product product_of(const ms_conv_args &a, ms_conv_kind grid) {
    Product p = {};
    p.groups = (int)a.groups;
    p.bias = a.bias;
    p.dtype = a.dtype;
    p.result = a.result;
    p.grid = grid == MS_CONV_FOR_X ? a.x : a.y;
    p.grid_group = (grid == MS_CONV_FOR_X ? a.in : a.out) * pitch_of(a, grid);
    for (int i = 0; i < AXES; i++) {
        p.sizes[i] = (int)ms_conv_size(&a.axes[i], grid);
        p.circular[i] = a.axes[i].circular && grid == MS_CONV_FOR_X;
    }
    return p;
}

int64_t tiles_of(const Product &p) {
    return p.groups * ceil_div(p.rows, SIDE) * ceil_div(p.columns.count, SIDE);
}

ms_status run(ms_cuda *d, Product p, unsigned parts, ms_error *err) {
    p.share = (unsigned)round_up(ceil_div(p.depth.count, parts), STEP);
    return launch(d, err, multiply, {dim3((unsigned)tiles_of(p), parts), THREADS, sizeof(Tile)}, p);
}

Product forward_product(const ms_conv_args &a) {
    int64_t x = pitch_of(a, MS_CONV_FOR_X), y = pitch_of(a, MS_CONV_FOR_Y), taps = pitch_of(a, MS_CONV_FOR_WEIGHT);
    Product p = product_of(a, MS_CONV_FOR_X);
    p.rows = (int)a.out;
    p.left = a.weight;
    p.left_rows = {0, a.out * a.in * taps, a.in * taps};
    p.result_rows = {0, a.out * y, y};
    p.columns = {(unsigned)(a.batch * y), {}, a.groups * a.out * y, a.groups * a.in * x, {}, {}, {}};
    p.depth = {(unsigned)(a.in * taps), {}, taps, x, {}, {}, {}};
    for (int i = 0; i < AXES; i++) {
        const ms_conv_axis &axis = a.axes[i];
        p.columns.sizes[i] = (unsigned)axis.y;
        p.columns.dense_steps[i] = pitch_of(a, MS_CONV_FOR_Y, i);
        p.columns.steps[i] = (int)axis.stride;
        p.columns.origin[i] = (int)-axis.low;
        p.depth.sizes[i] = (unsigned)axis.taps;
        p.depth.dense_steps[i] = pitch_of(a, MS_CONV_FOR_WEIGHT, i);
        p.depth.steps[i] = (int)axis.dilation;
    }
    return p;
}

/* Few tiles of great depth are the rule, so the depth is cut into parts that fill the GPU. */
ms_status weight_grad(ms_cuda *d, const ms_conv_args &a, ms_error *err) {
    constexpr int LEAST_SHARE = 256, BLOCKS_EACH = 4;
    Product p = forward_product(a);
    std::swap(p.columns, p.depth);
    std::swap(p.left_rows, p.result_rows);
    p.left = a.y;
    p.turned = true;
    unsigned parts =
        (unsigned)lesser<int64_t>(p.depth.count / LEAST_SHARE, BLOCKS_EACH * d->multiprocessors / tiles_of(p));
    if (parts <= 1)
        return run(d, p, 1, err);
    p.part_size = ms_conv_count(&a, MS_CONV_FOR_WEIGHT);
    p.result = {};
    p.result.dtype = MS_F32;
    MS_TRY(ms_cuda_scratch(d, parts * p.part_size * sizeof(float), &p.result.data, err));
    MS_TRY(run(d, p, parts, err));
    return ms_cuda_add_parts(d, (const float *)p.result.data, parts, 1, p.part_size, a.result, p.part_size, err);
}

/* Narrows `p` to the positions of x that start at `first` along an axis, a stride apart, and to the taps that they
 * meet. */
void take_phase(Product &p, const ms_conv_args &a, int i, int64_t first) {
    const ms_conv_axis &axis = a.axes[i];
    int64_t period = axis.stride / std::gcd(axis.stride, axis.dilation), tap = 0;
    while (tap < axis.taps && (first + axis.low - tap * axis.dilation) % axis.stride != 0)
        tap++;
    p.columns.sizes[i] = (unsigned)ceil_div(axis.x - first, axis.stride);
    p.columns.count *= p.columns.sizes[i];
    p.columns.dense_steps[i] = axis.stride * pitch_of(a, MS_CONV_FOR_X, i);
    p.columns.steps[i] = 1;
    p.columns.origin[i] = (int)((first + axis.low - tap * axis.dilation) / axis.stride);
    p.result_rows.start += first * pitch_of(a, MS_CONV_FOR_X, i);
    p.depth.sizes[i] = (unsigned)ceil_div(axis.taps - tap, period);
    p.depth.count *= p.depth.sizes[i];
    p.depth.dense_steps[i] = period * pitch_of(a, MS_CONV_FOR_WEIGHT, i);
    p.depth.steps[i] = (int)(-period * axis.dilation / axis.stride);
    p.left_rows.start += tap * pitch_of(a, MS_CONV_FOR_WEIGHT, i);
}

ms_status run_phases(ms_cuda *d, const ms_conv_args &a, const Product &p, int axis, ms_error *err) {
    if (axis == AXES)
        return run(d, p, 1, err);
    for (int64_t first = 0; first < lesser(a.axes[axis].stride, a.axes[axis].x); first++) {
        Product phase = p;
        take_phase(phase, a, axis, first);
        MS_TRY(run_phases(d, a, phase, axis + 1, err));
    }
    return MS_OK;
}

ms_status transpose_flat(ms_cuda *d, const ms_conv_args &a, ms_error *err) {
    int64_t x = pitch_of(a, MS_CONV_FOR_X), y = pitch_of(a, MS_CONV_FOR_Y), taps = pitch_of(a, MS_CONV_FOR_WEIGHT);
    Product p = product_of(a, MS_CONV_FOR_Y);
    p.rows = (int)a.in;
    p.left = a.weight;
    p.left_rows = {0, a.out * a.in * taps, taps};
    p.result_rows = {0, a.in * x, x};
    p.columns = {(unsigned)a.batch, {}, a.groups * a.in * x, a.groups * a.out * y, {}, {}, {}};
    p.depth = {(unsigned)a.out, {}, a.in * taps, y, {}, {}, {}};
    return run_phases(d, a, p, 0, err);
}

/* Periodic axes are made with their padding, in scratch memory, and then folded. */
ms_status transpose(ms_cuda *d, const ms_conv_args &a, ms_error *err) {
    ms_conv_args padded = a;
    bool wraps = false;
    for (ms_conv_axis &axis : padded.axes) {
        wraps |= axis.circular;
        axis = axis.circular ? ms_conv_padded_axis(axis) : axis;
    }
    if (!wraps)
        return transpose_flat(d, a, err);
    padded.bias = nullptr;
    padded.result = {};
    padded.result.dtype = MS_F32;
    MS_TRY(ms_cuda_scratch(d, ms_conv_count(&padded, MS_CONV_FOR_X) * sizeof(float), &padded.result.data, err));
    MS_TRY(transpose_flat(d, padded, err));
    return ms_cuda_finish_conv(d, &a, &padded, MS_CONV_FOR_X, err);
}

} // namespace

ms_status ms_cuda_plain_conv(ms_cuda *d, const ms_conv_args *a, ms_conv_kind kind, ms_error *err) {
    if (kind == MS_CONV_FOR_Y)
        return run(d, forward_product(*a), 1, err);
    return kind == MS_CONV_FOR_X ? transpose(d, *a, err) : weight_grad(d, *a, err);
}
