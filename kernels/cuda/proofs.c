#include "kernels/cuda/proofs.h"

#include "kernels/cuda/attention_choice.h"
#include "kernels/cuda/conv.h"
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/fp8.h"
#include "kernels/cuda/grouped.h"
#include "kernels/formulas/convert.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* By kernel: what proves its fast paths. */
static const ms_kernels proofs = {.attention = ms_cuda_prove_attention,
                                  .attention_grad = ms_cuda_prove_attention,
                                  .conv = ms_cuda_prove_conv,
                                  .conv_transpose = ms_cuda_prove_conv_transpose,
                                  .conv_weight_grad = ms_cuda_prove_conv_weight_grad,
                                  .fp8_matmul = ms_cuda_prove_fp8,
                                  .grouped_matmul = ms_cuda_prove_grouped_matmul,
                                  .grouped_input_grad = ms_cuda_prove_grouped_input_grad,
                                  .grouped_weight_grad = ms_cuda_prove_grouped_weight_grad};

#define TITLE(name, title) title,
static const char *const titles[] = {MS_CUDA_PATHS(TITLE)};
_Static_assert((int)MS_PATH_COUNT <= MS_MOST_FAST_PATHS, "each path needs a verdict");

typedef struct proved {
    struct proved *next;
    ms_cuda_path path;
    size_t bytes;
    char problem[];
} proved;

typedef struct record {
    ms_fast_paths base;
    proved *proved;
} record;

typedef struct array {
    struct array *next;
    void *data;
    const char *name; /* of an output; else NULL */
    ms_dtype dtype;
    float tolerance;
    size_t bytes;
    _Alignas(8) char host[]; /* what is uploaded, and an output's result */
} array;

struct ms_cuda_trial {
    ms_device *device;
    array *arrays; /* the latest first */
    uint64_t noise;
};

static ms_status add_array(ms_cuda_trial *t, size_t bytes, ms_error *err) {
    array *added = calloc(1, sizeof *added + bytes);
    if (!added)
        return ms_no_memory(err);
    added->next = t->arrays;
    added->bytes = bytes;
    t->arrays = added;
    return t->device->ops->alloc(t->device, bytes, &added->data, err);
}

static ms_status upload_latest(ms_cuda_trial *t, void **out, ms_error *err) {
    *out = t->arrays->data;
    return t->device->ops->upload(t->device, t->arrays->data, t->arrays->host, t->arrays->bytes, err);
}

ms_status ms_cuda_trial_input(ms_cuda_trial *t, const void *host, size_t bytes, void **out, ms_error *err) {
    MS_TRY(add_array(t, bytes, err));
    memcpy(t->arrays->host, host, bytes);
    return upload_latest(t, out, err);
}

ms_status ms_cuda_trial_noise(ms_cuda_trial *t, ms_dtype dtype, int64_t count, void **out, ms_error *err) {
    MS_TRY(add_array(t, (size_t)count * ms_dtype_size(dtype), err));
    for (int64_t i = 0; i < count; i++) {
        t->noise = t->noise * 6364136223846793005U + 1442695040888963407U; /* Knuth's MMIX */
        ms_store_float(t->arrays->host, dtype, i, (float)(t->noise >> 40) * 0x1p-22f - 2);
    }
    return upload_latest(t, out, err);
}

ms_status ms_cuda_trial_output(ms_cuda_trial *t, const char *name, ms_dtype dtype, int64_t count, float tolerance,
                               void **out, ms_error *err) {
    MS_TRY(add_array(t, (size_t)count * ms_dtype_size(dtype), err));
    t->arrays->name = name;
    t->arrays->dtype = dtype;
    t->arrays->tolerance = tolerance;
    memset(t->arrays->host, 0xff, t->arrays->bytes);
    return upload_latest(t, out, err);
}

/* Freeing device memory waits for the work that uses it, and so for the copies. */
static void end_trial(ms_cuda_trial *t) {
    while (t->arrays) {
        array *gone = t->arrays;
        t->arrays = gone->next;
        t->device->ops->free(t->device, gone->data);
        free(gone);
    }
}

static ms_status fetch_outputs(ms_cuda_trial *t, ms_error *err) {
    ms_device *d = t->device;
    MS_TRY(d->ops->sync(d, err)); /* a copy to pageable memory would wait with no deadline */
    for (array *x = t->arrays; x; x = x->next)
        if (x->name)
            MS_TRY(d->ops->download(d, x->host, x->data, x->bytes, err));
    return d->ops->sync(d, err);
}

