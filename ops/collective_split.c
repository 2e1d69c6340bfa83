/* The collectives that cut or join a tensor along an axis, in pieces that may be uneven: reduce_scatter, all_gather and
 * all_to_all. A transport moves packed pieces, so along any axis but the first they pass through the workspace. */
#include "ops/collective.h"

#include <inttypes.h>

enum { MOST_MEMBERS = 4096 }; /* bounds a launch's stack */

/* Each op has one or two pairs of attributes: an axis, then each member's extent along it (even if absent). */
enum { PIECES = 1, SPLIT = 1, CONCAT = 3, DESCENDING = 5 };

static ms_status check_pieces(const ms_attr *pair, const ms_desc *x, const ms_group *group, int *axis, int64_t *total,
                              ms_error *err) {
    const ms_attr *sizes = &pair[1];
    MS_TRY(ms_resolve_axis(pair[0].i, x, axis, err));
    if (sizes->given && sizes->count != group->size)
        return ms_fail(err, MS_ESHAPE, "%s has %d entries, but the ring has %d ranks", sizes->name, sizes->count,
                       group->size);
    for (int r = 0; r < sizes->count; r++) {
        if (sizes->ints[r] < 0 || sizes->ints[r] > MS_MAX_ELEMENTS - *total)
            return ms_fail(err, MS_ESHAPE, "%s has an entry that is negative or too large: %" PRId64, sizes->name,
                           sizes->ints[r]);
        *total += sizes->ints[r];
    }
    return MS_OK;
}

/* *x becomes this rank's piece of itself. */
static ms_status cut(const ms_attr *pair, const ms_group *group, ms_desc *x, ms_error *err) {
    int axis = 0;
    int64_t total = 0;
    MS_TRY(check_pieces(pair, x, group, &axis, &total, err));
    if (pair[1].given && total != x->dims[axis])
        return ms_fail(err, MS_ESHAPE, "%s add up to %" PRId64 ", but must add up to the size of axis %d of %s",
                       pair[1].name, total, axis + 1, ms_shape_str(x).text);
    if (!pair[1].given && x->dims[axis] % group->size != 0)
        return ms_fail(err, MS_ESHAPE, "axis %d of %s does not divide among %d ranks; give %s that add up to it",
                       axis + 1, ms_shape_str(x).text, group->size, pair[1].name);
    x->dims[axis] = pair[1].given ? pair[1].ints[group->rank] : x->dims[axis] / group->size;
    return MS_OK;
}

/* *x becomes all the ranks' pieces together. */
static ms_status join(const ms_attr *pair, const ms_group *group, ms_desc *x, ms_error *err) {
    int axis = 0;
    int64_t total = 0;
    MS_TRY(check_pieces(pair, x, group, &axis, &total, err));
    if (pair[1].given && pair[1].ints[group->rank] != x->dims[axis])
        return ms_fail(err, MS_ESHAPE, "%s gives this rank %" PRId64 " along axis %d, but x has shape %s", pair[1].name,
                       pair[1].ints[group->rank], axis + 1, ms_shape_str(x).text);
    x->dims[axis] = pair[1].given ? total : x->dims[axis] * group->size;
    return MS_OK;
}

static ms_status infer(const ms_op_def *def, ms_infer *c, ms_error *err) {
    ms_group *group = NULL;
    MS_TRY(ms_ring_of(c->context, c->attrs, &group, err));
    c->out[0] = *c->in[0];
    if (def->variant == MS_ALL_GATHER)
        return join(&c->attrs[PIECES], group, &c->out[0], err);
    if (def->variant == MS_REDUCE_SCATTER && c->in[0]->dtype == MS_BOOL)
        return ms_fail(err, MS_EDTYPE, "a sum needs numbers, not bool; cast x");
    if (def->variant == MS_ALL_TO_ALL && c->attrs[CONCAT + 1].given &&
        ms_axis_of(c->attrs[SPLIT].i, c->in[0]) == ms_axis_of(c->attrs[CONCAT].i, c->in[0]))
        return ms_fail(err, MS_EINVAL, "with concat_sizes, split_axis and concat_axis must differ");
    MS_TRY(cut(&c->attrs[SPLIT], group, &c->out[0], err));
    return def->variant == MS_ALL_TO_ALL ? join(&c->attrs[CONCAT], group, &c->out[0], err) : MS_OK;
}

