/* Places an op with a stencil: where its rule alone would gather a dimension, ranks keep their blocks and the inputs
 * get halos. */
#include "vm/passes/halo.h"

#include "vm/passes/placing.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* One op along one dimension. */
typedef struct sliding {
    const ms_op *op;
    int dim;
    ms_stencil in[MS_MAX_SLOTS];
    const ms_value *counted; /* whose positions the stencils start from: the result, or the input that is summed over */
} sliding;

static bool reads(const sliding *s, int input) {
    return s->op->in[input] && s->in[input].spread > 0;
}

static bool find_stencils(const ms_op *op, int dim, sliding *s) {
    *s = (sliding){.op = op, .dim = dim, .counted = op->out[0]};
    if (!op->def->stencil(op, dim, s->in))
        return false;
    bool has_positions = true;
    for (int i = 0; i < op->n_in; i++) {
        s->counted = reads(s, i) && s->in[i].summed ? op->in[i] : s->counted;
        has_positions &= !reads(s, i) || op->in[i]->desc.dims[dim] > 0;
    }
    return has_positions && s->counted->desc.dims[dim] > 0;
}

/* Rows lie as they were given, so blocks of them may have any size. A rank knows all of those only on a lone axis. */
static bool can_slide_rows(const ms_lowering *l, const sliding *s, int input) {
    int axes = 0;
    for (int axis = 0; axis < l->mesh->count; axis++)
        axes += s->op->in[input]->placement[axis].by_rows;
    return s->in[input].far && s->op->n_in == 1 && axes == 1 && !l->microbatched;
}

/* The split that the op keeps on an axis where it would otherwise gather and repeat its work; or replicated. */
static ms_placement kept_split(const ms_lowering *l, const sliding *s, const ms_choice *c) {
    ms_placement kept = {0};
    for (int i = s->op->n_in - 1; c->gathers && i >= 0; i--) {
        ms_placement have = c->rule.have[i];
        if (c->want[i].kind != MS_REPLICATED)
            return (ms_placement){0};
        if (reads(s, i) && ms_splits_dim(have, s->dim) && (!have.by_rows || can_slide_rows(l, s, i)))
            kept = have;
    }
    return kept;
}

static bool lies_on(const ms_value *value, int dim, const ms_placement kept[MS_MAX_AXES]) {
    for (int axis = 0; axis < MS_MAX_AXES; axis++) {
        ms_placement p = ms_splits_dim(value->placement[axis], dim) ? value->placement[axis] : (ms_placement){0};
        if (p.kind != kept[axis].kind || p.outermost != kept[axis].outermost || p.folded)
            return false;
    }
    return true;
}

/* A value takes the blocks of an input of its size. Any other size is shared evenly, so that it lies alike however it
 * was reached, and a skip connection moves nothing. */
static void share(const ms_lowering *l, const sliding *s, const ms_value *value, const ms_placement kept[MS_MAX_AXES],
                  ms_placement out[MS_MAX_AXES]) {
    int64_t size = value->desc.dims[s->dim];
    const ms_value *like = NULL;
    for (int i = 0; i < s->op->n_in; i++) {
        const ms_value *x = s->op->in[i];
        if (reads(s, i) && x->desc.dims[s->dim] == size && lies_on(x, s->dim, kept) && (!like || x == value))
            like = x;
    }
    memset(out, 0, MS_MAX_AXES * sizeof *out);
    int order[MS_MAX_AXES] = {0};
    ms_nesting_order(kept, l->mesh->count, order);
    for (int at = 0; at < l->mesh->count; at++) {
        int axis = order[at];
        ms_placement even = {.kind = MS_SPLIT, .dim = s->dim, .parts = size, .outermost = kept[axis].outermost};
        if (kept[axis].kind == MS_SPLIT && like)
            out[axis] = like->placement[axis];
        else if (kept[axis].kind == MS_SPLIT)
            ms_add_split(l, &value->desc, out, axis, even);
    }
}

static int64_t thinnest(const ms_blocks *blocks) {
    int64_t least = blocks->size;
    for (int r = 0; r < blocks->ranks; r++)
        least = blocks->of[r].count < least ? blocks->of[r].count : least;
    return least;
}

/* Whether a period of the input is one of the result. */
static bool lines_up(ms_stencil s, int64_t input_size, int64_t size) {
    return !s.periodic || input_size * s.spread == size * s.stride;
}

/* A gradient may arrive in blocks that forward never had, and would have refused. It is then gathered. */
static bool suits_backward(ms_lowering *l, const sliding *s, const ms_placement made[MS_MAX_AXES]) {
    ms_blocks blocks;
    bool suits = ms_find_blocks(l, made, s->dim, s->counted->desc.dims[s->dim], &blocks);
    for (int i = 0; suits && i < s->op->n_in; i++)
        if (reads(s, i) && !s->in[i].far)
            suits = thinnest(&blocks) > 0 && lines_up(s->in[i], s->op->in[i]->desc.dims[s->dim], blocks.size);
    return suits;
}

