/* The passes behind ms_lower, in the order in which they run. Each rewrites one working copy of the program, and
 * reports through its builder. */
#ifndef MS_PASSES_H
#define MS_PASSES_H

#include "vm/graph/edit.h"
#include "vm/passes/lower.h"

typedef struct ms_lowering {
    ms_builder b;
    ms_lowered *out;
    const ms_layout *layout; /* NULL for a per-rank program */
    bool fetch_own_rows;
    const ms_fetched_blocks *fetch_blocks;
    ms_mesh *mesh;     /* the program's copy of the layout's */
    bool microbatched; /* some rank has more than one, or there is a pipeline */
    ms_dtype reduce_dtype;
    int64_t batch_rows, logit_bytes;
    int64_t most_rows;          /* in a microbatch of any rank */
    struct ms_placing *placing; /* the placement pass's table, while it runs */
} ms_lowering;

/* Appends the gradient of `loss`, from `seed` (NULL is 1). Each part of a trainable parameter's gradient is accumulated
 * as soon as it exists. */
void ms_pass_backward(ms_lowering *l, ms_value *loss, ms_value *seed, ms_var *const *trainable, int count);

/* Drops the ops that lead to no port, no effect and not to `keep` (may be NULL). */
void ms_pass_prune(ms_lowering *l, const ms_value *keep);

/* Lets a head skip the rows that its loss does not score. */
void ms_pass_unscored(ms_lowering *l);

/* Gives every value its placements. Afterwards a `place` op converts its input on exactly one axis. */
void ms_pass_place(ms_lowering *l);

/* Takes 16-bit partial sums in fp32, wherever ms_has_wide_terms says so. */
void ms_pass_widen(ms_lowering *l);

/* Has a pushed op write an output in `dtype`. `wide` was just emitted from that output: the two change places, so
 * its op makes the value that readers know. Gives `wide`, which may be NULL. */
ms_value *ms_write_wider(ms_op *op, int output, ms_value *wide, ms_dtype dtype);

/* Whether a partial sum's terms on this axis are kept in fp32, whatever its dtype. */
bool ms_has_wide_terms(const ms_lowering *l, const ms_value *value, int axis);

/* In a reproducible program, takes the sums over microbatches and ranks in MS_BINS. */
void ms_pass_bin(ms_lowering *l);
void ms_choose_bin_width(ms_lowering *l); /* once the gradients are there */
ms_value *ms_to_bins(ms_lowering *l, ms_value *x);

static inline bool ms_is_reproducible(const ms_lowering *l) {
    return l->layout && l->layout->reproducible;
}

/* Sorts the ops into those before, in and after the loop over microbatches. */
void ms_pass_microbatch(ms_lowering *l);
void ms_sort_by_phase(ms_lowering *l);

/* Sorts the rows of a mixture by expert, and exchanges them where ranks hold different experts. */
void ms_pass_route(ms_lowering *l);

void ms_pass_recompute(ms_lowering *l, const ms_request *request);

/* Gathers a sharded parameter again for each layer that reads it, in each direction. */
void ms_pass_regather(ms_lowering *l);

/* Keeps this rank's stages of a pipeline. */
void ms_pass_stage(ms_lowering *l);

/* Shrinks shapes to this rank's slices, and turns conversions into collectives and copies. */
void ms_pass_localize(ms_lowering *l);

/* Lays out what crosses each cut of a pipeline. */
void ms_pass_pack_boxes(ms_lowering *l);

/* These move ops, perhaps a collective, so they are for logical programs only. The first runs a head and its loss in
 * chunks of rows, and the second joins a loss with its gradient. */
void ms_pass_head(ms_lowering *l);
void ms_pass_with_forward(ms_lowering *l);

/* Fusion: see fusion.h. These drop repeated ops, fold ops into their neighbours, join those that share an operand, and
 * chain element-wise ones. */
void ms_pass_common(ms_lowering *l);
void ms_pass_fuse(ms_lowering *l);
void ms_pass_join(ms_lowering *l);
void ms_pass_chain(ms_lowering *l);

/* Makes optional outputs that nothing reads absent. Last, because rules expect every output. */
void ms_pass_trim(ms_lowering *l);

/* Splits a logical program's collectives into starts and waits, with other ops between. No pass may follow it. */
void ms_pass_overlap(ms_lowering *l);

void ms_add_port(ms_lowering *l, ms_port_kind kind, int index, const ms_var *var, ms_value *value);

static inline bool ms_port_is_result(const ms_port *port) {
    return port->kind != MS_PORT_FEED && port->kind != MS_PORT_LOAD && port->kind != MS_PORT_LOSS_SCALE &&
           port->kind != MS_PORT_INBOX;
}

/* By value id: how many ops and ports read it. NULL once the builder has failed. */
int *ms_count_readers(ms_lowering *l);

static inline bool ms_splits_rows(const ms_lowering *l, int axis) {
    return l->mesh->axes[axis].kind != MS_AXIS_MODEL;
}

static inline bool ms_runs_in_time(const ms_lowering *l, int axis) {
    return l->mesh->axes[axis].kind == MS_AXIS_TIME;
}

static inline bool ms_only_stores(const ms_lowering *l, int axis) {
    return l->mesh->axes[axis].kind == MS_AXIS_STORAGE;
}

/* Whether values can differ along this axis at all. */
static inline bool ms_axis_active(const ms_lowering *l, int axis) {
    return ms_runs_in_time(l, axis) ? l->microbatched : l->mesh->axes[axis].size > 1;
}

/* How a value differs from one microbatch to the next. */
static inline ms_placement ms_in_time(const ms_lowering *l, const ms_value *value) {
    int last = l->mesh->count - 1;
    return last >= 0 && ms_runs_in_time(l, last) ? value->placement[last] : (ms_placement){0};
}

static inline bool ms_splits_dim(ms_placement p, int dim) {
    return p.kind == MS_SPLIT && p.dim == dim;
}

static inline bool ms_same_placement(ms_placement a, ms_placement b) {
    return a.kind == b.kind && a.dim == b.dim && a.parts == b.parts && a.by_rows == b.by_rows &&
           a.outermost == b.outermost && a.folded == b.folded && a.combine == b.combine;
}

/* Whether it is a split of a stored variable or its gradient that no op works on. */
static inline bool ms_is_stored_split(const ms_lowering *l, int axis, ms_placement p) {
    return ms_only_stores(l, axis) && p.kind == MS_SPLIT;
}

/* What a conversion on this axis starts from. A gradient that is a term on the axes that a storage axis lies across is
 * one on that axis too. */
static inline ms_placement ms_converted_from(const ms_lowering *l, const ms_value *value, int axis) {
    if (ms_only_stores(l, axis) && value->placement[axis].kind == MS_REPLICATED)
        for (int other = 0; other < axis; other++)
            if (l->mesh->axes[other].gradient == MS_GRADIENT_PARTIAL && value->placement[other].kind == MS_PARTIAL)
                return value->placement[other];
    return value->placement[axis];
}

/* The axis on which a conversion acts. */
static inline int ms_converted_axis(const ms_op *op) {
    int axis = 0;
    while (axis < MS_MAX_AXES - 1 && ms_same_placement(op->in[0]->placement[axis], op->out[0]->placement[axis]))
        axis++;
    return axis;
}

#endif
