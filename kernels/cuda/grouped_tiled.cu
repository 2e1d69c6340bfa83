/* Grouped products on tensor cores.
 *
 * Each of a block's four warps keeps a quarter of the tile in registers. The factors pass through a ring of stages in
 * shared memory, 32 of the depth in each, and the later stages arrive while the first is used. In the same way a warp
 * loads one half of a stage into registers while it multiplies the half before. */
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/grouped.cuh"
#include "kernels/cuda/tensor_core.cuh"

using namespace ms;
using namespace ms::grouped;

namespace {

using Element = uint16_t; /* either type, where it is only moved */

constexpr int SIDE = 128, QUARTER = SIDE / 2, THREADS = 4 * WARP;
constexpr int STEP = 32, HALF = STEP / 2, STAGES = 4;
constexpr int LINE = 8;            /* elements in 16 bytes */
constexpr int PANEL = SIDE * STEP; /* a factor's elements in a stage */
constexpr int PIECES = QUARTER / 16;
constexpr size_t SHARED_BYTES = sizeof(Element) * STAGES * 2 * PANEL;
static_assert(SHARED_BYTES >= sizeof(float) * SIDE * SIDE, "the result leaves through the same memory");

using Sums = float[QUARTER / 8][QUARTER / 8][2]; /* by 8 x 8 matrix */

/* A factor's part of a stage. It lies as in global memory: [SIDE, STEP], or turned [STEP, SIDE]. */
template <bool TURNED>
struct Panel {
    static constexpr int COLUMNS = TURNED ? SIDE : STEP, LINES = COLUMNS / LINE;
    static constexpr int ROWS_AT_ONCE = THREADS / LINES, PASSES = PANEL / LINE / THREADS;

    /* A row's lines are permuted, so that the same line of eight rows is in different banks. */
    __device__ static int at(unsigned row, unsigned line) {
        return row * COLUMNS + (line ^ (TURNED ? row % 8 : row / 2 % 4)) * LINE;
    }

    /* This thread's first line of the next step, and how much of the factor lies below it and to its right. */
    const Element *next;
    int pitch, rows, columns;

    __device__ Panel(const Factor &f, int depth) : pitch(f.pitch) {
        int row = threadIdx.x / LINES, column = threadIdx.x % LINES * LINE;
        next = (const Element *)f.data + f.start + (row * pitch + column);
        rows = (TURNED ? depth : f.size) - row;
        columns = (TURNED ? f.size : depth) - column;
    }

    /* The next step, with zeros beyond the factor's edges. */
    template <bool WHOLE_LINES>
    __device__ void fetch(Element *panel) {
        Element *own = panel + at(threadIdx.x / LINES, threadIdx.x % LINES);
#pragma unroll(WHOLE_LINES ? PASSES : 1)
        for (int down = 0; down < PASSES * ROWS_AT_ONCE; down += ROWS_AT_ONCE) {
            const Element *from = next + down * pitch;
            if constexpr (WHOLE_LINES) {
                start_copy(own + down * COLUMNS, from, down >= rows || columns <= 0);
            } else {
                Pack<Element, LINE> line;
#pragma unroll
                for (int i = 0; i < LINE; i++)
                    line.at[i] = down < rows && i < columns ? from[i] : 0;
                store_pack(own + down * COLUMNS, line);
            }
        }
        next += TURNED ? STEP * pitch : STEP;
        (TURNED ? rows : columns) -= STEP;
    }

    /* A warp's 16 x 16 piece: this lane's matrix of the four starts at (i, k). */
    __device__ static void load_piece(uint32_t (&to)[4], const Element *panel, unsigned i, unsigned k) {
        unsigned row = threadIdx.x % 8;
        load_matrices<TURNED>(to, panel + (TURNED ? at(k + row, i / LINE) : at(i + row, k / LINE)));
    }
};

/* A warp's part of both factors, for half a stage. Each piece is 16 x 16, in the order that multiply_add takes. */
template <class Left, class Right>
struct Fragments {
    uint32_t left[PIECES][4], right[PIECES][4];

