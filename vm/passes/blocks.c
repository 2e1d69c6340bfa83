/* Brings each rank the part of a dimension that it needs, from the blocks that ranks have. Only what it lacks travels.
 * Where several mesh axes split the dimension, a piece crosses them one after the other. */
#include "vm/passes/halo.h"

#include <string.h>

bool ms_find_blocks(ms_lowering *l, const ms_placement *placements, int dim, int64_t size, ms_blocks *out) {
    int order[MS_MAX_AXES] = {0};
    ms_nesting_order(placements, l->mesh->count, order);
    *out = (ms_blocks){.dim = dim, .size = size, .ranks = 1};
    for (int at = 0; at < l->mesh->count; at++)
        if (ms_splits_dim(placements[order[at]], dim)) {
            const ms_axis *axis = &l->mesh->axes[order[at]];
            out->axes[out->n_axes++] = order[at];
            out->ranks *= axis->size;
            out->own = out->own * axis->size + axis->rank;
        }
    out->of = MS_BUILD_NEW(&l->b, ms_extent, out->ranks);
    for (int r = 0; out->of && r < out->ranks; r++) {
        out->of[r] = (ms_extent){0, size};
        for (int at = 0, inside = out->ranks; at < out->n_axes; at++) {
            const ms_axis *axis = &l->mesh->axes[out->axes[at]];
            inside /= axis->size;
            out->of[r] = ms_share_on(axis, placements[out->axes[at]], size, out->of[r], r / inside % axis->size);
        }
    }
    return out->of != NULL;
}

static int64_t floor_div(int64_t a, int64_t b) {
    return a / b - (a % b < 0);
}

static int64_t clamp(int64_t x, int64_t least, int64_t most) {
    return x < least ? least : x > most ? most : x;
}

void ms_reach(ms_blocks *blocks, ms_stencil s, int64_t size) {
    blocks->size = size;
    for (ms_extent *e = blocks->of; e < blocks->of + blocks->ranks; e++) {
        int64_t first = floor_div(e->first * s.stride - s.low, s.spread);
        int64_t last = floor_div((e->first + e->count - 1) * s.stride - s.low + s.window - 1, s.spread);
        last = last > first ? last : first; /* kernels need some input, even where they read none */
        if (!s.periodic) {
            first = clamp(first, 0, size - 1);
            last = clamp(last, 0, size - 1);
        }
        *e = (ms_extent){first, e->count > 0 ? last - first + 1 : 0};
    }
}

bool ms_same_blocks(const ms_blocks *a, const ms_blocks *b) {
    return a->ranks == b->ranks && memcmp(a->of, b->of, (size_t)a->ranks * sizeof *a->of) == 0;
}

/* An ms_halo, as the attribute `reader`. Its parts on each mesh axis come last. */
enum { SIZE, WINDOW, STRIDE, LOW, SPREAD, PERIODIC, PARTS, NUMBERS = PARTS + MS_MAX_AXES };

static void write_halo(const ms_halo *halo, int64_t numbers[NUMBERS]) {
    const ms_stencil *s = &halo->stencil;
    const int64_t head[PARTS] = {halo->size, s->window, s->stride, s->low, s->spread, s->periodic};
    memcpy(numbers, head, sizeof head);
    for (int axis = 0; axis < MS_MAX_AXES; axis++)
        numbers[PARTS + axis] = ms_splits_dim(halo->reader[axis], halo->dim) ? halo->reader[axis].parts : 0;
}

static ms_halo read_halo(const ms_op *op) {
    const int64_t *n = ms_op_attr(op, "reader")->ints;
    ms_halo halo = {.dim = (int)ms_op_attr(op, "axis")->i,
                    .stencil = {n[WINDOW], n[STRIDE], n[LOW], n[SPREAD], .periodic = n[PERIODIC]},
                    .size = n[SIZE]};
    for (int axis = 0; axis < MS_MAX_AXES; axis++) {
        halo.reader[axis] = op->in[0]->placement[axis];
        halo.reader[axis].parts = n[PARTS + axis];
    }
    return halo;
}

