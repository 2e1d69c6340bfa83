/* out = x y + bias. x: [..., m, k] or [k]. y: [k, n], or [..., k, n] with x's batch dimensions. bias: [n].
 * One matrix x also multiplies each of a batch of y. The attributes say that an operand is stored with its last two
 * dimensions swapped. */
#include "ops/fp8.h"
#include "ops/joint.h"

#include <inttypes.h>
#include <string.h>

enum { X, Y, BIAS, GELU_INPUT };
enum { TRANSPOSE_X, TRANSPOSE_Y };
enum { INNER = MS_SPARE_LABEL };

/* Where k lies in each operand. */
static int inner_of_x(const ms_desc *x, const ms_attr *attrs) {
    return x->ndim - (attrs[TRANSPOSE_X].i ? 2 : 1);
}

static int inner_of_y(const ms_desc *y, const ms_attr *attrs) {
    return y->ndim - (attrs[TRANSPOSE_Y].i ? 1 : 2);
}

/* The other one of the last two dimensions. */
static int beside(const ms_desc *x, int dim) {
    return 2 * x->ndim - 3 - dim;
}

static bool repeats_x(const ms_desc *x, const ms_desc *y) {
    return x->ndim == 2 && y->ndim > 2;
}

static ms_status infer(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    const ms_desc *x = c->in[X], *y = c->in[Y];
    bool transpose_x = c->attrs[TRANSPOSE_X].i, transpose_y = c->attrs[TRANSPOSE_Y].i;
    MS_TRY(ms_need_float("x", x, err));
    MS_TRY(ms_need_dtype_of("y", y, "x", x, err));
    MS_TRY(ms_need_ndim("x", x, transpose_x ? 2 : 1, transpose_x ? "[..., k, m]" : "[..., k]", err));
    MS_TRY(ms_need_ndim("y", y, 2, transpose_y ? "[..., n, k]" : "[..., k, n]", err));
    if (y->ndim > 2 && !repeats_x(x, y) &&
        (y->ndim != x->ndim || memcmp(x->dims, y->dims, (size_t)(y->ndim - 2) * sizeof *x->dims) != 0))
        return ms_fail(err, MS_ESHAPE,
                       "x %s and y %s have different batch dimensions; unless one is a matrix, expand them to match",
                       ms_shape_str(x).text, ms_shape_str(y).text);
    int kx = inner_of_x(x, c->attrs), ky = inner_of_y(y, c->attrs);
    if (x->dims[kx] != y->dims[ky])
        return ms_fail(err, MS_ESHAPE,
                       "x %s%s and y %s%s have inner sizes %" PRId64 " and %" PRId64
                       ", which must be equal; check the sizes, transpose_x and transpose_y",
                       ms_shape_str(x).text, transpose_x ? " transposed" : "", ms_shape_str(y).text,
                       transpose_y ? " transposed" : "", x->dims[kx], y->dims[ky]);
    ms_desc *out = &c->out[0];
    *out = repeats_x(x, y) ? *y : *x;
    if (x->ndim > 1)
        out->dims[out->ndim - 2] = x->dims[beside(x, kx)];
    out->dims[out->ndim - 1] = y->dims[beside(y, ky)];
    return c->in[BIAS] ? ms_need_desc("bias", c->in[BIAS], &MS_DESC(x->dtype, ms_last_dim(out)), err) : MS_OK;
}

static void place(ms_rule *r) {
    const ms_op *op = r->op;
    const ms_desc *x = &op->in[X]->desc, *y = &op->in[Y]->desc;
    int kx = inner_of_x(x, op->attrs), ky = inner_of_y(y, op->attrs), last = op->out[0]->desc.ndim - 1;
    ms_label_leading(r->out[0], last + 1);
    ms_label_leading(r->in[X], x->ndim - 1);
    ms_label_leading(r->in[Y], y->ndim - 2);
    if (x->ndim > 1)
        r->in[X][beside(x, kx)] = r->out[0][last - 1];
    r->in[Y][beside(y, ky)] = r->in[BIAS][0] = r->out[0][last];
    /* Each part of a sum over k would add the bias again. */
    r->in[X][kx] = r->in[Y][ky] = op->in[BIAS] ? 0 : INNER;
    if (!op->in[BIAS]) {
        ms_mark_product(r, X, Y);
        ms_mark_product(r, Y, X);
    }
}

static ms_value *product(ms_builder *b, ms_value *x, bool transpose_x, ms_value *y, bool transpose_y) {
    return ms_emit(b, "matmul", MS_IN(x, y),
                   MS_ATTRS(MS_INT("transpose_x", transpose_x), MS_INT("transpose_y", transpose_y)));
}