    __device__ void load(const Element *stage, unsigned row, unsigned column, unsigned k) {
        unsigned odd = threadIdx.x & 8, late = threadIdx.x / 2 & 8; /* 8 for matrices 1 and 3, and for 2 and 3 */
#pragma unroll
        for (int p = 0; p < PIECES; p++) {
            Left::load_piece(left[p], stage, row + 16 * p + odd, k + late);
            Right::load_piece(right[p], stage + PANEL, column + 16 * p + late, k + odd);
        }
    }

    template <class T>
    __device__ void add_product(Sums &sums) const {
#pragma unroll
        for (int i = 0; i < PIECES; i++)
#pragma unroll
            for (int j = 0; j < 2 * PIECES; j++)
                multiply_add<T>(sums[2 * i][j], sums[2 * i + 1][j], left[i], &right[j / 2][j % 2 * 2]);
    }
};

/* Where the result waits in shared memory, with groups of 8 columns permuted like a panel's lines. */
__device__ inline int on_board(unsigned row, unsigned column) {
    return row * SIDE + (column ^ row % 4 * 8);
}

__device__ inline void put_on_board(float *board, const Sums &sums, unsigned row, unsigned column) {
    unsigned lane = threadIdx.x % WARP;
#pragma unroll
    for (int i = 0; i < QUARTER / 8; i++)
#pragma unroll
        for (int j = 0; j < QUARTER / 8; j++)
            store(board + on_board(row + 8 * i + lane / 4, column + 8 * j + lane % 4 * 2), sums[i][j]);
}

/* A warp writes whole rows. It reads several addends first, because a read cannot pass a write to the same array. */
template <class T>
__device__ inline void write_wide(const ms_accumulator &result, const Tile &tile, const float *board) {
    constexpr int N = SIDE / WARP, ROWS = 8;
    int column = threadIdx.x % WARP * N, rows = column < tile.right.size ? tile.left.size : 0;
    for (int top = threadIdx.x / WARP * ROWS; top < rows; top += THREADS / WARP * ROWS) {
        int64_t start = tile.start + (top * tile.pitch + column);
        Pack<T, N> addends[ROWS] = {};
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            if (result.addend && top + i < rows)
                addends[i] = load_pack<N>((const T *)result.addend + start + i * tile.pitch);
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            float sums[N], addend[N];
            load(board + on_board(top + i, column), sums);
            widen(addends[i], addend);
            accumulate(sums, addend);
            if (top + i < rows)
                store((T *)result.data + start + i * tile.pitch, sums);
        }
    }
}

__device__ inline void write_narrow(const ms_accumulator &result, const Tile &tile, const float *board) {
    static_assert(THREADS == SIDE, "a thread for each column");
    int column = threadIdx.x;
    for (int row = 0; row < tile.left.size && column < tile.right.size; row++)
        store_accumulator(result, tile.start + (row * tile.pitch + column), board[on_board(row, column)]);
}

