/* Matrix products through cuBLASLt, with a plan cached for each problem.
 *
 * cuBLASLt is column-major, and so sees each of our matrices transposed: out' = b' . a'. Its A is our b. */
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/fp8.h"

#include <cublasLt.h>
#include <stdlib.h>
#include <string.h>

enum { WORKSPACE_BYTES = 32 << 20, MAX_PLANS = 512, MAX_BATCH = 65535, CANDIDATES = 8 };
enum { A, B, OUT, OPERANDS };

/* Everything that the choice of an algorithm depends on. All int64_t, so that memcmp meets no padding. */
typedef struct problem {
    int64_t batch, epilogue, bias_alignment, side_alignment;
    struct operand {
        int64_t dtype, transposed, rows, columns, pitch, stride, alignment; /* as stored, column-major */
    } of[OPERANDS];
    int64_t has_addend, fast_sums, reproducible;
} problem;

typedef struct plan {
    problem problem;
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t layouts[OPERANDS];
    cublasLtMatmulAlgo_t algorithm;
    bool found;
} plan;

typedef struct ms_cuda_products {
    cublasLtHandle_t handle;
    void *workspace;
    int count, oldest;
    plan plans[MAX_PLANS];
} products;

#define TRY_BLAS(call)                                                                                                 \
    do {                                                                                                               \
        cublasStatus_t status_ = (call);                                                                               \
        if (status_ != CUBLAS_STATUS_SUCCESS)                                                                          \
            return ms_fail(err, MS_EDEVICE, "cuBLASLt: %s, in %s", cublasLtGetStatusString(status_), #call);           \
    } while (0)

#define SET(kind, object, attribute, type, value)                                                                      \
    TRY_BLAS(cublasLt##kind##SetAttribute(object, CUBLASLT_##attribute, &(type){value}, sizeof(type)))

static void forget(plan *p) {
    if (p->operation)
        cublasLtMatmulDescDestroy(p->operation);
    for (int i = 0; i < OPERANDS; i++)
        if (p->layouts[i])
            cublasLtMatrixLayoutDestroy(p->layouts[i]);
    *p = (plan){0};
}

void ms_cuda_close_products(ms_cuda *d) {
    products *all = d->products;
    if (!all)
        return;
    for (int i = 0; i < all->count; i++)
        forget(&all->plans[i]);
    if (all->handle)
        cublasLtDestroy(all->handle);
    d->base.ops->free(&d->base, all->workspace);
    free(all);
    d->products = NULL;
}

static ms_status open_products(ms_cuda *d, ms_error *err) {
    if (!d->products && !(d->products = calloc(1, sizeof *d->products)))
        return ms_no_memory(err);
    if (!d->products->workspace)
        MS_TRY(d->base.ops->alloc(&d->base, WORKSPACE_BYTES, &d->products->workspace, err));
    if (!d->products->handle)
        TRY_BLAS(cublasLtCreate(&d->products->handle));
    return MS_OK;
}

/* The largest power of two, up to MS_ALIGNMENT, that divides all the addresses and offsets or-ed into `bits`. */
static int64_t alignment_of(uintptr_t bits) {
    bits |= MS_ALIGNMENT;
    return (int64_t)(bits & -bits);
}

static struct operand operand_of(const ms_matrix *x, ms_dtype dtype, int64_t batch, int64_t rows, int64_t columns) {
    int64_t width = x->transposed ? rows : columns, stride = batch > 1 ? x->batch_stride : 0;
    return (struct operand){
        .dtype = dtype,
        .transposed = x->transposed,
        .rows = width,
        .columns = x->transposed ? columns : rows,
        .pitch = x->pitch > width ? x->pitch : width, /* a single row's pitch may be anything */
        .stride = stride,
        .alignment = alignment_of((uintptr_t)x->data | (uintptr_t)stride * ms_dtype_size(dtype)),
    };
}

static cublasLtEpilogue_t epilogue_of(const ms_matmul_args *a) {
    if (a->activated)
        return a->bias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
    if (a->gelu_input)
        return CUBLASLT_EPILOGUE_DGELU;
    return a->bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
}

/* To cuBLASLt, the activation is the result, and GELU's input is an array on the side. */
static void *result_of(const ms_matmul_args *a) {
    return a->activated ? a->activated : a->out.data;
}

static const void *side_of(const ms_matmul_args *a) {
    return a->activated ? a->out.data : a->gelu_input;
}

/* `fp8`, here and below, is NULL unless `a` stands for such a product. It has the operands' dtypes and scales. */
static problem problem_of(const ms_matmul_args *a, const ms_fp8_matmul_args *fp8, int64_t out_stride) {
    ms_matrix out = {.data = result_of(a), .pitch = a->out_pitch, .batch_stride = out_stride};
    problem p = {
        .batch = a->batch,
        .epilogue = epilogue_of(a),
        .bias_alignment = alignment_of((uintptr_t)a->bias),
        .side_alignment = alignment_of((uintptr_t)side_of(a)),
        .has_addend = a->out.addend != NULL,
        .fast_sums = fp8 && fp8->fast,
        .of = {[A] = operand_of(&a->b, fp8 ? fp8->b.dtype : a->dtype, a->batch, a->k, a->n),
               [B] = operand_of(&a->a, fp8 ? fp8->a.dtype : a->dtype, a->batch, a->m, a->k),
               [OUT] = operand_of(&out, a->out.dtype, a->batch, a->m, a->n)},
    };
    p.of[OUT].alignment = alignment_of((uintptr_t)p.of[OUT].alignment | (uintptr_t)a->out.addend);
    return p;
}

static ms_status set_arrays(const plan *p, const ms_matmul_args *a, const ms_fp8_matmul_args *fp8, ms_error *err) {
    if (fp8) {
        SET(MatmulDesc, p->operation, MATMUL_DESC_A_SCALE_POINTER, const void *, &fp8->b.scale->inverse);
        SET(MatmulDesc, p->operation, MATMUL_DESC_B_SCALE_POINTER, const void *, &fp8->a.scale->inverse);
    }
    if (a->bias)
        SET(MatmulDesc, p->operation, MATMUL_DESC_BIAS_POINTER, const void *, a->bias);
    if (side_of(a)) {
        SET(MatmulDesc, p->operation, MATMUL_DESC_EPILOGUE_AUX_POINTER, const void *, side_of(a));
        SET(MatmulDesc, p->operation, MATMUL_DESC_EPILOGUE_AUX_LD, int64_t, p->problem.of[OUT].pitch);
    }
    return MS_OK;
}

static ms_status describe(plan *p, bool tf32, ms_error *err) {
    static const cudaDataType types[] = {[MS_F32] = CUDA_R_32F,
                                         [MS_BF16] = CUDA_R_16BF,
                                         [MS_F16] = CUDA_R_16F,
                                         [MS_E4M3] = CUDA_R_8F_E4M3,
                                         [MS_E5M2] = CUDA_R_8F_E5M2};
    const struct operand *of = p->problem.of;
    cublasComputeType_t compute = tf32 && of[A].dtype == MS_F32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    TRY_BLAS(cublasLtMatmulDescCreate(&p->operation, compute, CUDA_R_32F));
    SET(MatmulDesc, p->operation, MATMUL_DESC_TRANSA, int32_t, of[A].transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    SET(MatmulDesc, p->operation, MATMUL_DESC_TRANSB, int32_t, of[B].transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    SET(MatmulDesc, p->operation, MATMUL_DESC_EPILOGUE, uint32_t, (uint32_t)p->problem.epilogue);
    if (p->problem.fast_sums)
        SET(MatmulDesc, p->operation, MATMUL_DESC_FAST_ACCUM, int8_t, 1);
    for (int i = 0; i < OPERANDS; i++) {
        TRY_BLAS(cublasLtMatrixLayoutCreate(&p->layouts[i], types[of[i].dtype], (uint64_t)of[i].rows,
                                            (uint64_t)of[i].columns, of[i].pitch));
        if (p->problem.batch > 1) {
            SET(MatrixLayout, p->layouts[i], MATRIX_LAYOUT_BATCH_COUNT, int32_t, (int32_t)p->problem.batch);
            SET(MatrixLayout, p->layouts[i], MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t, of[i].stride);
        }
    }
    return MS_OK;
}

/* The input gradient of a linear layer over many rows. On Hopper these measure up to a fifth faster in tiles of
 * 128 x 160 than in the library's first choice. */
static bool prefers_small_tiles(const ms_cuda *d, const problem *p) {
    const struct operand *of = p->of;
    return d->capability == 90 && of[OUT].dtype != MS_F32 && !of[A].transposed && !of[B].transposed && !p->has_addend &&
           p->epilogue == CUBLASLT_EPILOGUE_DEFAULT && of[OUT].columns >= 16384 && of[OUT].rows >= 512 &&
           of[B].rows <= 4096;
}

static bool has_small_tiles(const cublasLtMatmulAlgo_t *algorithm) {
    uint32_t tile = 0;
    cublasLtMatmulAlgoConfigGetAttribute(algorithm, CUBLASLT_ALGO_CONFIG_TILE_ID, &tile, sizeof tile, NULL);
    return tile == CUBLASLT_MATMUL_TILE_128x160;
}

/* By rule alone: timing the candidates would make results differ between runs and between ranks. */
static ms_status choose(ms_cuda *d, cublasLtMatmulPreference_t wishes, plan *p, ms_error *err) {
    const struct operand *of = p->problem.of;
    SET(MatmulPreference, wishes, MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t, WORKSPACE_BYTES);
    SET(MatmulPreference, wishes, MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, uint32_t, (uint32_t)of[A].alignment);
    SET(MatmulPreference, wishes, MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, uint32_t, (uint32_t)of[B].alignment);
    SET(MatmulPreference, wishes, MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, uint32_t, (uint32_t)of[OUT].alignment);
    SET(MatmulPreference, wishes, MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, uint32_t, (uint32_t)of[OUT].alignment);
    /* The other schemes add a split sum's parts in the result's dtype, and one of them in place. */
    if (of[OUT].dtype != MS_F32 || p->problem.reproducible)
        SET(MatmulPreference, wishes, MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t,
            CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    cublasLtMatmulHeuristicResult_t ranked[CANDIDATES] = {0};
    int count = 0, wanted = prefers_small_tiles(d, &p->problem) ? CANDIDATES : 1;
    cublasStatus_t asking =
        cublasLtMatmulAlgoGetHeuristic(d->products->handle, p->operation, p->layouts[A], p->layouts[B], p->layouts[OUT],
                                       p->layouts[OUT], wishes, wanted, ranked, &count);
    if (asking == CUBLAS_STATUS_NOT_SUPPORTED)
        return MS_OK;
    TRY_BLAS(asking);
    p->found = count > 0;
    p->algorithm = ranked[0].algo;
    for (int i = count - 1; i >= 0 && count > 1; i--)
        if (has_small_tiles(&ranked[i].algo))
            p->algorithm = ranked[i].algo;
    return MS_OK;
}

static ms_status make_plan(ms_cuda *d, plan *p, const ms_matmul_args *a, const ms_fp8_matmul_args *fp8, ms_error *err) {
    MS_TRY(describe(p, d->options.tf32, err));
    MS_TRY(set_arrays(p, a, fp8, err)); /* the choice of algorithm reads their alignment */
    cublasLtMatmulPreference_t wishes;
    TRY_BLAS(cublasLtMatmulPreferenceCreate(&wishes));
    ms_status status = choose(d, wishes, p, err);
    cublasLtMatmulPreferenceDestroy(wishes);
    return status;
}

static ms_status find_plan(ms_cuda *d, const ms_matmul_args *a, const ms_fp8_matmul_args *fp8, int64_t out_stride,
                           plan **out, ms_error *err) {
    MS_TRY(open_products(d, err));
    products *all = d->products;
    problem wanted = problem_of(a, fp8, out_stride);
    wanted.reproducible = d->base.reproducible;
    for (int i = 0; i < all->count; i++) {
        *out = &all->plans[i];
        if (memcmp(&(*out)->problem, &wanted, sizeof wanted) == 0)
            return MS_OK;
    }
    if (all->count < MAX_PLANS) {
        *out = &all->plans[all->count++];
    } else {
        *out = &all->plans[all->oldest];
        all->oldest = (all->oldest + 1) % MAX_PLANS;
        forget(*out);
    }
    (*out)->problem = wanted;
    ms_status status = make_plan(d, *out, a, fp8, err);
    if (status != MS_OK)
        forget(*out);
    return status;
}

static ms_strided like_out(const ms_matmul_args *a, int64_t out_stride, const void *array) {
    return (ms_strided){(void *)array, a->out.dtype, {out_stride, a->out_pitch, 1}};
}

/* out = addend + bias, where either may be missing. */
static ms_status add_without_product(ms_cuda *d, const ms_matmul_args *a, int64_t out_stride, const void *addend,
                                     ms_error *err) {
    ms_map_args sum = {.ndim = 3, .dims = {a->batch, a->m, a->n}};
    sum.out = like_out(a, out_stride, a->out.data);
    int terms = 0;
    if (addend)
        sum.in[terms++] = like_out(a, out_stride, addend);
    if (a->bias)
        sum.in[terms++] = (ms_strided){(void *)a->bias, a->dtype, {0, 0, 1}};
    sum.fn = terms == 0 ? MS_FN_FILL : terms == 1 ? MS_FN_COPY : MS_FN_ADD;
    return ms_cuda_map(&d->base, &sum, err);
}

static ms_status run_plan(ms_cuda *d, const plan *p, const ms_matmul_args *a, const ms_fp8_matmul_args *fp8,
                          ms_error *err) {
    if (!p->found)
        return ms_fail(err, MS_EDEVICE,
                       "cuBLASLt has no kernel for a batch of %lld matmuls [%lld, %lld] x [%lld, %lld] in %s",
                       (long long)a->batch, (long long)a->m, (long long)a->k, (long long)a->k, (long long)a->n,
                       fp8 ? "fp8" : ms_dtype_name(a->dtype));
    MS_TRY(set_arrays(p, a, fp8, err));
    const float alpha = 1, beta = a->out.addend ? 1 : 0;
    TRY_BLAS(cublasLtMatmul(d->products->handle, p->operation, &alpha, a->b.data, p->layouts[A], a->a.data,
                            p->layouts[B], &beta, a->out.addend ? a->out.addend : result_of(a), p->layouts[OUT],
                            result_of(a), p->layouts[OUT], &p->algorithm, d->products->workspace, WORKSPACE_BYTES,
                            d->stream));
    return MS_OK;
}

static ms_status multiply(ms_cuda *d, const ms_matmul_args *a, const ms_fp8_matmul_args *fp8, int64_t out_stride,
                          ms_error *err) {
    plan *p = NULL;
    if (!(fp8 && a->bias && a->dtype == MS_F32)) { /* the fp8 kernels take only a 16-bit bias */
        MS_TRY(find_plan(d, a, fp8, out_stride, &p, err));
        if (p->found || !a->bias)
            return run_plan(d, p, a, fp8, err);
    }
    ms_matmul_args unbiased = *a;
    unbiased.bias = NULL;
    MS_TRY(find_plan(d, &unbiased, fp8, out_stride, &p, err));
    MS_TRY(run_plan(d, p, &unbiased, fp8, err));
    return add_without_product(d, a, out_stride, a->out.data, err);
}

static void *advance(const void *array, ms_dtype dtype, int64_t elements) {
    return array ? (char *)array + elements * (int64_t)ms_dtype_size(dtype) : NULL;
}

/* The fast kernels need extents that are multiples of 8, even where the pitches are; the others take six times as long.
 * So a long, odd extent such as a vocabulary is cut in two. The rest is kept well over 1, because the library's
 * matrix-vector kernels overflow on arrays of 2^31 elements. Returns the aligned part, or 0 for no cut. */
static int64_t aligned_part(const ms_matmul_args *a, int64_t extent) {
    bool could_be_fast = a->dtype != MS_F32 && (a->a.pitch | a->b.pitch | a->out_pitch) % 8 == 0;
    return could_be_fast && extent >= 4096 && extent % 8 != 0 ? extent / 64 * 64 - 64 : 0;
}

/* The matrix from its element [row, column] on. */
static const void *corner(const ms_matrix *x, ms_dtype dtype, int64_t row, int64_t column) {
    return advance(x->data, dtype, x->transposed ? column * x->pitch + row : row * x->pitch + column);
}

static void advance_output(ms_matmul_args *a, int64_t elements) {
    a->out.data = advance(a->out.data, a->out.dtype, elements);
    a->out.addend = advance(a->out.addend, a->out.dtype, elements);
}

static ms_status multiply_in_parts(ms_cuda *d, const ms_matmul_args *a, int64_t out_stride, ms_error *err) {
    int64_t m = aligned_part(a, a->m), n = aligned_part(a, a->n), k = aligned_part(a, a->k);
    if (m + n + k == 0)
        return multiply(d, a, NULL, out_stride, err);
    ms_matmul_args most = *a, rest = *a;
    if (m > 0) {
        most.m = m;
        rest.m -= m;
        rest.a.data = corner(&a->a, a->dtype, m, 0);
        advance_output(&rest, m * a->out_pitch);
    } else if (n > 0) {
        most.n = n;
        rest.n -= n;
        rest.b.data = corner(&a->b, a->dtype, 0, n);
        rest.bias = advance(a->bias, a->dtype, n);
        advance_output(&rest, n);
    } else { /* the small part goes first, since it is the one that is rounded twice */
        most.k = k;
        most.out.addend = a->out.data;
        rest.k -= k;
        rest.a.data = corner(&a->a, a->dtype, 0, k);
        rest.b.data = corner(&a->b, a->dtype, k, 0);
        rest.bias = NULL;
    }
    MS_TRY(multiply(d, &rest, NULL, out_stride, err));
    return multiply_in_parts(d, &most, out_stride, err);
}

ms_status ms_cuda_product(ms_cuda *d, const ms_matmul_args *a, int64_t out_stride, ms_error *err) {
    if (a->batch == 0 || a->m == 0 || a->n == 0)
        return MS_OK;
    if (a->k == 0)
        return add_without_product(d, a, out_stride, a->out.addend, err);
    MS_TRY(ms_cuda_enter(d, err));
    for (int64_t first = 0; first < a->batch; first += MAX_BATCH) {
        ms_matmul_args part = *a;
        part.batch = a->batch - first < MAX_BATCH ? a->batch - first : MAX_BATCH;
        part.a.data = advance(a->a.data, a->dtype, first * a->a.batch_stride);
        part.b.data = advance(a->b.data, a->dtype, first * a->b.batch_stride);
        advance_output(&part, first * out_stride);
        MS_TRY(multiply_in_parts(d, &part, out_stride, err));
    }
    return MS_OK;
}

/* Whether cuBLASLt has fast kernels with GELU for this. */
static bool can_fuse_gelu(const ms_matmul_args *a) {
    uintptr_t addresses = (uintptr_t)a->a.data | (uintptr_t)a->b.data | (uintptr_t)a->bias | (uintptr_t)result_of(a) |
                          (uintptr_t)side_of(a);
    return a->dtype != MS_F32 && a->batch == 1 && a->m > 0 && a->n > 0 && a->k > 0 && !(a->gelu_input && a->bias) &&
           (a->m | a->n | a->k | a->a.pitch | a->b.pitch | a->out_pitch) % 8 == 0 && addresses % 16 == 0;
}

static ms_status multiply_with_gelu(ms_cuda *d, const ms_matmul_args *a, int64_t out_stride, ms_error *err) {
    if (can_fuse_gelu(a)) {
        plan *p = NULL;
        MS_TRY(ms_cuda_enter(d, err));
        MS_TRY(find_plan(d, a, NULL, out_stride, &p, err));
        if (p->found)
            return run_plan(d, p, a, NULL, err);
    }
    ms_matmul_args product = *a;
    product.activated = NULL;
    product.gelu_input = NULL;
    MS_TRY(ms_cuda_product(d, &product, out_stride, err));
    ms_map_args gelu = {.fn = a->activated ? MS_FN_GELU : MS_FN_GELU_GRAD,
                        .ndim = 3,
                        .dims = {a->batch, a->m, a->n},
                        .out = like_out(a, out_stride, result_of(a)),
                        .in = {like_out(a, out_stride, a->out.data), like_out(a, out_stride, a->gelu_input)}};
    return ms_cuda_map(&d->base, &gelu, err);
}

ms_status ms_cuda_matmul(ms_device *device, const ms_matmul_args *a, ms_error *err) {
    int64_t out_stride = a->m * a->out_pitch;
    return side_of(a) ? multiply_with_gelu(ms_cuda_of(device), a, out_stride, err)
                      : ms_cuda_product(ms_cuda_of(device), a, out_stride, err);
}

ms_status ms_cuda_scaled_product(ms_cuda *d, const ms_matmul_args *a, const ms_fp8_matmul_args *fp8, ms_error *err) {
    MS_TRY(ms_cuda_enter(d, err));
    return multiply(d, a, fp8, 0, err);
}