static void grad(ms_grad *g) {
    ms_builder *b = g->b;
    ms_value *x = g->in[X], *y = g->in[Y], *dout = g->dout[0];
    bool tx = g->op->attrs[TRANSPOSE_X].i, ty = g->op->attrs[TRANSPOSE_Y].i;
    if (g->wanted[X] && x->desc.ndim <= y->desc.ndim && x->desc.ndim > 1) {
        ms_value *dx = tx ? product(b, y, ty, dout, true) : product(b, dout, false, y, !ty);
        g->din[X] = ms_emit_sum_to(b, dx, &x->desc);
    } else if (g->wanted[X]) {
        ms_value *dx = product(b, dout, false, y, !ty);
        g->din[X] = tx ? ms_apply(b, "transpose", dx) : dx;
    }
    if (g->wanted[Y] && (y->desc.ndim > 2 || (tx && x->desc.ndim == 2))) {
        g->din[Y] = ty ? product(b, dout, true, x, tx) : product(b, x, !tx, dout, false);
    } else if (g->wanted[Y]) {
        ms_value *rows = tx ? ms_apply(b, "transpose", x) : x;
        g->din[Y] = ms_apply2(b, "matmul_weight_grad", ty ? dout : rows, ty ? rows : dout);
    }
    if (g->wanted[BIAS])
        g->din[BIAS] = ms_emit_sum_to(b, dout, &g->in[BIAS]->desc);
}

static double flops(const ms_op *op) {
    const ms_desc *x = &op->in[X]->desc;
    return 2.0 * (double)ms_numel(&op->out[0]->desc) * (double)x->dims[inner_of_x(x, op->attrs)];
}

static ms_matrix matrix_of(const ms_arg *x, bool transposed, bool batched) {
    return (ms_matrix){x->data, transposed, x->pitch, batched ? x->desc.dims[x->desc.ndim - 2] * x->pitch : 0};
}

static ms_matmul_args args_of(const ms_launch *c) {
    const ms_arg *x = &c->in[X], *y = &c->in[Y], *out = &c->out[0];
    bool transpose_x = c->attrs[TRANSPOSE_X].i, batched = transpose_x || y->desc.ndim > 2;
    /* Against a single matrix, all of x's rows make one product. */
    int last = out->desc.ndim - 1, first_row_dim = batched ? last - 1 : 0;
    return (ms_matmul_args){.batch = ms_span(&out->desc, 0, first_row_dim),
                            .m = ms_span(&out->desc, first_row_dim, last),
                            .n = out->desc.dims[last],
                            .k = x->desc.dims[inner_of_x(&x->desc, c->attrs)],
                            .dtype = x->desc.dtype,
                            .a = matrix_of(x, transpose_x, batched && !repeats_x(&x->desc, &y->desc)),
                            .b = matrix_of(y, c->attrs[TRANSPOSE_Y].i, y->desc.ndim > 2),
                            .bias = c->in[BIAS].data,
                            .out = ms_accumulator_of(out),
                            .out_pitch = out->pitch,
                            .activated = c->n_out > 1 ? c->out[1].data : NULL,
                            .of_gradient = c->op->source.role & MS_BACKWARD};
}

static ms_status launch(const ms_launch *c, ms_error *err) {
    ms_matmul_args args = args_of(c);
    args.gelu_input = c->n_in > GELU_INPUT ? c->in[GELU_INPUT].data : NULL;
    return c->kernels->matmul(c->device, &args, err);
}

static const ms_attr_def attrs[] = {[TRANSPOSE_X] = {.name = "transpose_x", .type = MS_ATTR_BOOL},
                                    [TRANSPOSE_Y] = {.name = "transpose_y", .type = MS_ATTR_BOOL},
                                    {0}};

#define OPERANDS [X] = {.name = "x"}, [Y] = {.name = "y"}, [BIAS] = {.name = "bias", .optional = true}

extern const ms_op_def ms_op_matmul, ms_op_matmul_scored, ms_op_matmul_gelu, ms_op_matmul_gelu_grad, ms_op_matmul_joint,
    ms_op_matmul_sum, ms_op_matmul_weight_grad_joint;

static const ms_epilogue epilogues[] = {{MS_FN_ADD, &ms_op_matmul, .operand = BIAS},
                                        {MS_FN_GELU, &ms_op_matmul_gelu, .keeps = true},
                                        {MS_FN_GELU_GRAD, &ms_op_matmul_gelu_grad, .operand = GELU_INPUT},
                                        {0}};

