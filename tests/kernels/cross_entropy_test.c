#include "tests/kernels/support.h"

enum { IGNORE = -100 };

static void check_row(rig *r, const ms_cross_entropy_args *a, const void *logits, int64_t row) {
    int64_t label = a->labels[row];
    double total = 0, picked = 0, *target = zeros(r, a->classes), weight = label != IGNORE;
    for (int64_t j = 0; j < a->classes; j++) {
        double x = at(logits, a->dtype, row * a->pitch + j);
        target[j] = weight * ((1.0 - a->smoothing) * (a->first + j == label) + a->smoothing / (double)a->vocabulary);
        total += exp(x);
        picked += target[j] ? target[j] * x : 0;
    }
    double lse = a->whole_lse ? a->whole_lse[row] : log(total);
    if (!a->whole_lse) {
        EXPECT(r, a->lse, MS_F32, row, lse, 1);
        EXPECT(r, a->picked, MS_F32, row, picked, 1);
        EXPECT(r, a->loss, MS_F32, row, weight ? lse - picked : 0, 8);
    }
    for (int64_t j = 0; a->dlogits && j < a->dlogits_pitch; j++) {
        double p = j < a->classes ? exp(at(logits, a->dtype, row * a->pitch + j) - lse) : NAN;
        double t = j < a->classes ? target[j] : 0;
        EXPECT(r, a->dlogits, a->dtype, row * a->dlogits_pitch + j, weight * a->dloss[row] * (p - t), 2 * p + t);
    }
}

/* The bits of `variant` choose smoothing (or else masked logits), a slice of the vocabulary, and the outputs. */
static void check(rig *r, int64_t rows, int64_t classes, int variant) {
    enum { LOSS_ONLY, IN_PLACE, ELSEWHERE, GIVEN_LSE };
    int outputs = variant >> 2;
    int64_t pitch = classes + 3, first = variant & 2 ? 5 : 0, vocabulary = classes + 2 * first + !classes;
    void *logits = noise(r, r->dtype, rows * pitch, 8);
    int64_t *labels = poison(r, MS_I64, rows);
    for (int64_t row = 0; row < rows; row++)
        labels[row] = row % 5 == 4 ? IGNORE : row * (vocabulary + 6) % vocabulary;
    for (int64_t i = 0; i < rows * pitch; i++)
        if (i % pitch >= classes || (!(variant & 1) && i % pitch % 7 == 3))
            ms_store_float(logits, r->dtype, i, i % pitch >= classes ? NAN : -INFINITY);
    ms_fault fault = {0};
    ms_cross_entropy_args a = {rows,
                               classes,
                               first,
                               vocabulary,
                               IGNORE,
                               variant & 1 ? 0.1f : 0,
                               r->dtype,
                               logits,
                               pitch,
                               pitch,
                               labels,
                               {&fault, 1},
                               .dloss = noise(r, MS_F32, rows, 1)};
    if (outputs == GIVEN_LSE) {
        float *lse = noise(r, MS_F32, rows, 1);
        for (int64_t row = 0; row < rows; row++)
            lse[row] += 9;
        a.whole_lse = lse;
    } else {
        a.lse = poison(r, MS_F32, rows);
        a.picked = poison(r, MS_F32, rows);
        a.loss = poison(r, MS_F32, rows);
    }
    if (outputs == ELSEWHERE) {
        a.dlogits_pitch = classes + 1;
        a.dlogits = poison(r, r->dtype, rows * a.dlogits_pitch);
    } else if (outputs != LOSS_ONLY) {
        a.logits = a.dlogits = twin(r, logits, r->dtype, rows * pitch);
    }
    RUN(r, cross_entropy, &a);
    cr_assert_eq(fault.raised, 0);
    for (int64_t row = 0; row < rows; row++)
        check_row(r, &a, logits, row);
}

Test(cross_entropy, losses_and_gradients_are_right_for_whole_and_split_vocabularies) {
    static const int64_t shapes[][2] = {{1, 1}, {11, 1031}, {23, 13}, {0, 4}, {3, 0}};
    for (rig r = {0}; next_rig(&r);)
        for (int c = 0; c < 16 * MS_COUNT(shapes); c++)
            check(&r, shapes[c / 16][0], shapes[c / 16][1], c % 16);
}

Test(cross_entropy, a_bad_label_is_a_fault_and_a_nan_logit_reaches_the_loss) {
    for (rig r = {0}; next_rig(&r);) {
        float logits[] = {1, 2, 1000, 1000, 0, NAN}, loss[3], dloss[] = {1, 1, 1};
        int64_t labels[] = {2, 0, 0};
        ms_fault fault = {0};
        RUN(&r, cross_entropy,
            (&(ms_cross_entropy_args){3,
                                      2,
                                      0,
                                      2,
                                      IGNORE,
                                      0,
                                      MS_F32,
                                      logits,
                                      2,
                                      2,
                                      labels,
                                      {&fault, 4},
                                      .loss = loss,
                                      .dloss = dloss,
                                      .dlogits = logits}));
        cr_assert(fault.raised == 1 && fault.op == 4 && fault.value == 2 && fault.limit == 2);
        cr_assert(loss[0] == 0 && logits[0] == 0 && logits[1] == 0 && isnan(loss[2]));
        EXPECT(&r, loss, MS_F32, 1, log(2), 0);
    }
}
