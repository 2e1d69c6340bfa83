/* Cross-entropy and its gradient. A row comes from memory once; its later passes find it in the cache. */
#include "kernels/cpu/table.h"
#include "kernels/cpu/vector.h"

static bool is_scored(const ms_cross_entropy_args *a, int64_t label) {
    return label != a->ignore && label >= 0 && label < a->vocabulary;
}

static float spread(const ms_cross_entropy_args *a) {
    return a->smoothing / (float)a->vocabulary;
}

/* `own` is the label's place in the row, or -1. Terms of weight 0 are left out, since a logit may be -infinity. */
static float pick(const ms_cross_entropy_args *a, const float *logits, int64_t own) {
    float picked = own >= 0 && a->smoothing != 1 ? (1 - a->smoothing) * logits[own] : 0;
    return a->smoothing != 0 ? picked + spread(a) * ms_sum(logits, a->classes) : picked;
}

/* Turns powers that add up to `sum` into the gradient, in place. */
static void differentiate(const ms_cross_entropy_args *a, float *powers, float sum, int64_t own, float dloss) {
    float scale = dloss / sum, offset = dloss * spread(a), own_power = own >= 0 ? powers[own] : 0;
#pragma omp simd
    for (int64_t i = 0; i < a->classes; i++)
        powers[i] = powers[i] * scale - offset;
    if (own >= 0)
        powers[own] = dloss * (own_power / sum - (1 - a->smoothing) - spread(a));
}

static void score_row(const ms_cross_entropy_args *a, int64_t row, float *buffer) {
    int64_t classes = a->classes, label = a->labels[row], target = row * a->dlogits_pitch;
    bool scored = is_scored(a, label);
    int64_t own = scored && label >= a->first && label < a->first + classes ? label - a->first : -1;
    float *powers = a->dlogits ? ms_cpu_target(a->dlogits, a->dtype, target, buffer) : buffer;
    float picked = 0, shift = 0, sum = 1;
    if (scored || a->lse) {
        const float *logits = ms_cpu_read(a->logits, a->dtype, row * a->pitch, classes, buffer);
        picked = scored && !a->whole_lse ? pick(a, logits, own) : 0;
        shift = a->whole_lse ? a->whole_lse[row] : ms_exp_shift(ms_largest(logits, classes));
        ms_exp_row(logits, shift, classes, powers);
        sum = a->whole_lse ? 1 : ms_sum(powers, classes);
    }
    if (a->lse)
        a->lse[row] = shift + logf(sum);
    if (a->picked)
        a->picked[row] = picked;
    if (a->loss)
        a->loss[row] = scored ? (shift - picked) + logf(sum) : 0;
    if (!a->dlogits)
        return;
    if (scored)
        differentiate(a, powers, sum, own, a->dloss[row]);
    else
        ms_fill_row(0, classes, powers);
    ms_cpu_write(a->dlogits, a->dtype, target, classes, powers);
}

static void score_rows(const void *context, ms_cpu_part part) {
    for (int64_t row = part.begin; row < part.end; row++)
        score_row(context, row, part.scratch);
}

ms_status MS_CPU_KERNEL(cross_entropy)(ms_device *d, const ms_cross_entropy_args *a, ms_error *err) {
    MS_TRY(ms_cpu_reserve(d, 0, a->classes, err));
    for (int64_t row = 0; row < a->rows; row++)
        if (a->labels[row] != a->ignore && !is_scored(a, a->labels[row]))
            ms_cpu_raise(a->guard, a->labels[row], a->vocabulary);
    ms_cpu_for(d, a->rows, 2 * a->classes + 100, score_rows, a);
    return MS_OK;
}