const ms_op_def ms_op_matmul = {
    .name = "matmul",
    .flags = MS_OP_COSTLY | MS_OP_CONTRACTS,
    .inputs = {OPERANDS},
    .outputs = {{.name = "out"}},
    .attrs = attrs,
    .infer = infer,
    .place = place,
    .grad = grad,
    .flops = flops,
    .launch = launch,
    .epilogues = epilogues,
    .for_labels = &ms_op_matmul_scored,
    .joints = {&ms_op_matmul_joint, &ms_op_matmul_sum},
    .accumulates = MS_BIT(0),
    .accumulates_wide = MS_BIT(0),
    .forbids_wide = MS_BIT(BIAS),
    .pitched_inputs = MS_BIT(X) | MS_BIT(Y),
    .pitched_outputs = MS_BIT(0),
    .as_linear = &ms_op_fp8_linear,
};

/* A head's product. The rows whose label is ignore_index may come out as zeros. */
enum { LABELS = BIAS + 1, IGNORE_INDEX = TRANSPOSE_Y + 1 };

static ms_status infer_scored(const ms_op_def *def, ms_infer *c, ms_error *err) {
    MS_TRY(infer(def, c, err));
    if (c->attrs[TRANSPOSE_X].i || c->in[Y]->ndim != 2)
        return ms_fail(err, MS_ESHAPE, "it takes the rows of x times one matrix; use matmul");
    MS_TRY(ms_need_ids("labels", c->in[LABELS], err));
    const ms_desc rows = ms_rows_of(c->in[X], c->in[LABELS]->dtype);
    return ms_need_desc("labels", c->in[LABELS], &rows, err);
}

static void place_scored(ms_rule *r) {
    place(r);
    ms_label_leading(r->in[LABELS], r->op->in[LABELS]->desc.ndim);
}

static ms_status launch_scored(const ms_launch *c, ms_error *err) {
    ms_matmul_args args = args_of(c);
    if (!args.out.addend)
        args.labels = (ms_integers){c->in[LABELS].data, c->in[LABELS].desc.dtype};
    args.ignore = c->attrs[IGNORE_INDEX].i;
    return c->kernels->matmul(c->device, &args, err);
}

const ms_op_def ms_op_matmul_scored = {
    .name = "matmul_scored",
    .flags = MS_OP_COSTLY | MS_OP_INTERNAL,
    .inputs = {OPERANDS, [LABELS] = {.name = "labels"}},
    .outputs = {{.name = "out"}},
    .attrs = (const ms_attr_def[]){[TRANSPOSE_X] = {.name = "transpose_x", .type = MS_ATTR_BOOL},
                                   [TRANSPOSE_Y] = {.name = "transpose_y", .type = MS_ATTR_BOOL},
                                   [IGNORE_INDEX] = {.name = "ignore_index", .type = MS_ATTR_INT},
                                   {0}},
    .infer = infer_scored,
    .place = place_scored,
    .flops = flops,
    .launch = launch_scored,
    .epilogues = (const ms_epilogue[]){{MS_FN_ADD, &ms_op_matmul_scored, .operand = BIAS}, {0}},
    .accumulates = MS_BIT(0),
    .pitched_inputs = MS_BIT(X) | MS_BIT(Y),
    .pitched_outputs = MS_BIT(0),
};

/* The joint forms: linear layers on one input, and the sum of their gradients for it. Weights stack along their first
 * dimension, which must so be n for the one and k for the other. */
static bool has_rows_of_n(const ms_op *op) {
    return op->in[Y]->desc.ndim == 2 && !op->attrs[TRANSPOSE_X].i && op->attrs[TRANSPOSE_Y].i;
}

static bool has_rows_of_k(const ms_op *op) {
    return op->in[Y]->desc.ndim == 2 && !op->attrs[TRANSPOSE_X].i && !op->attrs[TRANSPOSE_Y].i && !op->in[BIAS];
}

const ms_op_def ms_op_matmul_joint = {
    MS_JOINT("matmul_joint", &ms_op_matmul, has_rows_of_n, {MS_SHARED, MS_STACKED, MS_STACKED}, MS_ABREAST),
    .attrs = attrs};

const ms_op_def ms_op_matmul_sum = {
    MS_JOINT("matmul_sum", &ms_op_matmul, has_rows_of_k, {MS_ABREAST, MS_STACKED, MS_SHARED}, MS_SUMMED),
    .attrs = attrs};

