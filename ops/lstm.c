/* An LSTM or mLSTM over a whole sequence; ms_lstm_args has the formulas. The inputs' share of the gates comes in
 * ready-made, and the weights' gradients are left to ordinary products over all the steps at once. */
#include "ops/common.h"

enum { GATES, WEIGHT, H, C, RESET, FACTORS, PROJECTION };
enum { Y, LAST_C, ACTIVATIONS, CELLS, PREVIOUS, PROJECTED };

/* The gradient takes the activations for the gates, and dy for h. */
enum { DY = H, SAVED_CELLS = PROJECTION + 1, SAVED_PROJECTED, DLAST_C };
enum { DGATES, DH, DC, DFACTORS, DPROJECTED };

typedef struct shapes {
    ms_desc steps, cells, h, c; /* [batch, length, width] and [batch, width], in the gates' dtype and in fp32 */
} shapes;

static ms_status check_shared(const ms_infer *c, shapes *s, ms_error *err) {
    const ms_desc *gates = c->in[GATES];
    MS_TRY(ms_need_float("gates", gates, err));
    if (gates->ndim != 3 || gates->dims[1] < 1 || gates->dims[2] < 4 || gates->dims[2] % 4 != 0)
        return ms_fail(err, MS_ESHAPE, "gates %s must be [batch, length, 4 * width], with at least one step",
                       ms_shape_str(gates).text);
    int64_t batch = gates->dims[0], length = gates->dims[1], width = gates->dims[2] / 4;
    ms_dtype dtype = c->in[H]->dtype;
    MS_TRY(ms_need_float("h", c->in[H], err));
    *s = (shapes){MS_DESC(dtype, batch, length, width), MS_DESC(MS_F32, batch, length, width),
                  MS_DESC(dtype, batch, width), MS_DESC(MS_F32, batch, width)};
    MS_TRY(ms_need_desc("weight", c->in[WEIGHT], &MS_DESC(dtype, 4 * width, width), err));
    MS_TRY(ms_need_desc("c", c->in[C], &s->c, err));
    if (c->in[RESET])
        MS_TRY(ms_need_desc("reset", c->in[RESET], &MS_DESC(MS_BOOL, batch, length), err));
    if (!c->in[FACTORS] != !c->in[PROJECTION])
        return ms_fail(err, MS_EINVAL, "factors and projection go together; give both or neither");
    if (!c->in[FACTORS])
        return MS_OK;
    MS_TRY(ms_need_desc("factors", c->in[FACTORS], &s->steps, err));
    return ms_need_desc("projection", c->in[PROJECTION], &MS_DESC(dtype, width, width), err);
}

/* The shape of what only an mLSTM has. It is empty in the other kind. */
static ms_desc multiplicative(const ms_infer *c, ms_desc steps) {
    steps.dims[2] = c->in[FACTORS] ? steps.dims[2] : 0;
    return steps;
}

static ms_status infer(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    shapes s = {0};
    MS_TRY(ms_need_dtype_of("h", c->in[H], "gates", c->in[GATES], err));
    MS_TRY(check_shared(c, &s, err));
    c->out[Y] = c->out[PREVIOUS] = s.steps;
    c->out[LAST_C] = s.c;
    c->out[ACTIVATIONS] = *c->in[GATES];
    c->out[ACTIVATIONS].dtype = MS_F32; /* near 1, 16 bits would leave little of a sigmoid's slope */
    c->out[CELLS] = s.cells;
    c->out[PROJECTED] = multiplicative(c, s.steps);
    return ms_need_desc("h", c->in[H], &s.h, err);
}

static void place(ms_rule *r) {
    ms_place_leading(r, 1);
    r->in[WEIGHT][0] = r->in[PROJECTION][0] = 0;
}

static void grad(ms_grad *g) {
    ms_builder *b = g->b;
    for (int i = ACTIVATIONS; i <= PROJECTED; i++)
        if (g->dout[i])
            ms_builder_fail(b, MS_EINVAL,
                            "only the outputs 'out' and 'last_c' have gradients; use ms.detach on the others");
    ms_value *const *in = g->in, *const *out = g->out;
    ms_value *dy = g->dout[Y] ? g->dout[Y] : ms_emit_fill(b, &out[Y]->desc, 0);
    ms_value *dgates = ms_emit(b, "lstm_grad",
                               MS_IN(out[ACTIVATIONS], in[WEIGHT], dy, in[C], in[RESET], in[FACTORS], in[PROJECTION],
                                     out[CELLS], out[PROJECTED], g->dout[LAST_C]),
                               NULL);
    g->din[GATES] = dgates;
    g->din[H] = ms_output(dgates, DH);
    g->din[C] = ms_output(dgates, DC);
    ms_value *m = in[FACTORS] ? ms_apply2(b, "mul", in[FACTORS], out[PROJECTED]) : out[PREVIOUS];
    g->din[WEIGHT] = ms_apply2(b, "matmul_weight_grad", dgates, m);
    if (in[FACTORS]) {
        g->din[FACTORS] = ms_output(dgates, DFACTORS);
        g->din[PROJECTION] = ms_apply2(b, "matmul_weight_grad", ms_output(dgates, DPROJECTED), out[PREVIOUS]);
    }
}