static ms_status compare(const array *fast, const array *simple, ms_error *err) {
    int64_t count = (int64_t)(simple->bytes / ms_dtype_size(simple->dtype));
    float largest = 0;
    for (int64_t i = 0; i < count; i++) {
        float size = fabsf(ms_load_float(simple->host, simple->dtype, i));
        largest = isfinite(size) ? fmaxf(largest, size) : largest;
    }
    for (int64_t i = 0; i < count; i++) {
        float got = ms_load_float(fast->host, fast->dtype, i), wanted = ms_load_float(simple->host, simple->dtype, i);
        bool unwritten = isnan(got) && isnan(wanted); /* the gaps of a pitched array */
        if (got != wanted && !unwritten && !(fabsf(got - wanted) <= simple->tolerance * largest))
            return ms_fail(err, MS_EDATA, "its %s has %g, but the reference gives %g", simple->name, got, wanted);
    }
    return MS_OK;
}

/* The path's own failure goes to *verdict. One that has left the device unusable is returned. */
static ms_status try_fast(ms_cuda *d, ms_cuda_trial *fast, const ms_cuda_trial *simple, ms_cuda_attempt *attempt,
                          const void *problem, ms_error *verdict, ms_error *err) {
    ms_status status = attempt(d, fast, problem, true, verdict);
    if (status == MS_ENOMEM || status == MS_ECOMM) {
        *err = *verdict;
        return status;
    }
    MS_TRY(fetch_outputs(fast, err));
    for (const array *x = fast->arrays, *y = simple->arrays; status == MS_OK && x && y; x = x->next, y = y->next)
        status = y->name ? compare(x, y, verdict) : MS_OK;
    verdict->code = status;
    return MS_OK;
}

static ms_status judge(ms_cuda *d, ms_cuda_attempt *attempt, const void *problem, ms_error *verdict, ms_error *err) {
    ms_cuda_trial simple = {.device = &d->base}, fast = simple;
    ms_status status = attempt(d, &simple, problem, false, err);
    if (status == MS_OK)
        status = fetch_outputs(&simple, err);
    if (status == MS_OK)
        status = try_fast(d, &fast, &simple, attempt, problem, verdict, err);
    end_trial(&fast);
    end_trial(&simple);
    return status;
}

static ms_status remember(record *r, ms_cuda_path path, const void *problem, size_t bytes, ms_error *err) {
    proved *p = malloc(sizeof *p + bytes);
    if (!p)
        return ms_no_memory(err);
    *p = (proved){r->proved, path, bytes};
    memcpy(p->problem, problem, bytes);
    r->proved = p;
    return MS_OK;
}

ms_status ms_cuda_prove(ms_cuda *d, ms_cuda_path path, ms_cuda_attempt *attempt, const void *problem, size_t bytes,
                        ms_error *err) {
    record *r = (record *)d->base.fast_paths;
    if (!ms_cuda_may_take(d, path))
        return MS_OK;
    for (const proved *p = r->proved; p; p = p->next)
        if (p->path == path && p->bytes == bytes && memcmp(p->problem, problem, bytes) == 0)
            return MS_OK;
    ms_error verdict;
    if (judge(d, attempt, problem, &verdict, err) != MS_OK)
        return ms_wrap(err, "while testing %s", titles[path]);
    if (verdict.code == MS_OK)
        return remember(r, path, problem, bytes, err);
    r->base.verdicts.off |= 1U << path;
    if (verdict.code != MS_EINVAL) {
        r->base.verdicts.untold |= 1U << path;
        snprintf(r->base.failures[path].text, sizeof(ms_text), "%.50s failed a test on a small problem: %.110s",
                 titles[path], verdict.message);
    }
    return MS_OK;
}

ms_status ms_cuda_open_proofs(ms_cuda *d, ms_error *err) {
    record *r = calloc(1, sizeof *r);
    if (!r)
        return ms_no_memory(err);
    r->base.proofs = &proofs;
    d->base.fast_paths = &r->base;
    return MS_OK;
}

void ms_cuda_close_proofs(ms_cuda *d) {
    record *r = (record *)d->base.fast_paths;
    while (r && r->proved) {
        proved *gone = r->proved;
        r->proved = gone->next;
        free(gone);
    }
    free(r);
}
