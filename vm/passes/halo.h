/* A dimension in blocks, for ops with a stencil. halo.c places those ops and gives their inputs halos; blocks.c finds
 * what each rank has and needs, and makes the exchange. */
#ifndef MS_HALO_H
#define MS_HALO_H

#include "vm/passes/passes.h"

/* Each rank's extent along a dimension. A rank's index has a digit for each mesh axis that splits it. */
typedef struct ms_blocks {
    int dim;
    int64_t size;
    int n_axes, axes[MS_MAX_AXES]; /* from the outside in */
    int ranks, own;
    ms_extent *of;
} ms_blocks;

/* False once the builder has failed. */
bool ms_find_blocks(ms_lowering *l, const ms_placement *placements, int dim, int64_t size, ms_blocks *out);
/* Replaces each block of a result by what it reads of an input of this size. */
void ms_reach(ms_blocks *blocks, ms_stencil stencil, int64_t size);
bool ms_same_blocks(const ms_blocks *a, const ms_blocks *b);

/* Until it is localized, the op `halo` stands for the whole exchange. Its result is placed as its input is, and
 * `reader` is what decides its extents. */
typedef struct ms_halo {
    int dim;
    ms_stencil stencil;
    int64_t size;                     /* of the reader's result */
    ms_placement reader[MS_MAX_AXES]; /* and its placements */
} ms_halo;

ms_value *ms_emit_halo(ms_lowering *l, ms_value *x, const ms_halo *halo);
bool ms_is_halo(const ms_op *op, const ms_halo *halo);

/* For a `halo`, or a `place` between two splits of one dimension: pushes the ops that bring what other ranks have, and
 * makes `op` the one that joins it all. */
void ms_exchange_blocks(ms_lowering *l, ms_op *op);

/* What rank r of an axis with this split has of `outer`, in a dimension of this size. */
static inline ms_extent ms_share_on(const ms_axis *axis, ms_placement split, int64_t size, ms_extent outer, int r) {
    int64_t unit = size / split.parts;
    if (!split.by_rows || !axis->first_row)
        return ms_share(outer, unit, axis->size, r);
    return (ms_extent){outer.first + unit * axis->first_row[r], unit * (axis->first_row[r + 1] - axis->first_row[r])};
}

#endif