static double flops(const ms_op *op) {
    const ms_desc *gates = &op->in[GATES]->desc;
    return (op->in[FACTORS] ? 2.5 : 2) * (double)ms_numel(gates) * (double)ms_last_dim(&op->in[WEIGHT]->desc);
}

static ms_lstm_args args_of(const ms_launch *c) {
    const ms_desc *gates = &c->in[GATES].desc;
    return (ms_lstm_args){.batch = gates->dims[0],
                          .length = gates->dims[1],
                          .width = gates->dims[2] / 4,
                          .dtype = c->in[WEIGHT].desc.dtype,
                          .weight = c->in[WEIGHT].data,
                          .factors = c->in[FACTORS].data,
                          .projection = c->in[PROJECTION].data,
                          .reset = c->in[RESET].data,
                          .c = c->in[C].data};
}

static ms_status launch(const ms_launch *c, ms_error *err) {
    ms_lstm_args a = args_of(c);
    a.gates = c->in[GATES].data;
    a.h = c->in[H].data;
    a.y = c->out[Y].data;
    a.activations = c->out[ACTIVATIONS].data;
    a.cells = c->out[CELLS].data;
    a.previous = c->out[PREVIOUS].data;
    a.projected = c->out[PROJECTED].data;
    MS_TRY(c->kernels->lstm(c->device, &a, err));
    const ms_arg *last = &c->out[LAST_C];
    ms_strided cells = {a.cells + (a.length - 1) * a.width, MS_F32, {a.length * a.width, 1}};
    return ms_copy_strided(c, &last->desc, ms_strided_of(last), cells, err);
}

#define SHARED_INPUTS                                                                                                  \
    [WEIGHT] = {.name = "weight"}, [C] = {.name = "c"}, [RESET] = {.name = "reset", .optional = true},                 \
    [FACTORS] = {.name = "factors", .optional = true}, [PROJECTION] = {.name = "projection", .optional = true}

const ms_op_def ms_op_lstm = {
    .name = "lstm",
    .inputs = {[GATES] = {.name = "gates"}, [H] = {.name = "h"}, SHARED_INPUTS},
    .outputs = {[Y] = {.name = "out"},
                [LAST_C] = {.name = "last_c"},
                [ACTIVATIONS] = {.name = "activations"},
                [CELLS] = {.name = "cells"},
                [PREVIOUS] = {.name = "previous"},
                [PROJECTED] = {.name = "projected"}},
    .infer = infer,
    .place = place,
    .grad = grad,
    .flops = flops,
    .launch = launch,
};

static ms_status infer_grad(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    shapes s = {0};
    MS_TRY(check_shared(c, &s, err));
    c->out[DGATES] = *c->in[GATES];
    c->out[DGATES].dtype = s.steps.dtype;
    MS_TRY(ms_need_dtype_of("activations", c->in[GATES], "c", c->in[C], err));
    c->out[DH] = s.h;
    c->out[DC] = s.c;
    c->out[DFACTORS] = c->out[DPROJECTED] = multiplicative(c, s.steps);
    MS_TRY(ms_need_desc("dy", c->in[DY], &s.steps, err));
    MS_TRY(ms_need_desc("cells", c->in[SAVED_CELLS], &s.cells, err));
    MS_TRY(ms_need_desc("projected", c->in[SAVED_PROJECTED], &c->out[DFACTORS], err));
    return c->in[DLAST_C] ? ms_need_desc("dlast_c", c->in[DLAST_C], &s.c, err) : MS_OK;
}

static void place_grad(ms_rule *r) {
    place(r);
    r->additive = MS_BIT(DY) | MS_BIT(DLAST_C);
}

static ms_status launch_grad(const ms_launch *c, ms_error *err) {
    ms_lstm_args a = args_of(c);
    a.activations = c->in[GATES].data;
    a.cells = c->in[SAVED_CELLS].data;
    a.projected = c->in[SAVED_PROJECTED].data;
    a.dy = c->in[DY].data;
    a.dcells = c->in[DLAST_C].data;
    a.dgates = c->out[DGATES].data;
    a.dh = c->out[DH].data;
    a.dc = c->out[DC].data;
    a.dfactors = c->out[DFACTORS].data;
    a.dprojected = c->out[DPROJECTED].data;
    return c->kernels->lstm_grad(c->device, &a, err);
}

const ms_op_def ms_op_lstm_grad = {
    .name = "lstm_grad",
    .inputs = {[GATES] = {.name = "activations"},
               [DY] = {.name = "dy"},
               SHARED_INPUTS,
               [SAVED_CELLS] = {.name = "cells"},
               [SAVED_PROJECTED] = {.name = "projected"},
               [DLAST_C] = {.name = "dlast_c", .optional = true}},
    .outputs = {[DGATES] = {.name = "dgates"},
                [DH] = {.name = "dh"},
                [DC] = {.name = "dc"},
                [DFACTORS] = {.name = "dfactors"},
                [DPROJECTED] = {.name = "dprojected"}},
    .flags = MS_OP_INTERNAL,
    .infer = infer_grad,
    .place = place_grad,
    .flops = flops,
    .launch = launch_grad,
    .overwrites = MS_BIT(GATES),
};