ms_value *ms_emit_halo(ms_lowering *l, ms_value *x, const ms_halo *halo) {
    int64_t numbers[NUMBERS];
    write_halo(halo, numbers);
    return ms_emit_as(&l->b, "halo", MS_IN(x), MS_ATTRS(MS_INT("axis", halo->dim), MS_INTS("reader", numbers, NUMBERS)),
                      x);
}

bool ms_is_halo(const ms_op *op, const ms_halo *halo) {
    int64_t numbers[NUMBERS];
    write_halo(halo, numbers);
    return ms_op_attr(op, "axis")->i == halo->dim && !memcmp(ms_op_attr(op, "reader")->ints, numbers, sizeof numbers);
}

/* Positions that one rank has and one needs. While this rank holds them, they lie in a buffer from `at` on. */
typedef struct piece {
    int from, to;
    int buffer;
    int64_t at, count;
} piece;

typedef struct exchange {
    ms_lowering *l;
    const ms_op *op;
    ms_blocks have, need;
    piece *pieces; /* by the rank that needs them, and then in its order */
    int n_pieces;
    ms_value *buffers[MS_MAX_AXES + 1]; /* this rank's block, and what has arrived over each axis */
    int n_buffers;
    int64_t *runs; /* for the next op that joins pieces: the buffer, place and count of each */
    int n_runs;
} exchange;

/* Only counts them, until there is room. */
static void list_pieces(exchange *e) {
    e->n_pieces = 0;
    for (int to = 0; to < e->need.ranks; to++)
        for (ms_extent left = e->need.of[to]; left.count > 0; e->n_pieces++) {
            int64_t position = left.first - floor_div(left.first, e->have.size) * e->have.size;
            const ms_extent *block = e->have.of;
            while (position >= block->first + block->count)
                block++;
            int64_t at = position - block->first, count = clamp(block->count - at, 0, left.count);
            if (e->pieces)
                e->pieces[e->n_pieces] = (piece){.from = (int)(block - e->have.of), .to = to, .at = at, .count = count};
            left = (ms_extent){left.first + count, left.count - count};
        }
}

static void add_run(exchange *e, const piece *p) {
    const int64_t run[] = {p->buffer, p->at, p->count};
    memcpy(e->runs + e->n_runs, run, sizeof run);
    e->n_runs += MS_COUNT(run);
}

/* `site` keeps apart two ops that are alike on only some ranks, since all must be left with the same list. */
#define JOINING(e)                                                                                                     \
    MS_ATTRS(MS_INT("axis", (e)->have.dim), MS_INTS("runs", (e)->runs, (e)->n_runs),                                   \
             MS_INT("site", (e)->op->out[0]->id))

/* Who holds a piece that has crossed all axes but the inner ones, which have this many ranks between them. */
static int holder(const piece *p, int inside) {
    return p->to / inside * inside + p->from % inside;
}

static ms_value *resized(ms_value *value, int dim, const int64_t *sizes, int count) {
    if (value)
        value->desc.dims[dim] = 0;
    for (int r = 0; value && r < count; r++)
        value->desc.dims[dim] += sizes[r];
    return value;
}

