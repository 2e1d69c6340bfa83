/* What the fusion passes share. They work on the per-rank program, so users' own layers gain as much as the built-in
 * ones. All ranks must fuse alike, since the order of their collectives follows from the list of ops: so these passes
 * go by logical shapes and placements, never by a slice's size. */
#ifndef MS_FUSION_H
#define MS_FUSION_H

#include "vm/passes/order.h"

typedef struct ms_fusion {
    ms_order o;
    ms_port **gradient; /* by value id: the port that it accumulates into */
    int last_barrier;   /* the latest that the pass has met, or -1. Its loop over the ops sets this */
    ms_pool pool;       /* for a pass's own tables */
} ms_fusion;

/* Takes the program's ops, and indexes them. If this succeeds, ms_end_fusion puts those that are left back. */
bool ms_begin_fusion(ms_lowering *l, ms_fusion *f);
void ms_end_fusion(ms_fusion *f);

/* Zeroed, until the end of the pass. NULL stops the builder. */
void *ms_fusion_alloc(ms_fusion *f, size_t bytes);
#define MS_FUSION_NEW(f, type, count) ((type *)ms_fusion_alloc(f, sizeof(type) * (size_t)(count)))

/* Whether the ops at two places may run as one: they are near each other, in one layer and direction, with no barrier
 * between them. Moving an op further would keep its operands alive for too long. */
bool ms_are_neighbours(const ms_fusion *f, int first, int second);

/* A new op that runs where `like` does, with room for so many operands. NULL once the builder has failed. */
ms_op *ms_new_fused_op(ms_fusion *f, const ms_op_def *def, int n_in, int n_out, const ms_op *like);

/* Whether two values have one shape on every rank, in every microbatch. */
bool ms_same_extents(const ms_value *a, const ms_value *b);

#endif
