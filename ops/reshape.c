/* The same elements under another shape. One size may be -1, to be worked out. */
#include "ops/common.h"

#include <inttypes.h>

static ms_status infer(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    const ms_desc *x = c->in[0];
    ms_desc asked = *x, *out = &c->out[0];
    MS_TRY(ms_read_shape(&c->attrs[0], &asked, err));
    *out = asked;
    int open = -1;
    for (int d = 0; d < asked.ndim; d++) {
        if (asked.dims[d] < -1 || (asked.dims[d] == -1 && open >= 0))
            return ms_fail(err, MS_ESHAPE, "shape %s may have one size of -1, and no other that is negative",
                           ms_shape_str(&asked).text);
        if (asked.dims[d] == -1)
            out->dims[open = d] = 1;
    }
    MS_TRY(ms_desc_check(out, err));
    if (open >= 0 && ms_numel(out) == 0)
        return ms_fail(err, MS_ESHAPE, "the -1 in shape %s is ambiguous, since another size is 0; give the size",
                       ms_shape_str(&asked).text);
    if (open >= 0)
        out->dims[open] = ms_numel(x) / ms_numel(out);
    if (ms_numel(out) != ms_numel(x))
        return ms_fail(err, MS_ESHAPE, "x %s has %" PRId64 " elements, so it cannot be reshaped to %s; check the sizes",
                       ms_shape_str(x).text, ms_numel(x), ms_shape_str(&asked).text);
    return MS_OK;
}

/* A split survives where both shapes start a dimension after equally many elements, as heads * size and heads do.
 * Only a split into a single unit (a batch of one row) can lie on a size of 1. */
static void pair(ms_rule *r, int from, bool single_unit) {
    const ms_desc *x = &r->op->in[0]->desc, *out = &r->op->out[0]->desc;
    int64_t before = ms_span(x, 0, from);
    for (int d = 0; d < out->ndim && before > 0 && !r->in[0][from]; d++)
        if (!r->out[0][d] && ms_span(out, 0, d) == before && (single_unit || (out->dims[d] != 1 && x->dims[from] != 1)))
            r->in[0][from] = r->out[0][d] = (int8_t)(from + 1);
}

static void place(ms_rule *r) {
    if (r->have[0].kind == MS_SPLIT)
        pair(r, r->have[0].dim, r->have[0].parts == 1);
    for (int d = 0; d < r->op->in[0]->desc.ndim; d++)
        pair(r, d, false);
    r->linear = MS_BIT(0);
}

static void grad(ms_grad *g) {
    g->din[0] = ms_emit_reshape(g->b, g->dout[0], &g->in[0]->desc);
}

const ms_op_def ms_op_reshape = {
    .name = "reshape",
    .inputs = {{.name = "x"}},
    .outputs = {{.name = "out"}},
    .attrs = (const ms_attr_def[]){{.name = "shape", .type = MS_ATTR_INTS, .required = true}, {0}},
    .flags = MS_OP_VIEW,
    .infer = infer,
    .place = place,
    .grad = grad,
};
