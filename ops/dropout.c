/* Zeroes each element with probability `rate`, and scales the rest to keep the mean. No mask is stored: the gradient is
 * the same op on the same stream. */
#include "ops/common.h"

enum { RATE, IS_TEST };

static ms_status infer(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    c->out[0] = *c->in[0];
    MS_TRY(ms_need_float("x", c->in[0], err));
    return ms_need_rate(&c->attrs[RATE], err);
}

static void grad(ms_grad *g) {
    g->din[0] = ms_emit_like(g->b, "dropout", MS_IN(g->dout[0]), g->op);
}

static ms_status pass_through(const ms_launch *c, ms_error *err) {
    const ms_arg *x = &c->in[0], *out = &c->out[0];
    if (!out->addend && out->data == x->data)
        return MS_OK;
    ms_map_args map = ms_map_into(out->addend ? MS_FN_ADD : MS_FN_COPY, out);
    map.in[0] = map.in[1] = ms_strided_of(x);
    map.in[1].data = (void *)out->addend;
    return c->kernels->map(c->device, &map, err);
}

static ms_status launch(const ms_launch *c, ms_error *err) {
    if (c->attrs[IS_TEST].i || c->attrs[RATE].f == 0)
        return pass_through(c, err);
    const ms_dropout_args args = {.rate = (float)c->attrs[RATE].f,
                                  .key = ms_random_key_of(c),
                                  .window = ms_window_of(&c->in[0]),
                                  .x = c->in[0].data,
                                  .out = ms_accumulator_of(&c->out[0])};
    return c->kernels->dropout(c->device, &args, err);
}

const ms_op_def ms_op_dropout = {
    .name = "dropout",
    .inputs = {{.name = "x"}},
    .outputs = {{.name = "out"}},
    .attrs = (const ms_attr_def[]){[RATE] = {.name = "rate", .type = MS_ATTR_FLOAT, .required = true},
                                   [IS_TEST] = {.name = "is_test", .type = MS_ATTR_BOOL},
                                   MS_STREAM_ATTRS,
                                   {0}},
    .flags = MS_OP_RANDOM,
    .infer = infer,
    .place = ms_place_linear,
    .grad = grad,
    .launch = launch,
    .overwrites = MS_BIT(0),
    .accumulates = MS_BIT(0),
};