static void keep_blocks(ms_lowering *l, const sliding *s, ms_choice *choices) {
    const ms_op *op = s->op;
    ms_placement kept[MS_MAX_AXES] = {0}, blocks[MS_MAX_AXES], made[MS_MAX_AXES];
    for (int axis = 0; axis < l->mesh->count; axis++)
        kept[axis] = kept_split(l, s, &choices[axis]);
    share(l, s, s->counted, kept, made);
    if ((op->source.role & MS_BACKWARD) && !suits_backward(l, s, made))
        return;
    for (int axis = 0; axis < l->mesh->count; axis++) {
        choices[axis].gathers &= kept[axis].kind != MS_SPLIT;
        for (int i = 0; i < op->n_out && kept[axis].kind == MS_SPLIT; i++)
            choices[axis].made[i] = s->counted == op->out[0] ? made[axis] : (ms_placement){.kind = MS_PARTIAL};
    }
    for (int i = 0; i < op->n_in; i++) {
        if (reads(s, i))
            share(l, s, op->in[i], kept, blocks);
        for (int axis = 0; axis < l->mesh->count; axis++)
            if (kept[axis].kind == MS_SPLIT && reads(s, i))
                choices[axis].want[i] = blocks[axis];
            else if (kept[axis].kind == MS_SPLIT)
                choices[axis].gathers |= choices[axis].rule.have[i].kind == MS_SPLIT;
    }
}

void ms_choose_blocks(ms_lowering *l, const ms_op *op, ms_choice *choices) {
    sliding s;
    for (int dim = 0; op->def->stencil && dim < op->out[0]->desc.ndim; dim++)
        if (find_stencils(op, dim, &s))
            keep_blocks(l, &s, choices);
}

/* Half of what neighbouring windows share, in the input's positions. */
static int64_t halo_width(ms_stencil s) {
    return s.window > s.stride ? ((s.window - s.stride + 1) / 2 + s.spread - 1) / s.spread : 0;
}

static void check_blocks(ms_lowering *l, const ms_value *x, ms_stencil s, const ms_blocks *have,
                         const ms_blocks *made) {
    char over[MS_MAX_AXES * (MS_AXIS_NAME + 20)] = "";
    for (int at = 0; at < have->n_axes; at++) {
        const ms_axis *axis = &l->mesh->axes[have->axes[at]];
        snprintf(over + strlen(over), sizeof over - strlen(over), "%s%s = %d", at ? " and " : "", axis->name,
                 axis->size);
    }
    const char *way_out = "split it over fewer ranks, use a larger grid, or make it whole first with ms.place";
    ms_text shape = ms_shape_str(&x->desc);
    if (thinnest(have) < halo_width(s))
        ms_builder_fail(&l->b, MS_ELAYOUT,
                        "axis %d of %s over %s leaves a block of %" PRId64 ", thinner than its halo of %" PRId64 "; %s",
                        have->dim + 1, shape.text, over, thinnest(have), halo_width(s), way_out);
    else if (thinnest(have) == 0 || thinnest(made) == 0)
        ms_builder_fail(&l->b, MS_ELAYOUT,
                        "axis %d of %s gives %" PRId64 " position%s, which over %s leaves a rank no block; %s",
                        have->dim + 1, shape.text, made->size, made->size == 1 ? "" : "s", over, way_out);
    else if (!lines_up(s, have->size, made->size))
        ms_builder_fail(&l->b, MS_ELAYOUT,
                        "axis %d of %s is periodic and gives %" PRId64 " positions at a stride of %" PRId64
                        ", so its blocks over %s do not line up; use a multiple of the stride and \"same\" padding, or "
                        "make it whole first with ms.place",
                        have->dim + 1, shape.text, made->size, s.stride * s.spread, over);
}

/* An op and its gradients share a halo. Other layers do not, since it cannot cross a pipeline's cut. */
static ms_value *with_halo(ms_lowering *l, ms_value *x, const ms_halo *halo) {
    ms_placed *placed = ms_placed_of(l, x);
    for (ms_value *made = placed ? placed->halo : NULL; made; made = ms_find_placed(l, made)->earlier_halo)
        if (made->producer->source.layer == l->b.source.layer && ms_is_halo(made->producer, halo))
            return made;
    ms_value *out = ms_emit_halo(l, x, halo);
    ms_placed *of_halo = out ? ms_placed_of(l, out) : NULL;
    if (!placed || !of_halo)
        return x;
    of_halo->earlier_halo = placed->halo;
    placed->halo = out;
    return out;
}

static void add_halo(ms_lowering *l, ms_op *op, const sliding *s, int input) {
    ms_value *x = op->in[input];
    ms_halo halo = {.dim = s->dim, .stencil = s->in[input], .size = s->counted->desc.dims[s->dim]};
    memcpy(halo.reader, s->counted->placement, sizeof halo.reader);
    ms_blocks have, need;
    if (!ms_find_blocks(l, x->placement, s->dim, x->desc.dims[s->dim], &have) || have.ranks == 1 ||
        !ms_find_blocks(l, halo.reader, s->dim, halo.size, &need))
        return;
    if (!halo.stencil.far && !(op->source.role & MS_BACKWARD))
        check_blocks(l, x, halo.stencil, &have, &need);
    ms_reach(&need, halo.stencil, have.size);
    if (!ms_same_blocks(&have, &need))
        op->in[input] = with_halo(l, x, &halo);
}

void ms_add_halos(ms_lowering *l, ms_op *op) {
    sliding s;
    for (int dim = 0; op->def->stencil && dim < op->out[0]->desc.ndim && l->b.status == MS_OK; dim++)
        if (find_stencils(op, dim, &s))
            for (int i = 0; i < op->n_in; i++)
                if (reads(&s, i))
                    add_halo(l, op, &s, i);
}