/* `wide` says that all rows are whole, aligned lines. */
template <class T, ms_grouped_kind KIND>
__global__ void __launch_bounds__(THREADS, 2) multiply(const __grid_constant__ Tiling<SIDE> tiling, bool wide) {
    using Left = Panel<KIND == MS_GROUPED_WEIGHT_GRAD>;
    using Right = Panel<KIND != MS_GROUPED_FORWARD>;
    const Tile tile = tiling.own_tile(KIND);
    if (tile.is_empty())
        return;
    Left left(tile.left, tile.depth);
    Right right(tile.right, tile.depth);
    auto stage = [](unsigned step) { return dynamic_shared<Element>() + step % STAGES * 2 * PANEL; };
    auto fetch = [&](int step) {
        if (step * STEP < tile.depth && wide) {
            left.template fetch<true>(stage(step));
            right.template fetch<true>(stage(step) + PANEL);
        } else if (step * STEP < tile.depth) {
            left.template fetch<false>(stage(step));
            right.template fetch<false>(stage(step) + PANEL);
        }
        end_batch();
    };
    int row = threadIdx.x / WARP / 2 * QUARTER, column = threadIdx.x / WARP % 2 * QUARTER;
    bool has_work = row < tile.left.size && column < tile.right.size;
    Sums sums = {};
    Fragments<Left, Right> early, late;

#pragma unroll 1
    for (int step = 0; step < STAGES - 1; step++)
        fetch(step);
    wait_for_batches<STAGES - 2>();
    __syncthreads();
    early.load(stage(0), row, column, 0);
    for (int step = 0; step * STEP < tile.depth; step++) {
        fetch(step + STAGES - 1); /* into the stage that was last read before the barrier */
        if (has_work) {
            late.load(stage(step), row, column, HALF);
            early.template add_product<T>(sums);
        }
        wait_for_batches<STAGES - 2>();
        __syncthreads();
        if (has_work) {
            early.load(stage(step + 1), row, column, 0); /* unused after the last step */
            late.template add_product<T>(sums);
        }
    }

    float *board = dynamic_shared<float>();
    __syncthreads();
    if (has_work)
        put_on_board(board, sums, row, column);
    __syncthreads();
    if (!wide)
        write_narrow(tiling.a.result, tile, board);
    else if (tiling.a.result.dtype == MS_F32)
        write_wide<float>(tiling.a.result, tile, board);
    else
        write_wide<T>(tiling.a.result, tile, board);
}

template <class T>
auto kernel_for(ms_grouped_kind kind) {
    return kind == MS_GROUPED_FORWARD      ? multiply<T, MS_GROUPED_FORWARD>
           : kind == MS_GROUPED_INPUT_GRAD ? multiply<T, MS_GROUPED_INPUT_GRAD>
                                           : multiply<T, MS_GROUPED_WEIGHT_GRAD>;
}

} // namespace

/* About four waves of blocks, so that the last one matters little, if each part is still worth a block. */
int ms_cuda_grouped_parts(const ms_cuda *d, const ms_grouped_args *a, ms_grouped_kind kind) {
    constexpr int64_t BLOCKS_EACH = 4 * 2, LEAST_ROWS = 256;
    int64_t tiles = a->experts * ceil_div(a->out, SIDE) * ceil_div(a->in, SIDE);
    if (kind != MS_GROUPED_WEIGHT_GRAD || tiles == 0)
        return 1;
    return (int)greater<int64_t>(lesser(BLOCKS_EACH * d->multiprocessors / tiles, a->rows / a->experts / LEAST_ROWS),
                                 1);
}

ms_status ms_cuda_tiled_grouped(ms_cuda *d, const ms_grouped_args *a, ms_grouped_kind kind, int parts, ms_error *err) {
    Tiling<SIDE> tiling = {*a, 0, 0};
    MS_TRY(tiling.cover(kind, err));
    int64_t count = parts > 1 ? a->experts * a->out * a->in : 0;
    ms_accumulator &to = tiling.a.result;
    if (parts > 1) {
        to = {nullptr, nullptr, MS_F32};
        MS_TRY(ms_cuda_scratch(d, sizeof(float) * parts * count, &to.data, err));
    }
    bool wide = (a->in | a->out) % LINE == 0 && aligned(a->x, a->weight, a->dy, to.data, to.addend);
    MS_TRY(launch(d, err, a->dtype == MS_BF16 ? kernel_for<bf16>(kind) : kernel_for<f16>(kind),
                  {dim3(tiling.blocks(), parts), THREADS, SHARED_BYTES}, tiling, wide));
    return ms_cuda_add_parts(d, (const float *)to.data, parts, 1, count, a->result, count, err);
}
