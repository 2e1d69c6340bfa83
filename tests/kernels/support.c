#include "tests/kernels/support.h"
#include "kernels/formulas/random.h"

#include <float.h>
#include <stdlib.h>

bool next_rig(rig *r) {
#ifdef __aarch64__
    static const char *const builds[] = {"portable", "neon"};
#else
    static const char *const builds[] = {"portable", "avx2", "avx512", "avx512bf16"};
#endif
    static const ms_dtype dtypes[] = {MS_F32, MS_BF16, MS_F16};
    for (int i = 0; i < r->array_count; i++)
        free(r->arrays[i]);
    free(r->arrays);
    if (r->device)
        r->device->ops->close(r->device);
    int round = r->round;
    *r = (rig){.round = round + 1, .dtype = dtypes[round % 3], .seed = (uint64_t)round};
    if (round / 3 == MS_COUNT(builds))
        return false;
    setenv("MOONSHARD_CPU", builds[round / 3], 1);
    ms_error err;
    ms_status status = ms_cpu_open(&(ms_device_options){.threads = 3}, &r->device, &err);
    cr_assert(status == MS_OK || (status == MS_EDEVICE && round >= 3), "%s", err.message);
    return status == MS_OK;
}

static void *keep(rig *r, size_t bytes) {
    void *data = calloc(bytes ? bytes : 1, 1), **arrays = realloc(r->arrays, (r->array_count + 1) * sizeof *arrays);
    if (!data || !arrays)
        abort();
    r->arrays = arrays;
    return arrays[r->array_count++] = data;
}

double *zeros(rig *r, int64_t count) {
    return keep(r, (size_t)count * sizeof(double));
}

void *noise(rig *r, ms_dtype dtype, int64_t count, double size) {
    void *data = keep(r, (size_t)count * ms_dtype_size(dtype));
    for (int64_t i = 0; i < count; i++) {
        r->seed = r->seed * 6364136223846793005U + 1442695040888963407U;
        double x = ldexp((double)(r->seed >> 11), -52) - 1;
        ms_store_double(data, dtype, i, dtype == MS_BOOL ? x > 0 : x * size);
    }
    return data;
}

void *poison(rig *r, ms_dtype dtype, int64_t count) {
    size_t bytes = (size_t)count * ms_dtype_size(dtype);
    return memset(keep(r, bytes), 0xff, bytes);
}

void *twin(rig *r, const void *data, ms_dtype dtype, int64_t count) {
    size_t bytes = (size_t)count * ms_dtype_size(dtype);
    return memcpy(keep(r, bytes), data, bytes);
}

double at(const void *data, ms_dtype dtype, int64_t i) {
    return ms_is_float(dtype) ? ms_load_float(data, dtype, i) : (double)ms_load_integer(data, dtype, i);
}

ms_accumulator make_accumulator(rig *r, int kind, ms_dtype dtype, int64_t count, double **before) {
    ms_accumulator accumulator = {.dtype = kind == WIDE_ACCUMULATOR ? MS_F32 : dtype};
    void *addend = kind > 0 ? noise(r, accumulator.dtype, count, 1) : NULL;
    accumulator.addend = addend;
    accumulator.data = kind > 1 ? addend : poison(r, accumulator.dtype, count);
    *before = zeros(r, count);
    for (int64_t i = 0; addend && i < count; i++)
        (*before)[i] = at(addend, accumulator.dtype, i);
    return accumulator;
}

void expect_at(const rig *r, const char *name, int line, const void *data, ms_dtype dtype, int64_t i, double want,
               double terms) {
    double got = at(data, dtype, i), rounded = ms_round_to(dtype, (float)want);
    double rounding = dtype == MS_BF16 ? fabs(want) * 0x1p-8 : dtype == MS_F16 ? fabs(want) * 0x1p-11 + 0x1p-25 : 0;
    bool close = isfinite(want) && fabs(got - want) <= rounding + 4 * FLT_EPSILON * (fabs(want) + terms);
    if (!close && got != rounded && !(isnan(got) && isnan(want)))
        cr_assert_fail("line %d, %s, %s: %s[%ld] is %.9g, not %.9g", line, r->device->description,
                       ms_dtype_name(r->dtype), name, (long)i, got, want);
}

double dropout_factor(ms_random_key key, float rate, int64_t index) {
    if (rate == 0)
        return 1;
    uint32_t word = ms_philox(key, (uint64_t)index / 8).words[index % 8 / 2];
    return (index % 2 ? word / 65536 : word % 65536) >= lround(rate * 65536.0) ? 1 / (1.0 - rate) : 0;
}
