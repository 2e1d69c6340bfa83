/* Arithmetic on two tensors that broadcast together. */
#include "ops/elementwise.h"

enum { X, Y };
#define EITHER (MS_BIT(X) | MS_BIT(Y))

static void place_sum(ms_rule *r) {
    ms_place_elementwise(r);
    r->additive = EITHER;
}

static void place_product(ms_rule *r) {
    ms_place_elementwise(r);
    ms_mark_product(r, X, Y);
    ms_mark_product(r, Y, X);
}

static void place_quotient(ms_rule *r) {
    ms_place_elementwise(r);
    ms_mark_quotient(r, X, Y);
}

/* `part` has the output's shape. */
static void give(ms_grad *g, int input, ms_value *part) {
    g->din[input] = ms_emit_sum_to(g->b, part, &g->in[input]->desc);
}

static void give_negated(ms_grad *g, int input, ms_value *part) {
    give(g, input, part);
    g->din[input] = ms_emit_scale(g->b, g->din[input], -1);
}

static void grad_add(ms_grad *g) {
    for (int i = X; i <= Y; i++)
        if (g->wanted[i])
            give(g, i, g->dout[0]);
}

static void grad_sub(ms_grad *g) {
    if (g->wanted[X])
        give(g, X, g->dout[0]);
    if (g->wanted[Y])
        give_negated(g, Y, g->dout[0]);
}

static void grad_mul(ms_grad *g) {
    for (int i = X; i <= Y; i++)
        if (g->wanted[i])
            give(g, i, ms_apply2(g->b, "mul", g->dout[0], g->in[i == X ? Y : X]));
}

static void grad_div(ms_grad *g) {
    ms_value *quotient = ms_apply2(g->b, "div", g->dout[0], g->in[Y]);
    if (g->wanted[X])
        give(g, X, quotient);
    if (g->wanted[Y])
        give_negated(g, Y, ms_apply2(g->b, "mul", quotient, g->out[0]));
}

/* x ^ 0 is flat in x, and 0 ^ y in y, where the formulas would give 0 * infinity. */
static void grad_pow(ms_grad *g) {
    ms_builder *b = g->b;
    ms_value *x = g->in[X], *y = g->in[Y], *zero = ms_emit_scalar(b, MS_F32, 0);
    if (g->wanted[X]) {
        ms_value *lowered = ms_apply2(b, "sub", y, ms_apply2(b, "ne", y, zero));
        ms_value *slope = ms_apply2(b, "mul", ms_apply2(b, "pow", x, lowered), y);
        give(g, X, ms_apply2(b, "mul", g->dout[0], slope));
    }
    if (g->wanted[Y]) {
        ms_value *nonzero = ms_apply2(b, "ne", x, zero);
        ms_value *slope = ms_apply2(b, "mul", g->out[0], ms_apply(b, "log", x));
        give(g, Y, ms_apply2(b, "mul", g->dout[0], ms_emit_masked(b, nonzero, slope)));
    }
}

static void grad_mod(ms_grad *g) {
    if (g->wanted[X])
        give(g, X, g->dout[0]);
    if (g->wanted[Y])
        give_negated(g, Y, ms_apply2(g->b, "mul", g->dout[0], ms_apply2(g->b, "floor_div", g->in[X], g->in[Y])));
}

/* Equal operands get half each. */
static void grad_extreme(ms_grad *g) {
    ms_builder *b = g->b;
    const char *wins = g->op->def->variant == MS_FN_MAX ? "gt" : "lt";
    ms_value *tie = ms_apply2(b, "eq", g->in[X], g->in[Y]);
    ms_value *half = ms_emit_masked(b, tie, ms_emit_scale(b, g->dout[0], 0.5));
    for (int i = X; i <= Y; i++)
        if (g->wanted[i])
            give(g, i, ms_emit_where(b, ms_apply2(b, wins, g->in[i], g->in[i == X ? Y : X]), g->dout[0], half));
}

const ms_op_def ms_op_add = {MS_BINARY("add", ADD), .infer = ms_infer_number, .place = place_sum, .grad = grad_add,
                             .overwrites = EITHER};
const ms_op_def ms_op_sub = {MS_BINARY("sub", SUB), .infer = ms_infer_number, .place = place_sum, .grad = grad_sub,
                             .overwrites = EITHER};
const ms_op_def ms_op_mul = {MS_BINARY("mul", MUL), .infer = ms_infer_number, .place = place_product, .grad = grad_mul,
                             .overwrites = EITHER};
const ms_op_def ms_op_div = {MS_BINARY("div", DIV), .infer = ms_infer_float, .place = place_quotient, .grad = grad_div,
                             .overwrites = EITHER};
/* Not over y: an integer x is first converted in the output. */
const ms_op_def ms_op_pow = {MS_BINARY("pow", POW), .infer = ms_infer_float, .place = ms_place_elementwise,
                             .grad = grad_pow, .overwrites = MS_BIT(X)};
const ms_op_def ms_op_floor_div = {MS_BINARY("floor_div", FLOOR_DIV), .flags = MS_OP_CONSTANT, .infer = ms_infer_number,
                                   .place = ms_place_elementwise, .overwrites = EITHER};
const ms_op_def ms_op_mod = {MS_BINARY("mod", MOD), .infer = ms_infer_number, .place = ms_place_elementwise,
                             .grad = grad_mod, .overwrites = EITHER};
const ms_op_def ms_op_maximum = {MS_BINARY("maximum", MAX), .infer = ms_infer_promoted, .place = ms_place_elementwise,
                                 .grad = grad_extreme, .overwrites = EITHER};
const ms_op_def ms_op_minimum = {MS_BINARY("minimum", MIN), .infer = ms_infer_promoted, .place = ms_place_elementwise,
                                 .grad = grad_extreme, .overwrites = EITHER};