/* The fused forms: a product that also gives its GELU, and one times GELU's slope at gelu_input. */
static ms_status infer_with_gelu(const ms_op_def *def, ms_infer *c, ms_error *err) {
    MS_TRY(infer(def, c, err));
    c->out[c->n_out - 1] = c->out[0];
    return c->n_in > GELU_INPUT ? ms_need_desc("gelu_input", c->in[GELU_INPUT], &c->out[0], err) : MS_OK;
}

#define WITH_GELU                                                                                                      \
    .attrs = attrs, .flags = MS_OP_INTERNAL, .infer = infer_with_gelu, .flops = flops, .launch = launch,               \
    .pitched_inputs = MS_BIT(X) | MS_BIT(Y)

const ms_op_def ms_op_matmul_gelu = {
    .name = "matmul_gelu", .inputs = {OPERANDS}, .outputs = {{.name = "out"}, {.name = "activated"}}, WITH_GELU};

const ms_op_def ms_op_matmul_gelu_grad = {.name = "matmul_gelu_grad",
                                          .inputs = {OPERANDS, [GELU_INPUT] = {.name = "gelu_input"}},
                                          .outputs = {{.name = "out"}},
                                          WITH_GELU};

/* out [m, n] = the sum of x [..., m] times y [..., n] over all leading dimensions, any of which may be split. */
static ms_status infer_weight_grad(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    const ms_desc *x = c->in[X], *y = c->in[Y];
    MS_TRY(ms_need_float("x", x, err));
    MS_TRY(ms_need_ndim("x", x, 1, "[..., m]", err));
    MS_TRY(ms_need_ndim("y", y, 1, "[..., n]", err));
    ms_desc expected = *x;
    expected.dims[x->ndim - 1] = ms_last_dim(y);
    c->out[0] = MS_DESC(x->dtype, ms_last_dim(x), ms_last_dim(y));
    return ms_need_desc("y", y, &expected, err);
}

static void place_weight_grad(ms_rule *r) {
    int last = r->op->in[X]->desc.ndim - 1;
    for (int i = X; i <= Y; i++) {
        ms_label_leading(r->in[i], last);
        r->in[i][last] = r->out[0][i] = (int8_t)(MS_SPARE_LABEL + i);
    }
    r->linear = MS_BIT(X) | MS_BIT(Y);
}

static void grad_weight_grad(ms_grad *g) {
    if (g->wanted[X])
        g->din[X] = product(g->b, g->in[Y], false, g->dout[0], true);
    if (g->wanted[Y])
        g->din[Y] = product(g->b, g->in[X], false, g->dout[0], false);
}

static double flops_weight_grad(const ms_op *op) {
    return 2.0 * (double)ms_numel(&op->in[X]->desc) * (double)ms_last_dim(&op->in[Y]->desc);
}

static ms_status launch_weight_grad(const ms_launch *c, ms_error *err) {
    const ms_arg *x = &c->in[X], *y = &c->in[Y], *out = &c->out[0];
    const ms_matmul_args args = {.batch = 1,
                                 .m = out->desc.dims[0],
                                 .n = out->desc.dims[1],
                                 .k = ms_span(&x->desc, 0, x->desc.ndim - 1),
                                 .dtype = x->desc.dtype,
                                 .a = matrix_of(x, true, false),
                                 .b = matrix_of(y, false, false),
                                 .out = ms_accumulator_of(out),
                                 .out_pitch = out->pitch,
                                 .of_gradient = true};
    return c->kernels->matmul(c->device, &args, err);
}

const ms_op_def ms_op_matmul_weight_grad = {
    .name = "matmul_weight_grad",
    .inputs = {[X] = {.name = "x"}, [Y] = {.name = "y"}},
    .outputs = {{.name = "out"}},
    .flags = MS_OP_INTERNAL,
    .infer = infer_weight_grad,
    .place = place_weight_grad,
    .grad = grad_weight_grad,
    .flops = flops_weight_grad,
    .launch = launch_weight_grad,
    .joints = {&ms_op_matmul_weight_grad_joint},
    .accumulates = MS_BIT(0),
    .accumulates_wide = MS_BIT(0),
    .pitched_inputs = MS_BIT(X) | MS_BIT(Y),
};

const ms_op_def ms_op_matmul_weight_grad_joint = {
    MS_JOINT("matmul_weight_grad_joint", &ms_op_matmul_weight_grad, NULL, {MS_ABREAST, MS_SHARED}, MS_STACKED)};
