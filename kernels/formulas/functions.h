/* The element-wise functions of MS_FUNCTIONS. Called with a constant `fn`, a switch folds to its one case.
 * FILL and IOTA compute in double, and are left to ms_generate. */
#ifndef MS_FUNCTIONS_H
#define MS_FUNCTIONS_H

#include "kernels/formulas/elementary.h"
#include "vm/device/kernels.h"

MS_FORMULA int ms_operand_count(ms_function fn) {
#define MS_OPERANDS_IF(name, operands) fn == MS_FN_##name ? (operands):
    return MS_FUNCTIONS(MS_OPERANDS_IF) 0;
#undef MS_OPERANDS_IF
}

MS_FORMULA double ms_generate(ms_function fn, int64_t index, double a, double b) {
    return fn == MS_FN_IOTA ? a + b * (double)index : a;
}

/* The remainder takes the divisor's sign. */
MS_FORMULA float ms_float_mod(float x, float y) {
    float rest = fmodf(x, y);
    return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

MS_FORMULA float ms_apply_float(ms_function fn, float x, float y, float z, float a, float b) {
    switch (fn) {
    case MS_FN_AFFINE: return a * x + b;
    case MS_FN_ABS: return fabsf(x);
    case MS_FN_SIGN: return x > 0 ? 1.0f : x < 0 ? -1.0f : x;
    case MS_FN_FLOOR: return floorf(x);
    case MS_FN_NOT: return x == 0 ? 1.0f : 0.0f;
    case MS_FN_CLAMP: return ms_clamp(x, a, b);
    case MS_FN_EXP: return ms_exp(x);
    case MS_FN_LOG: return logf(x);
    case MS_FN_SQRT: return sqrtf(x);
    case MS_FN_RSQRT: return 1.0f / sqrtf(x);
    case MS_FN_SIN: return sinf(x);
    case MS_FN_COS: return cosf(x);
    case MS_FN_TANH: return ms_tanh(x);
    case MS_FN_SIGMOID: return ms_sigmoid(x);
    case MS_FN_ERF: return ms_erf(x);
    case MS_FN_RELU: return x <= 0 ? (a == 0 ? 0.0f : a * x) : x; /* a plain ReLU of -infinity is 0 */
    case MS_FN_SILU: return ms_silu(x);
    case MS_FN_SOFTPLUS: return ms_softplus(x);
    case MS_FN_GELU: return ms_gelu(x);
    case MS_FN_GELU_ERF: return ms_gelu_erf(x);
    case MS_FN_ADD: return x + y;
    case MS_FN_SUB: return x - y;
    case MS_FN_MUL: return x * y;
    case MS_FN_DIV: return x / y;
    case MS_FN_POW: return powf(x, y);
    case MS_FN_MAX: return ms_maximum(x, y);
    case MS_FN_MIN: return ms_minimum(x, y);
    case MS_FN_FLOOR_DIV: return floorf(x / y);
    case MS_FN_MOD: return ms_float_mod(x, y);
    case MS_FN_EQ: return x == y ? 1.0f : 0.0f;
    case MS_FN_NE: return x != y ? 1.0f : 0.0f;
    case MS_FN_LT: return x < y ? 1.0f : 0.0f;
    case MS_FN_LE: return x <= y ? 1.0f : 0.0f;
    case MS_FN_GT: return x > y ? 1.0f : 0.0f;
    case MS_FN_GE: return x >= y ? 1.0f : 0.0f;
    case MS_FN_AND: return x != 0 && y != 0 ? 1.0f : 0.0f;
    case MS_FN_OR: return x != 0 || y != 0 ? 1.0f : 0.0f;
    case MS_FN_RELU_GRAD: return y > 0 ? x : a == 0 ? 0.0f : a * x;
    case MS_FN_SILU_GRAD: return x * ms_silu_slope(y);
    case MS_FN_GELU_GRAD: return x * ms_gelu_slope(y);
    case MS_FN_GELU_ERF_GRAD: return x * ms_gelu_erf_slope(y);
    case MS_FN_TANH_GRAD: return x * (1.0f - y * y);
    case MS_FN_SIGMOID_GRAD: return x * (y * (1.0f - y));
    case MS_FN_WHERE: return x != 0 ? y : z;
    default: return x;
    }
}

MS_FORMULA bool ms_has_integer_form(ms_function fn) {
    return (fn >= MS_FN_COPY && fn <= MS_FN_CLAMP) || fn == MS_FN_RELU ||
           (fn >= MS_FN_ADD && fn <= MS_FN_RELU_GRAD && fn != MS_FN_DIV) || fn == MS_FN_WHERE;
}

MS_FORMULA int64_t ms_wrapping_add(int64_t x, int64_t y) {
    return (int64_t)((uint64_t)x + (uint64_t)y);
}

MS_FORMULA int64_t ms_wrapping_mul(int64_t x, int64_t y) {
    return (int64_t)((uint64_t)x * (uint64_t)y);
}

/* A negative power truncates: only those of 1 and -1 are not 0. */
MS_FORMULA int64_t ms_integer_power(int64_t x, int64_t y) {
    if (y < 0)
        return x == 1 || x == -1 ? (y % 2 ? x : 1) : 0;
    int64_t result = 1;
    for (; y; y /= 2, x = ms_wrapping_mul(x, x))
        if (y % 2)
            result = ms_wrapping_mul(result, x);
    return result;
}

MS_FORMULA int64_t ms_integer_floor_div(int64_t x, int64_t y) {
    if (y == 0 || y == -1) /* INT64_MIN / -1 would trap too */
        return ms_wrapping_mul(x, y);
    return x / y - (x % y != 0 && (x < 0) != (y < 0));
}

MS_FORMULA int64_t ms_integer_mod(int64_t x, int64_t y) {
    int64_t rest = y == 0 || y == -1 ? 0 : x % y;
    return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

/* For the functions of ms_has_integer_form. The parameters come through ms_saturate_i64. */
MS_FORMULA int64_t ms_apply_integer(ms_function fn, int64_t x, int64_t y, int64_t z, int64_t a, int64_t b) {
    switch (fn) {
    case MS_FN_AFFINE: return ms_wrapping_add(ms_wrapping_mul(a, x), b);
    case MS_FN_ABS: return x < 0 ? ms_wrapping_mul(x, -1) : x;
    case MS_FN_SIGN: return (x > 0) - (x < 0);
    case MS_FN_NOT: return x == 0;
    case MS_FN_CLAMP: return x > b || a > b ? b : x < a ? a : x;
    case MS_FN_RELU: return x > 0 ? x : ms_wrapping_mul(a, x);
    case MS_FN_ADD: return ms_wrapping_add(x, y);
    case MS_FN_SUB: return ms_wrapping_add(x, ms_wrapping_mul(y, -1));
    case MS_FN_MUL: return ms_wrapping_mul(x, y);
    case MS_FN_POW: return ms_integer_power(x, y);
    case MS_FN_MAX: return x > y ? x : y;
    case MS_FN_MIN: return x < y ? x : y;
    case MS_FN_FLOOR_DIV: return ms_integer_floor_div(x, y);
    case MS_FN_MOD: return ms_integer_mod(x, y);
    case MS_FN_EQ: return x == y;
    case MS_FN_NE: return x != y;
    case MS_FN_LT: return x < y;
    case MS_FN_LE: return x <= y;
    case MS_FN_GT: return x > y;
    case MS_FN_GE: return x >= y;
    case MS_FN_AND: return x && y;
    case MS_FN_OR: return x || y;
    case MS_FN_RELU_GRAD: return y > 0 ? x : ms_wrapping_mul(a, x);
    case MS_FN_WHERE: return x ? y : z;
    default: return x;
    }
}

#endif
