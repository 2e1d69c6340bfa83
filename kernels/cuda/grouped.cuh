/* How a grouped product is shared out, without the host reading the offsets.
 *
 * A block makes one square tile of the result, and sums over its depth in order. No tile has rows of two experts.
 * The grid has room for the most tiles that any offsets could need, and a block that gets none ends at once. */
#ifndef MS_CUDA_GROUPED_CUH
#define MS_CUDA_GROUPED_CUH

#include "kernels/cuda/grouped.h"
#include "kernels/cuda/kernel.cuh"

namespace ms::grouped {

/* Neighbouring blocks cover this many tiles downwards before they move right, so that they share both factors in L2. */
constexpr unsigned BAND = 8;

/* A tile's part of a factor. Element (i, k), for i < size and k < depth, is at start + i * pitch + k, or if the factor
 * is turned at start + k * pitch + i. */
struct Factor {
    const void *data;
    int64_t start;
    int pitch, size;
    bool turned;
};

/* result (i, j) = the sum over k of left (i, k) * right (j, k), at start + i * pitch + j. */
struct Tile {
    Factor left, right;
    int depth, pitch;
    int64_t start;

    __device__ bool is_empty() const { return left.size <= 0; }
};

/* Expert e's tiles are numbered from here, which leaves it enough, since it wastes at most one. The spare rows count as
 * a last expert. */
template <int SIDE>
__device__ inline int64_t first_tile(const ms_grouped_args &a, int64_t expert) {
    return a.offsets[expert] / SIDE + expert;
}

template <int SIDE>
__device__ inline int64_t owner_of(const ms_grouped_args &a, int64_t tile) {
    int64_t low = 0, high = a.experts;
    while (low < high) {
        int64_t middle = (low + high + 1) / 2;
        if (first_tile<SIDE>(a, middle) <= tile)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

template <int SIDE>
struct Tiling {
    ms_grouped_args a;
    unsigned down, across; /* in tiles. A weight gradient's experts lie below each other */

    ms_status cover(ms_grouped_kind kind, ms_error *err) {
        int64_t rows = kind == MS_GROUPED_WEIGHT_GRAD ? a.experts * ceil_div(a.out, SIDE)
                       : a.rows > 0                   ? a.rows / SIDE + a.experts + a.clear
                                                      : 0;
        int64_t columns = ceil_div(kind == MS_GROUPED_FORWARD ? a.out : a.in, SIDE);
        if (greater(a.rows, rows * columns) >= 1 << 30 || greater(a.in, a.out) >= 1 << 22)
            return ms_fail(err, MS_ESHAPE,
                           "a grouped matmul on a GPU takes under 2^30 rows and tiles, and widths under 2^22, not "
                           "%lld rows and weights [%lld, %lld, %lld]",
                           (long long)a.rows, (long long)a.experts, (long long)a.out, (long long)a.in);
        down = (unsigned)rows;
        across = (unsigned)columns;
        return MS_OK;
    }

    unsigned blocks() const { return down * across; }

    __device__ static int within(int64_t left) { return (int)lesser<int64_t>(left, SIDE); }

    /* blockIdx.y picks a part of each expert's rows, and the result is [gridDim.y, experts, out, in]. */
    __device__ Tile of_weights(unsigned row_tile, int64_t column) const {
        unsigned each = (unsigned)ceil_div(a.out, SIDE);
        int64_t expert = row_tile / each, row = (int64_t)(row_tile % each) * SIDE;
        int count = (int)(a.offsets[expert + 1] - a.offsets[expert]), share = (count + gridDim.y - 1) / gridDim.y;
        int before = lesser<int>(blockIdx.y * share, count);
        int64_t first = a.offsets[expert] + before;
        return {{a.dy, first * a.out + row, (int)a.out, within(a.out - row), true},
                {a.x, first * a.in + column, (int)a.in, within(a.in - column), true},
                lesser(count - before, share),
                (int)a.in,
                ((blockIdx.y * a.experts + expert) * a.out + row) * a.in + column};
    }

    __device__ Tile of_rows(unsigned row_tile, int64_t column, bool forward) const {
        int64_t expert = owner_of<SIDE>(a, row_tile);
        int64_t row = a.offsets[expert] + (row_tile - first_tile<SIDE>(a, expert)) * SIDE;
        bool spare = expert == a.experts;
        int64_t end = !spare ? a.offsets[expert + 1] : a.clear ? a.rows : 0;
        int64_t depth = forward ? a.in : a.out, width = forward ? a.out : a.in;
        return {{forward ? a.x : a.dy, row * depth, (int)depth, within(end - row), false},
                {a.weight, expert * a.out * a.in + (forward ? column * a.in : column), (int)a.in,
                 within(width - column), !forward},
                spare ? 0 : (int)depth,
                (int)width,
                row * width + column};
    }

    __device__ Tile own_tile(ms_grouped_kind kind) const {
        unsigned top = blockIdx.x / (BAND * across) * BAND, height = lesser(down - top, BAND);
        unsigned in_band = blockIdx.x - top * across, row_tile = top + in_band % height;
        int64_t column = (int64_t)(in_band / height) * SIDE;
        return kind == MS_GROUPED_WEIGHT_GRAD ? of_weights(row_tile, column)
                                              : of_rows(row_tile, column, kind == MS_GROUPED_FORWARD);
    }
};

} // namespace ms::grouped
#endif
