#include "tests/kernels/support.h"

typedef struct sums {
    double *dx, *dgain, *dbias; /* start as the addends */
} sums;

static double gain_at(const ms_layer_norm_args *a, int64_t i) {
    return a->gain ? at(a->gain, a->param_dtype, i) : 1;
}

static void check_row(rig *r, const ms_layer_norm_args *a, const void *dy, int64_t row, sums want) {
    int64_t first = row * a->width;
    double width = (double)a->width, mean = 0, variance = 0, offset = 0, tilt = 0;
    for (int64_t i = 0; !a->rms && i < a->width; i++)
        mean += at(a->x, a->dtype, first + i) / width;
    for (int64_t i = 0; i < a->width; i++) {
        double centred = at(a->x, a->dtype, first + i) - mean, slope = at(dy, a->dtype, first + i) * gain_at(a, i);
        variance += centred * centred / width;
        offset += a->rms ? 0 : slope / width;
        tilt += slope * centred / width;
    }
    double rstd = 1 / sqrt(variance + a->epsilon), terms = 1 + fabs(mean) * rstd;
    if (!a->rms)
        EXPECT(r, a->mean, MS_F32, row, mean, 1);
    EXPECT(r, a->rstd, MS_F32, row, rstd, 0);
    for (int64_t i = 0; i < a->width; i++) {
        double normal = (at(a->x, a->dtype, first + i) - mean) * rstd, slope = at(dy, a->dtype, first + i);
        double dx = rstd * (slope * gain_at(a, i) - offset - normal * rstd * tilt);
        EXPECT(r, a->y, a->dtype, first + i, normal * gain_at(a, i) + (a->bias ? at(a->bias, a->param_dtype, i) : 0),
               terms);
        EXPECT(r, a->dx.data, a->dtype, first + i, want.dx[first + i] + dx, terms * rstd);
        want.dgain[i] += slope * normal;
        want.dbias[i] += slope;
    }
}

static void check(rig *r, int64_t rows, int64_t width, int kind, double centre, bool rms) {
    int64_t count = rows * width;
    void *x = noise(r, r->dtype, count, 2), *dy = noise(r, r->dtype, count, 1);
    for (int64_t i = 0; i < count; i++)
        ms_store_double(x, r->dtype, i, at(x, r->dtype, i) + centre);
    ms_layer_norm_args a = {rows, width, 1e-3f, r->dtype, kind % 2 ? MS_F32 : r->dtype, x, .dy = dy, .rms = rms};
    a.gain = kind == 1 ? NULL : noise(r, a.param_dtype, width, 1);
    a.bias = kind == 1 || rms ? NULL : noise(r, a.param_dtype, width, 1);
    a.mean = rms ? NULL : poison(r, MS_F32, rows);
    a.rstd = poison(r, MS_F32, rows);
    a.y = poison(r, r->dtype, count);
    sums want;
    a.dx = make_accumulator(r, kind % WIDE_ACCUMULATOR, r->dtype, count, &want.dx);
    a.dgain = make_accumulator(r, kind, a.param_dtype, width, &want.dgain);
    a.dbias = make_accumulator(r, kind, a.param_dtype, width, &want.dbias);
    if (kind < 2)
        a.dy = a.dx.data = twin(r, dy, r->dtype, count);
    if (!a.gain)
        a.dgain.data = a.dbias.data = NULL;
    if (rms)
        a.dbias.data = NULL;
    RUN(r, layer_norm, &a);
    RUN(r, layer_norm_grad, &a);
    for (int64_t row = 0; row < rows; row++)
        check_row(r, &a, dy, row, want);
    for (int64_t i = 0; a.gain && i < width; i++) {
        EXPECT(r, a.dgain.data, a.dgain.dtype, i, want.dgain[i], (2 + centre) * sqrt((double)rows));
        if (!rms)
            EXPECT(r, a.dbias.data, a.dbias.dtype, i, want.dbias[i], 2 * sqrt((double)rows));
    }
}

static void check_accumulators(bool rms) {
    static const int64_t shapes[][2] = {{1, 1}, {5, 7}, {409, 45}, {17, 1100}, {0, 9}};
    for (rig r = {0}; next_rig(&r);)
        for (int c = 0; c < MS_COUNT(shapes) * ACCUMULATOR_KINDS; c++)
            check(&r, shapes[c / ACCUMULATOR_KINDS][0], shapes[c / ACCUMULATOR_KINDS][1], c % ACCUMULATOR_KINDS, 0,
                  rms);
}

Test(layer_norm, values_and_gradients_are_right_for_every_accumulator) {
    check_accumulators(false);
}

Test(layer_norm, so_are_those_of_the_rms_form) {
    check_accumulators(true);
}

Test(layer_norm, a_large_mean_does_not_swamp_the_variance) {
    for (rig r = {0}; next_rig(&r);)
        check(&r, 3, 131, 0, 100, false);
}
