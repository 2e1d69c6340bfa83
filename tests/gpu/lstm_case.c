#include "tests/gpu/trial.h"

#include <math.h>

static void *steps(trial *t, const ms_lstm_args *a, int64_t blocks) {
    return blank(t, a->dtype, a->batch * a->length * blocks * a->width);
}

ms_status lstm_case(trial *t) {
    ms_lstm_args a = {.dtype = t->dtype};
    a.batch = draw_extent(t, 10, 20, 70);
    a.length = draw(t, 1, t->size == SMALL ? 4 : 12);
    a.width = draw_extent(t, 40, 200, 1100);
    int64_t state = a.batch * a.width, all = state * a.length;
    double small = 1 / sqrt((double)a.width + 1);
    a.gates = noisy(t, a.dtype, 4 * all, 0, 1);
    a.weight = noisy(t, a.dtype, 4 * a.width * a.width, 0, small);
    a.h = noisy(t, a.dtype, state, 0, 0.5);
    a.c = noisy(t, MS_F32, state, 0, 0.5);
    a.dy = noisy(t, a.dtype, all, 0, 1);
    a.dcells = one_in(t, 2) ? noisy(t, MS_F32, state, 0, 1) : NULL;
    a.y = steps(t, &a, 1);
    a.previous = steps(t, &a, 1);
    a.activations = blank(t, MS_F32, 4 * all);
    a.dgates = a.dtype == MS_F32 && one_in(t, 2) ? a.activations : steps(t, &a, 4);
    a.cells = blank(t, MS_F32, all);
    a.dh = blank(t, a.dtype, state);
    a.dc = blank(t, MS_F32, state);
    if (one_in(t, 2)) {
        a.factors = noisy(t, a.dtype, all, 0, 1);
        a.projection = noisy(t, a.dtype, a.width * a.width, 0, small);
        a.projected = steps(t, &a, 1);
        a.dfactors = steps(t, &a, 1);
        a.dprojected = steps(t, &a, 1);
    }
    void *reset = blank(t, MS_BOOL, a.batch * a.length);
    for (int64_t i = 0; i < a.batch * a.length; i++)
        put(t, reset, i, one_in(t, 4));
    a.reset = one_in(t, 2) ? reset : NULL;
    t->noise = 2e-5 + 2 * precision_of(a.dtype); /* a step may round an operand of the next the other way */
    describe(t, "batch %lld, %lld steps of width %lld, multiplicative %d", (long long)a.batch, (long long)a.length,
             (long long)a.width, a.factors != NULL);
    MS_TRY(RUN(lstm, &a));
    return t->device->kernels->lstm_grad(t->device, &a, &t->err);
}