static void grad(ms_grad *g) {
    const ms_attr *own = g->op->attrs;
    if (g->op->def->variant != MS_ALL_TO_ALL) {
        const char *transpose = g->op->def->variant == MS_ALL_GATHER ? "reduce_scatter" : "all_gather";
        g->din[0] = ms_emit_like(g->b, transpose, MS_IN(g->dout[0]), g->op);
        return;
    }
    ms_attr swapped[7] = {own[MS_RING_ATTR], MS_INT("descending", own[DESCENDING].i)};
    for (int i = 0, count = 2; i < 4; i++) {
        const ms_attr *from = &own[SPLIT + (i + 2) % 4];
        if (from->given) {
            swapped[count] = *from;
            swapped[count++].name = own[SPLIT + i].name;
        }
    }
    g->din[0] = ms_emit(g->b, "all_to_all", MS_IN(g->dout[0]), swapped);
}

/* A tensor as [outer, extent, inner], in pieces along the middle. */
typedef struct pieces {
    const ms_arg *x;
    const ms_attr *sizes;
    int members;
    bool descending; /* the last member's piece lies first */
    int64_t outer, extent, inner;
    void *packed;
    int64_t counts[MOST_MEMBERS];
} pieces;

static int64_t piece_extent(const pieces *p, int r) {
    return p->sizes->given ? p->sizes->ints[r] : p->extent / p->members;
}

static bool descends(const ms_op *op) {
    return op->def->variant == MS_ALL_TO_ALL && op->attrs[DESCENDING].i;
}

static size_t packed_bytes(const ms_op *op, const ms_desc *x, const ms_attr *pair) {
    return descends(op) || ms_span(x, 0, ms_axis_of(pair[0].i, x)) > 1 ? ms_aligned(ms_desc_bytes(x)) : 0;
}

static void describe(pieces *p, const ms_op *op, const ms_arg *x, const ms_attr *pair, int members, void *workspace) {
    int axis = ms_axis_of(pair[0].i, &x->desc);
    p->x = x;
    p->sizes = &pair[1];
    p->members = members;
    p->outer = ms_span(&x->desc, 0, axis);
    p->extent = x->desc.dims[axis];
    p->inner = ms_span(&x->desc, axis + 1, x->desc.ndim);
    p->descending = descends(op);
    p->packed = packed_bytes(op, &x->desc, pair) ? workspace : x->data;
    for (int r = 0; r < members; r++)
        p->counts[r] = p->outer * piece_extent(p, r) * p->inner;
}

static ms_status repack(const ms_launch *c, const pieces *p, bool pack, ms_error *err) {
    ms_dtype dtype = ms_strided_of(p->x).dtype;
    int64_t row = p->extent * p->inner, done = 0;
    char *in_pack = p->packed;
    for (int r = 0; r < p->members && p->packed != p->x->data; r++) {
        if (p->counts[r] == 0)
            continue;
        int64_t width = piece_extent(p, r) * p->inner, start = p->descending ? row - done - width : done;
        const ms_strided apart = {(char *)p->x->data + (size_t)start * ms_dtype_size(dtype), dtype, {row, 1}};
        const ms_strided packed = {in_pack, dtype, {width, 1}};
        const ms_map_args copy = {MS_FN_COPY, 2, {p->outer, width}, pack ? packed : apart, {pack ? apart : packed},
                                  0,          0};
        MS_TRY(c->kernels->map(c->device, &copy, err));
        done += width;
        in_pack += (size_t)p->counts[r] * ms_dtype_size(dtype);
    }
    return MS_OK;
}

