/* out = x y + bias. x: [..., m, k] or [k]. y: [k, n], or [..., k, n] with x's batch dimensions. bias: [n].
 * The attributes say that an operand is stored with its last two dimensions swapped. */
#include "ops/common.h"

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

static ms_status infer(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    const ms_desc *x = c->in[X], *y = c->in[Y];
    bool transpose_x = c->attrs[TRANSPOSE_X].i, transpose_y = c->attrs[TRANSPOSE_Y].i;
    MS_TRY(ms_need_float("x", x, err));
    MS_TRY(ms_need_dtype_of("y", y, "x", x, err));
    MS_TRY(ms_need_ndim("x", x, transpose_x ? 2 : 1, transpose_x ? "[..., k, m]" : "[..., k]", err));
    MS_TRY(ms_need_ndim("y", y, 2, transpose_y ? "[..., n, k]" : "[..., k, n]", err));
    if (y->ndim > 2 && (y->ndim != x->ndim || memcmp(x->dims, y->dims, (size_t)(y->ndim - 2) * sizeof *x->dims) != 0))
        return ms_fail(err, MS_ESHAPE,
                       "x %s and y %s have different batch dimensions; y must be a matrix or have x's, so expand one",
                       ms_shape_str(x).text, ms_shape_str(y).text);
    int kx = inner_of_x(x, c->attrs), ky = inner_of_y(y, c->attrs);
    if (x->dims[kx] != y->dims[ky])
        return ms_fail(err, MS_ESHAPE,
                       "x %s%s and y %s%s have inner sizes %" PRId64 " and %" PRId64
                       ", which must be equal; check the sizes, transpose_x and transpose_y",
                       ms_shape_str(x).text, transpose_x ? " transposed" : "", ms_shape_str(y).text,
                       transpose_y ? " transposed" : "", x->dims[kx], y->dims[ky]);
    ms_desc *out = &c->out[0];
    *out = *x;
    if (transpose_x)
        out->dims[kx] = ms_last_dim(x);
    out->dims[x->ndim - 1] = y->dims[beside(y, ky)];
    return c->in[BIAS] ? ms_need_desc("bias", c->in[BIAS], &MS_DESC(x->dtype, ms_last_dim(out)), err) : MS_OK;
}

static void place(ms_rule *r) {
    const ms_op *op = r->op;
    const ms_desc *x = &op->in[X]->desc, *y = &op->in[Y]->desc;
    int kx = inner_of_x(x, op->attrs), ky = inner_of_y(y, op->attrs), last = x->ndim - 1;
    ms_label_leading(r->out[0], x->ndim);
    ms_label_leading(r->in[X], last);
    ms_label_leading(r->in[Y], y->ndim - 2);
    if (kx != last)
        r->in[X][last] = r->out[0][kx];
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
    bool tx = g->op->attrs[TRANSPOSE_X].i, ty = g->op->attrs[TRANSPOSE_Y].i, alike = x->desc.ndim == y->desc.ndim;
    if (g->wanted[X] && tx && alike) {
        g->din[X] = product(b, y, ty, dout, true);
    } else if (g->wanted[X]) {
        ms_value *dx = product(b, dout, false, y, !ty);
        g->din[X] = tx ? ms_apply(b, "transpose", dx) : dx;
    }
    if (g->wanted[Y] && alike && (tx || y->desc.ndim > 2)) {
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

static ms_status launch(const ms_launch *c, ms_error *err) {
    const ms_arg *x = &c->in[X], *y = &c->in[Y], *out = &c->out[0];
    bool transpose_x = c->attrs[TRANSPOSE_X].i, batched = transpose_x || y->desc.ndim > 2;
    /* Against a single matrix, all of x's rows make one product. */
    int last = out->desc.ndim - 1, first_row_dim = batched ? last - 1 : 0;
    const ms_matmul_args args = {.batch = ms_span(&out->desc, 0, first_row_dim),
                                 .m = ms_span(&out->desc, first_row_dim, last),
                                 .n = out->desc.dims[last],
                                 .k = x->desc.dims[inner_of_x(&x->desc, c->attrs)],
                                 .dtype = x->desc.dtype,
                                 .a = matrix_of(x, transpose_x, batched),
                                 .b = matrix_of(y, c->attrs[TRANSPOSE_Y].i, y->desc.ndim > 2),
                                 .bias = c->in[BIAS].data,
                                 .out = ms_accumulator_of(out),
                                 .out_pitch = out->pitch,
                                 .activated = c->n_out > 1 ? c->out[1].data : NULL,
                                 .gelu_input = c->n_in > GELU_INPUT ? c->in[GELU_INPUT].data : NULL,
                                 .of_gradient = c->op->source.role & MS_BACKWARD};
    return c->kernels->matmul(c->device, &args, err);
}

static const ms_attr_def attrs[] = {[TRANSPOSE_X] = {.name = "transpose_x", .type = MS_ATTR_BOOL},
                                    [TRANSPOSE_Y] = {.name = "transpose_y", .type = MS_ATTR_BOOL},
                                    {0}};

#define OPERANDS [X] = {.name = "x"}, [Y] = {.name = "y"}, [BIAS] = {.name = "bias", .optional = true}

extern const ms_op_def ms_op_matmul, ms_op_matmul_gelu, ms_op_matmul_gelu_grad;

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
    .accumulates = MS_BIT(0),
    .accumulates_wide = MS_BIT(0),
    .forbids_wide = MS_BIT(BIAS),
    .pitched_inputs = MS_BIT(X) | MS_BIT(Y),
    .pitched_outputs = MS_BIT(0),
};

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
    .flops = flops_weight_grad,
    .launch = launch_weight_grad,
    .accumulates = MS_BIT(0),
    .accumulates_wide = MS_BIT(0),
    .pitched_inputs = MS_BIT(X) | MS_BIT(Y),
};
