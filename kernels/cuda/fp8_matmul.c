/* fp8 products. If the fast path fails its proof, the simple one multiplies the same numbers as bf16. */
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/fp8.h"
#include "kernels/cuda/proofs.h"

enum { LEAST_CAPABILITY = 89 };

static ms_status check_gpu(const ms_cuda *d, ms_error *err) {
    if (d->capability >= LEAST_CAPABILITY)
        return MS_OK;
    return ms_fail(err, MS_EDEVICE,
                   "fp8 needs a GPU of compute capability 8.9 or more, such as an L40S or an H100, but this one (%s) "
                   "has %d.%d; train in bfloat16 (--bf16) instead",
                   d->base.description, d->capability / 10, d->capability % 10);
}

static ms_matmul_args product_of(const ms_fp8_matmul_args *a) {
    return (ms_matmul_args){.batch = 1,
                            .m = a->m,
                            .n = a->n,
                            .k = a->k,
                            .dtype = a->out.dtype,
                            .a = {.data = a->a.data, .pitch = a->k},
                            .b = {.data = a->b.data, .transposed = true, .pitch = a->k},
                            .bias = a->bias,
                            .out = a->out,
                            .out_pitch = a->n};
}

/* out = addend + sums + bias */
static ms_status finish(ms_cuda *d, const ms_fp8_matmul_args *a, ms_strided sums, ms_error *err) {
    ms_dtype dtype = a->out.dtype;
    ms_map_args map = {MS_FN_ADD, 2, {a->m, a->n}, sums, .in = {sums, {(void *)a->bias, dtype, {0, 1}}}};
    if (a->bias)
        MS_TRY(ms_cuda_map(&d->base, &map, err));
    map.fn = a->out.addend ? MS_FN_ADD : MS_FN_COPY;
    map.in[1] = (ms_strided){(void *)a->out.addend, dtype, {a->n, 1}};
    map.out = (ms_strided){a->out.data, dtype, {a->n, 1}};
    return ms_cuda_map(&d->base, &map, err);
}

/* By way of fp32 rows in scratch memory, which take b's padding along and so are aligned. */
static ms_status multiply_aside(ms_cuda *d, const ms_fp8_matmul_args *a, bool fast, ms_error *err) {
    ms_matmul_args product = product_of(a);
    int64_t n = ms_fp8_padded(a->n);
    size_t sums = ms_aligned((size_t)(a->m * n) * sizeof(float)), element = fast ? 0 : ms_dtype_size(MS_BF16);
    size_t left = ms_aligned((size_t)(a->m * a->k) * element), right = (size_t)(n * a->k) * element;
    void *memory = NULL;
    MS_TRY(ms_cuda_scratch(d, sums + left + right, &memory, err));
    char *scratch = memory;
    product.n = product.out_pitch = n;
    product.bias = NULL;
    product.out = (ms_accumulator){.data = scratch, .dtype = MS_F32};
    if (fast) {
        MS_TRY(ms_cuda_scaled_product(d, &product, a, err));
    } else {
        product.dtype = MS_BF16;
        product.a.data = scratch + sums;
        product.b.data = scratch + sums + left;
        MS_TRY(ms_cuda_fp8_to_bf16(d, &a->a, a->m * a->k, scratch + sums, err));
        MS_TRY(ms_cuda_fp8_to_bf16(d, &a->b, n * a->k, scratch + sums + left, err));
        MS_TRY(ms_cuda_product(d, &product, 0, err));
    }
    return finish(d, a, (ms_strided){scratch, MS_F32, {n, 1}}, err);
}

static ms_status multiply(ms_cuda *d, const ms_fp8_matmul_args *a, bool fast, ms_error *err) {
    const ms_matmul_args product = product_of(a);
    if (a->m == 0 || a->n == 0 || a->k == 0)
        return ms_cuda_product(d, &product, 0, err);
    uintptr_t addresses = (uintptr_t)a->bias | (uintptr_t)a->out.data | (uintptr_t)a->out.addend;
    if (fast && a->n % MS_FP8_MULTIPLE == 0 && addresses % MS_FP8_MULTIPLE == 0)
        return ms_cuda_scaled_product(d, &product, a, err);
    return multiply_aside(d, a, fast, err);
}