/* The workspace holds what is sent, and then what is received. */
static size_t sent_bytes(const ms_op *op) {
    return op->def->variant == MS_ALL_GATHER ? 0 : packed_bytes(op, &op->in[0]->desc, &op->attrs[SPLIT]);
}

static const ms_attr *joined_along(const ms_op *op) {
    return &op->attrs[op->def->variant == MS_ALL_GATHER ? PIECES : CONCAT];
}

static size_t workspace(const ms_op *op) {
    return sent_bytes(op) +
           (op->def->variant == MS_REDUCE_SCATTER ? 0 : packed_bytes(op, &op->out[0]->desc, joined_along(op)));
}

static void describe_received(pieces *p, const ms_launch *c, int members) {
    char *spare = sent_bytes(c->op) ? (char *)c->workspace + sent_bytes(c->op) : c->workspace;
    describe(p, c->op, &c->out[0], joined_along(c->op), members, spare);
}

static ms_status launch(const ms_launch *c, ms_error *err) {
    ms_group *group = NULL;
    MS_TRY(ms_ring_of(c->context, c->attrs, &group, err));
    if (group->size > MOST_MEMBERS)
        return ms_fail(err, MS_ELAYOUT, "ring %d has %d ranks; the limit is %d", group->id, group->size, MOST_MEMBERS);
    const ms_arg *x = &c->in[0], *out = &c->out[0];
    ms_collective call = {
        .kind = (ms_collective_kind)c->op->def->variant, .dtype = x->desc.dtype, .in = x->data, .out = out->data};
    call.count = ms_numel(call.kind == MS_ALL_GATHER ? &x->desc : &out->desc);
    pieces sent, received;
    if (call.kind != MS_ALL_GATHER) {
        describe(&sent, c->op, x, &c->attrs[SPLIT], group->size, c->workspace);
        MS_TRY(repack(c, &sent, true, err));
        call.in = sent.packed;
        call.in_counts = sent.counts;
    }
    if (call.kind != MS_REDUCE_SCATTER) {
        describe_received(&received, c, group->size);
        call.out = received.packed;
        call.out_counts = received.counts;
    }
    return ms_run_collective(c, &call, err);
}

static ms_status finish(const ms_launch *c, ms_error *err) {
    if (c->op->def->variant == MS_REDUCE_SCATTER)
        return MS_OK;
    ms_group *group = NULL;
    MS_TRY(ms_ring_of(c->context, c->attrs, &group, err));
    pieces received;
    describe_received(&received, c, group->size);
    return repack(c, &received, false, err);
}

static const ms_attr_def one_axis[] = {
    MS_RING_ID, {.name = "axis", .type = MS_ATTR_AXIS}, {.name = "sizes", .type = MS_ATTR_INTS}, {0}};

static const ms_attr_def two_axes[] = {MS_RING_ID,
                                       {.name = "split_axis", .type = MS_ATTR_AXIS},
                                       {.name = "split_sizes", .type = MS_ATTR_INTS},
                                       {.name = "concat_axis", .type = MS_ATTR_AXIS},
                                       {.name = "concat_sizes", .type = MS_ATTR_INTS},
                                       {.name = "descending", .type = MS_ATTR_BOOL},
                                       {0}};

#define DEFINE(op, kind, schema)                                                                                       \
    const ms_op_def ms_op_##op = {.name = #op,                                                                         \
                                  .inputs = {{.name = "x"}},                                                           \
                                  .outputs = {{.name = "out"}},                                                        \
                                  .attrs = (schema),                                                                   \
                                  .flags = MS_OP_COMMUNICATES,                                                         \
                                  .variant = (kind),                                                                   \
                                  .infer = infer,                                                                      \
                                  .grad = grad,                                                                        \
                                  .workspace = workspace,                                                              \
                                  .launch = launch,                                                                    \
                                  .finish = finish}

DEFINE(reduce_scatter, MS_REDUCE_SCATTER, one_axis);
DEFINE(all_gather, MS_ALL_GATHER, one_axis);
DEFINE(all_to_all, MS_ALL_TO_ALL, two_axes);
