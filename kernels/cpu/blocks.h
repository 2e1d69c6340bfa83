/* A matrix product whose result is cut into blocks, each of which is one thread's item of ms_cpu_each. Unless CBLAS
 * multiplies them, the bits of the result depend on the depth of the slabs, and not on the blocks. */
#ifndef MS_CPU_BLOCKS_H
#define MS_CPU_BLOCKS_H

#include "kernels/cpu/product.h"

enum { MS_USES_BLAS = MS_LANES < 8 && !MS_NEON };

typedef struct ms_blocks {
    ms_device *device;
    const ms_matmul_args *args;
    int64_t rows, columns, depth; /* of a full block and slab; lowering one needs no more scratch memory */
    int64_t row_blocks, column_blocks;
    int64_t deepest; /* slab that suits the cache */
    bool paired;
    /* Slabs may gather some stored rows: a's along m, or both's along k. */
    enum { MS_ALL_ROWS, MS_LIVE_M, MS_LIVE_K } takes;
    const int64_t *live; /* those rows, which args counts */
} ms_blocks;

static inline int64_t ms_offset_of(const ms_matrix *x, int64_t batch, int64_t row, int64_t column) {
    return batch * x->batch_stride + (x->transposed ? column * x->pitch + row : row * x->pitch + column);
}

/* Cycles for one element of the result. */
static inline int64_t ms_element_cost(const ms_matmul_args *a) {
    return a->k / MS_PANEL + 1;
}

/* The size of the fewest even pieces of `count` that are at most `most`. */
static inline int64_t ms_even_share(int64_t count, int64_t most) {
    return count == 0 ? 0 : ms_divide_up(count, ms_divide_up(count, most));
}

#define ms_cpu_cut_blocks MS_PER_ISA(ms_cpu_cut_blocks)
#define ms_cpu_block_scratch MS_PER_ISA(ms_cpu_block_scratch)
#define ms_cpu_multiply_block MS_PER_ISA(ms_cpu_multiply_block)

/* The blocks of a result that is not empty which let `threads` finish soonest. They borrow `a`. */
ms_blocks ms_cpu_cut_blocks(ms_device *d, const ms_matmul_args *a, int threads);

/* The floats to reserve for each thread. */
int64_t ms_cpu_block_scratch(const ms_blocks *p);

/* Block part.begin of the ms_blocks that `context` is. They are counted by batch, then row, then column. */
ms_cpu_body ms_cpu_multiply_block;

#endif
