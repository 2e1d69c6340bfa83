#include "kernels/formulas/map_layout.h"
#include "tests/kernels/support.h"

/* Over every 4099th float, in units of the last place. */
static double worst_error(rig *r, ms_function fn, double (*exact)(double), float low, float high) {
    enum { COUNT = (1LL << 32) / 4099 };
    float *x = poison(r, MS_F32, COUNT), *y = poison(r, MS_F32, COUNT);
    for (uint32_t i = 0; i < COUNT; i++)
        x[i] = ms_bits_float(i * 4099);
    RUN(r, map, (&(ms_map_args){fn, 1, {COUNT}, .out = {y, MS_F32, {1}}, .in = {{x, MS_F32, {1}}}}));
    double worst = 0;
    for (int i = 0; i < COUNT; i++) {
        if (!(x[i] >= low && x[i] <= high) || fabsf(x[i]) < 1e-37f)
            continue;
        double want = exact(x[i]), error = fabs(y[i] - want) / ldexp(1, ilogb(want) - 23);
        worst = error > worst || isnan(error) ? error : worst;
    }
    return worst;
}

Test(formulas, exp_tanh_and_erf_are_within_two_units_in_the_last_place) {
    for (rig r = {0}; next_rig(&r);)
        if (r.dtype == MS_F32) {
            cr_expect_leq(worst_error(&r, MS_FN_EXP, exp, -86.9f, 88.72f), 2);
            cr_expect_leq(worst_error(&r, MS_FN_TANH, tanh, -INFINITY, INFINITY), 2);
            cr_expect_leq(worst_error(&r, MS_FN_ERF, erf, -INFINITY, INFINITY), 2);
        }
}

Test(formulas, activations_and_their_slopes_reach_their_limits_and_keep_nan) {
    static const struct {
        ms_function fn;
        float below, above;
    } cases[] = {{MS_FN_EXP, 0, INFINITY},      {MS_FN_TANH, -1, 1},       {MS_FN_ERF, -1, 1},
                 {MS_FN_SIGMOID, 0, 1},         {MS_FN_RELU, 0, INFINITY}, {MS_FN_SILU, 0, INFINITY},
                 {MS_FN_SOFTPLUS, 0, INFINITY}, {MS_FN_GELU, 0, INFINITY}, {MS_FN_GELU_ERF, 0, INFINITY},
                 {MS_FN_SILU_GRAD, 0, 1},       {MS_FN_GELU_GRAD, 0, 1},   {MS_FN_GELU_ERF_GRAD, 0, 1}};
    for (rig r = {0}; next_rig(&r);)
        for (int c = 0; c < MS_COUNT(cases); c++) {
            float x[48], y[48], one = 1;
            for (int i = 0; i < 48; i++)
                x[i] = (float[]){-INFINITY, INFINITY, NAN, -3e38f}[i % 4];
            ms_map_args a = {cases[c].fn, 1, {48}, .out = {y, MS_F32, {1}}, .in = {{&one, MS_F32, {0}}}};
            a.in[ms_operand_count(a.fn) - 1] = (ms_strided){x, MS_F32, {1}};
            RUN(&r, map, &a);
            for (int i = 0; i < 48; i += 4)
                cr_assert(y[i] == cases[c].below && y[i + 1] == cases[c].above && isnan(y[i + 2]) &&
                              y[i + 3] == cases[c].below,
                          "case %d gives %g, %g, %g, %g", c, y[i], y[i + 1], y[i + 2], y[i + 3]);
        }
}

/* By the definition of a binary format. Infinity decodes as the power of two where the next binade would start. */
static double decode(int bits, int fraction_bits) {
    int exponent = bits >> fraction_bits, fraction = bits & ((1 << fraction_bits) - 1);
    int bias = (1 << (14 - fraction_bits)) - 1;
    return ldexp(fraction + (exponent ? 1 << fraction_bits : 0), (exponent ? exponent : 1) - bias - fraction_bits);
}

Test(formulas, every_16_bit_float_widens_exactly_and_narrowing_rounds_ties_to_even) {
    for (ms_dtype dtype = MS_BF16; dtype <= MS_F16; dtype++) {
        int fraction_bits = dtype == MS_BF16 ? 7 : 10, infinity = 0x7fff >> fraction_bits << fraction_bits;
        for (int bits = 0; bits < infinity; bits++) {
            double value = decode(bits, fraction_bits);
            float tie = (float)((value + decode(bits + 1, fraction_bits)) / 2);
            float inputs[] = {(float)value, nextafterf(tie, 0), tie, nextafterf(tie, INFINITY), -tie};
            uint16_t got[5], want[5] = {bits, bits, bits + bits % 2, bits + 1, 0x8000 + bits + bits % 2};
            for (int i = 0; i < 5; i++)
                ms_store_float(got, dtype, i, inputs[i]);
            if (memcmp(got, want, sizeof got) != 0 || ms_load_float(want, dtype, 0) != value)
                cr_assert_fail("%s %#x", ms_dtype_name(dtype), bits);
        }
        cr_assert(ms_round_to(dtype, -INFINITY) == -INFINITY && ms_round_to(dtype, 3.4e38f) == INFINITY);
        cr_assert(isnan(ms_round_to(dtype, ms_bits_float(0x7f800001))) &&
                  isnan(ms_round_to(dtype, ms_bits_float(~0U))));
    }
}

Test(formulas, merging_joins_only_dimensions_that_are_contiguous_in_every_array) {
    ms_map_args a = {MS_FN_ADD,
                     4,
                     {2, 3, 1, 5},
                     .out.strides = {15, 5, 99, 1},
                     .in = {{.strides = {15, 5, 7, 1}}, {.strides = {0, 0, 0, 1}}}};
    ms_map_args merged = ms_map_merged(&a);
    cr_assert(merged.ndim == 2 && merged.dims[0] == 6 && merged.dims[1] == 5);
    cr_assert(merged.out.strides[0] == 5 && merged.in[1].strides[0] == 0 && merged.in[1].strides[1] == 1);
    a.fn = MS_FN_EXP;
    merged = ms_map_merged(&a);
    cr_assert(merged.ndim == 1 && merged.dims[0] == 30);
}