/* One all-to-all over a mesh axis, unless no rank has anything for it. */
static void cross(exchange *e, const ms_axis *axis, int inside) {
    ms_builder *b = &e->l->b;
    int dim = e->have.dim, own = e->have.own, size = axis->size;
    const piece *end = e->pieces + e->n_pieces;
    int64_t *sent = MS_BUILD_NEW(b, int64_t, 2 * size), arrived = 0;
    bool any = false;
    for (const piece *p = e->pieces; p < end; p++)
        any |= holder(p, inside * size) != holder(p, inside);
    if (!sent || !any)
        return;
    int64_t *received = sent + size;
    e->n_runs = 0;
    for (int r = 0; r < size; r++) {
        int peer = own + (r - axis->rank) * inside;
        for (piece *p = e->pieces; p < end && peer != own; p++) {
            int before = holder(p, inside * size), after = holder(p, inside);
            if (before == own && after == peer) {
                add_run(e, p);
                sent[r] += p->count;
            } else if (before == peer && after == own) {
                p->buffer = e->n_buffers;
                p->at = arrived;
                arrived += p->count;
                received[r] += p->count;
            }
        }
    }
    ms_value *x = e->buffers[0];
    ms_value *edges = resized(ms_emit_as(b, "pack_halo", e->buffers, e->n_buffers, JOINING(e), x), dim, sent, size);
    const ms_attr *attrs =
        MS_ATTRS(MS_INT("ring_id", axis->ring_id), MS_INT("split_axis", dim), MS_INTS("split_sizes", sent, size),
                 MS_INT("concat_axis", dim), MS_INTS("concat_sizes", received, size));
    e->buffers[e->n_buffers++] = resized(ms_emit_as(b, "all_to_all", MS_IN(edges), attrs, x), dim, received, size);
}

static bool find_needs(exchange *e) {
    const ms_op *op = e->op;
    const ms_value *x = op->in[0];
    if (ms_op_is(op, "place")) {
        int dim = x->placement[ms_converted_axis(op)].dim;
        return ms_find_blocks(e->l, x->placement, dim, x->whole[dim], &e->have) &&
               ms_find_blocks(e->l, op->out[0]->placement, dim, x->whole[dim], &e->need);
    }
    ms_halo halo = read_halo(op);
    if (!ms_find_blocks(e->l, x->placement, halo.dim, x->whole[halo.dim], &e->have) ||
        !ms_find_blocks(e->l, halo.reader, halo.dim, halo.size, &e->need))
        return false;
    ms_reach(&e->need, halo.stencil, e->have.size);
    return true;
}

/* The input may have a halo along another dimension, which brings the corners. */
static void become_join(exchange *e, ms_op *op) {
    ms_builder *b = &e->l->b;
    ms_value *x = op->in[0], *out = op->out[0];
    e->n_runs = 0;
    for (const piece *p = e->pieces; p < e->pieces + e->n_pieces; p++)
        if (p->to == e->have.own)
            add_run(e, p);
    memcpy(out->desc.dims, x->desc.dims, sizeof x->desc.dims);
    memcpy(out->offset, x->offset, sizeof x->offset);
    out->desc.dims[e->have.dim] = e->need.of[e->have.own].count;
    out->offset[e->have.dim] = e->need.of[e->have.own].first;
    ms_value **in = MS_BUILD_NEW(b, ms_value *, e->n_buffers);
    if (!in)
        return;
    for (int i = 0; i < e->n_buffers; i++)
        in[i] = e->buffers[i];
    op->in = in;
    op->n_in = e->n_buffers;
    ms_change_op(b, op, "halo", JOINING(e));
}

void ms_exchange_blocks(ms_lowering *l, ms_op *op) {
    exchange e = {.l = l, .op = op, .buffers = {op->in[0]}, .n_buffers = 1};
    if (!find_needs(&e))
        return;
    list_pieces(&e);
    e.pieces = MS_BUILD_NEW(&l->b, piece, e.n_pieces);
    e.runs = MS_BUILD_NEW(&l->b, int64_t, 3 * e.n_pieces);
    if (!e.pieces || !e.runs)
        return;
    list_pieces(&e);
    l->b.source = op->source;
    l->b.phase = op->phase;
    l->b.segment = op->segment;
    for (int at = 0, inside = e.have.ranks; at < e.have.n_axes; at++) {
        const ms_axis *axis = &l->mesh->axes[e.have.axes[at]];
        inside /= axis->size;
        cross(&e, axis, inside);
    }
    become_join(&e, op);
}