ms_status ms_cuda_fp8_matmul(ms_device *device, const ms_fp8_matmul_args *a, ms_error *err) {
    ms_cuda *d = ms_cuda_of(device);
    MS_TRY(check_gpu(d, err));
    return multiply(d, a, ms_cuda_may_take(d, MS_PATH_FP8), err);
}

/* ---- The proof: both casts, and the product of one's plain copy and the other's transposed one ---- */

typedef struct problem {
    int32_t a_dtype, b_dtype, out_dtype, has_bias, fast_sums;
} problem;

static ms_status make_operand(ms_cuda *d, ms_cuda_trial *t, int64_t rows, int64_t columns, bool transposed, bool fast,
                              ms_fp8_matrix *out, ms_error *err) {
    const ms_fp8_scale scale = {.inverse = 0x1p-6f, .factor = 0x1p6f};
    ms_fp8_cast_args cast = {.rows = rows,
                             .columns = columns,
                             .padded_rows = ms_fp8_padded(rows),
                             .padded_columns = ms_fp8_padded(columns),
                             .dtype = MS_BF16};
    void *x = NULL, *codes = NULL, *scales = NULL;
    MS_TRY(ms_cuda_trial_noise(t, MS_BF16, rows * columns, &x, err));
    MS_TRY(ms_cuda_trial_noise(t, MS_BOOL, cast.padded_rows * cast.padded_columns, &codes, err));
    MS_TRY(ms_cuda_trial_input(t, &scale, sizeof scale, &scales, err));
    cast.in[0] = x;
    cast.out[0] = (ms_fp8_copies){scales, out->dtype, transposed ? NULL : codes, transposed ? codes : NULL, NULL};
    out->data = codes;
    out->scale = scales;
    return ms_cuda_cast_to_fp8(d, &cast, fast, err);
}

static ms_status attempt(ms_cuda *d, ms_cuda_trial *t, const void *given, bool fast, ms_error *err) {
    enum { M = 43, N = 144, K = 136 }; /* more than one tile of a cast, and with padding */
    const problem *p = given;
    ms_fp8_matmul_args a = {M,
                            N,
                            ms_fp8_padded(K),
                            .a.dtype = (ms_dtype)p->a_dtype,
                            .b.dtype = (ms_dtype)p->b_dtype,
                            .out.dtype = (ms_dtype)p->out_dtype,
                            .fast = p->fast_sums};
    void *bias = NULL, *addend = NULL;
    MS_TRY(make_operand(d, t, M, K, false, fast, &a.a, err));
    MS_TRY(make_operand(d, t, K, N, true, fast, &a.b, err));
    MS_TRY(ms_cuda_trial_noise(t, a.out.dtype, N, &bias, err));
    MS_TRY(ms_cuda_trial_noise(t, a.out.dtype, (int64_t)M * N, &addend, err));
    MS_TRY(ms_cuda_trial_output(t, "result", a.out.dtype, (int64_t)M * N, 0x1p-6f, &a.out.data, err));
    a.bias = p->has_bias ? bias : NULL;
    a.out.addend = addend;
    return multiply(d, &a, fast, err);
}

ms_status ms_cuda_prove_fp8(ms_device *device, const ms_fp8_matmul_args *a, ms_error *err) {
    ms_cuda *d = ms_cuda_of(device);
    const problem p = {a->a.dtype, a->b.dtype, a->out.dtype, a->bias != NULL, a->fast};
    MS_TRY(check_gpu(d, err));
    return ms_cuda_prove(d, MS_PATH_FP8, attempt, &p, sizeof p, err);
}
