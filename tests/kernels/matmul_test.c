#include "kernels/cpu/launch.h"
#include "tests/kernels/support.h"

/* `values` gets the [batch, rows, columns] elements. The gaps between stored rows hold NaN. */
static ms_matrix make_matrix(rig *r, int64_t batch, int64_t rows, int64_t columns, bool transposed, int64_t gap,
                             double **values) {
    int64_t count = batch * rows * columns, pitch = (transposed ? rows : columns) + gap;
    int64_t stride = (transposed ? columns : rows) * pitch;
    void *data = poison(r, r->dtype, batch * stride), *dense = noise(r, r->dtype, count, 1);
    *values = zeros(r, count);
    for (int64_t n = 0; n < count; n++) {
        int64_t i = n / columns % rows, j = n % columns;
        (*values)[n] = at(dense, r->dtype, n);
        ms_store_double(data, r->dtype, n / columns / rows * stride + (transposed ? j * pitch + i : i * pitch + j),
                        (*values)[n]);
    }
    return (ms_matrix){data, transposed, pitch, batch > 1 ? stride : 0};
}

/* The bits of `variant` choose the transposes, the accumulator, the gaps, the bias, and whether b is repeated. */
static void check(rig *r, int64_t batch, int64_t m, int64_t n, int64_t k, int variant) {
    int accumulator = variant >> 2 & 3;
    int64_t gap = variant & 16 ? 3 : 0, b_batch = variant & 64 ? 1 : batch;
    double *x, *y, *want;
    ms_matmul_args a = {batch, m, n, k, r->dtype, .out_pitch = n + gap};
    a.a = make_matrix(r, batch, m, k, variant & 1, gap, &x);
    a.b = make_matrix(r, b_batch, k, n, variant & 2, gap, &y);
    a.out = make_accumulator(r, accumulator, r->dtype, batch * m * a.out_pitch, &want);
    a.bias = variant & 32 && a.out.dtype == a.dtype ? noise(r, r->dtype, n, 1) : NULL;
    RUN(r, matmul, &a);
    for (int64_t row = 0; row < batch * m; row++) {
        double *sums = want + row * a.out_pitch, *right = y + row / m % b_batch * k * n;
        for (int64_t i = 0; i < k; i++)
            for (int64_t j = 0; j < n; j++)
                sums[j] += x[row * k + i] * right[i * n + j];
        for (int64_t j = 0; j < a.out_pitch; j++) {
            double untouched = a.out.addend == a.out.data ? sums[j] : NAN;
            double value = j >= n ? untouched : sums[j] + (a.bias ? at(a.bias, a.dtype, j) : 0);
            EXPECT(r, a.out.data, a.out.dtype, row * a.out_pitch + j, value, 2 + 2 * sqrt((double)k));
        }
    }
}

Test(matmul, every_mix_of_transposes_pitches_accumulators_and_bias_is_right) {
    for (rig r = {0}; next_rig(&r);)
        for (int variant = 0; variant < 128; variant++)
            check(&r, 2, 1 + variant % 19, 1 + variant * 7 % 67, 1 + variant * 5 % 23, variant);
}

Test(matmul, sizes_beyond_one_block_in_each_direction_are_right) {
    static const int64_t sizes[][4] = {{1, 101, 211, 263}, {1, 3203, 5, 9},  {1, 5, 3203, 17}, {1, 7, 19, 1543},
                                       {5, 50, 33, 40},    {1, 1, 203, 531}, {2, 3, 37, 300},  {1, 53, 1, 300}};
    for (rig r = {0}; next_rig(&r);)
        for (int c = 0; c < 4 * MS_COUNT(sizes); c++) {
            const int64_t *s = sizes[c / 4];
            check(&r, s[0], s[1], s[2], s[3], c % 4 + 4 * ((c * 11 + r.round) % 32));
        }
}

Test(matmul, a_long_sum_that_threads_share_reaches_every_accumulator) {
    for (rig r = {0}; next_rig(&r);)
        for (int variant = 1; variant < 32; variant += 2)
            check(&r, 1, 29 + variant, 70 - variant, 1203, variant);
}

Test(slow_matmul, threads_keep_no_copies_of_a_large_gradient) {
    enum { SIZE = 768, DEPTH = 2400 };
    for (rig r = {0}; next_rig(&r);) {
        if (r.round > 0)
            continue;
        ms_matrix x = {zeros(&r, (int64_t)DEPTH * SIZE), .pitch = SIZE}, dy = {x.data, true, .pitch = SIZE};
        float *out = poison(&r, MS_F32, (int64_t)SIZE * SIZE);
        RUN(&r, matmul, (&(ms_matmul_args){1, SIZE, SIZE, DEPTH, MS_F32, dy, x, .out.data = out, .out_pitch = SIZE}));
        cr_assert_lt(ms_cpu_scratch(r.device, 0) - (float *)ms_cpu_shared(r.device), (int64_t)SIZE * SIZE);
    }
}

Test(matmul, a_transposed_factor_with_distant_rows_is_right) {
    for (rig r = {0}; next_rig(&r);)
        check(&r, 1, 401, 67, 200, 1 + 4 * r.round % 32);
}

Test(matmul, rows_that_are_whole_pages_apart_are_right) {
    for (rig r = {0}; next_rig(&r);) {
        check(&r, 1, 29, 9, 1024, 0);
        check(&r, 1, 1024, 9, 5, 1);
    }
}

Test(matmul, a_product_over_nothing_is_its_addend_and_bias) {
    for (rig r = {0}; next_rig(&r);)
        for (int variant = 0; variant < 64; variant++) {
            check(&r, 2, 5, 19, 0, variant);
            check(&r, variant % 3 != 0, variant % 3 != 1, variant % 3 != 2, 4, variant);
        }
}

/* Zeroes all but every `period`th stored row, half of them with -0. One live row has only its last element. */
static void thin_out(ms_matrix *x, ms_dtype dtype, int64_t rows, int64_t length, int64_t period) {
    for (int64_t row = 0; row < rows; row++)
        for (int64_t j = 0; j < length; j++)
            if (row % period != period - 1 || (row == period - 1 && j < length - 1))
                ms_store_double((void *)x->data, dtype, row * x->pitch + j, row % 2 ? -0.0 : 0.0);
}

Test(matmul, the_gradient_of_an_input_keeps_its_bits_when_rows_of_zeros_are_skipped) {
    static const int64_t cases[][4] = {{97, 53, 851, 7}, {1700, 35, 75, 2}, {40, 811, 131, 3}, {90, 70, 700, 100}};
    for (rig r = {0}; next_rig(&r);)
        for (int c = 0; c < MS_COUNT(cases); c++) {
            int64_t m = cases[c][0], n = cases[c][1], k = cases[c][2], count = m * (n + 3);
            double *unused;
            ms_matmul_args a = {1, m, n, k, r.dtype, .out_pitch = n + 3};
            a.a = make_matrix(&r, 1, m, k, false, 5, &unused);
            a.b = make_matrix(&r, 1, k, n, false, 0, &unused);
            a.gelu_input = (c + r.round) % 2 ? noise(&r, r.dtype, count, 3) : NULL;
            thin_out(&a.a, r.dtype, m, k, cases[c][3]);
            void *full = poison(&r, r.dtype, count), *skipped = poison(&r, r.dtype, count);
            a.out = (ms_accumulator){full, NULL, r.dtype};
            RUN(&r, matmul, &a);
            a.out.data = skipped;
            a.of_gradient = true;
            RUN(&r, matmul, &a);
            for (int64_t i = 0; i < count; i++) {
                double got = at(skipped, r.dtype, i), want = at(full, r.dtype, i);
                if (i % a.out_pitch < n ? got != want : !isnan(got))
                    cr_assert_fail("case %d, round %d: [%ld] is %.9g, not %.9g", c, r.round, (long)i, got, want);
            }
            ms_store_double((void *)a.b.data, r.dtype, 0, INFINITY);
            RUN(&r, matmul, &a);
            bool by_blas = r.round <= 3;
            cr_assert(by_blas || at(skipped, r.dtype, 0) == 0, "the first row was multiplied");
        }
}

Test(matmul, the_gradient_of_a_weight_skips_rows_of_zeros_in_either_factor) {
    static const int64_t cases[][4] = {{53, 67, 1301, 3}, {1601, 35, 77, 7}, {31, 811, 170, 2}, {70, 90, 700, 1000}};
    for (rig r = {0}; next_rig(&r);)
        for (int c = 0; c < MS_COUNT(cases); c++) {
            int64_t m = cases[c][0], n = cases[c][1], k = cases[c][2], period = cases[c][3];
            bool left = (c + r.round / 4) % 2;
            double *unused, *want;
            ms_matmul_args a = {1, m, n, k, r.dtype, .out_pitch = n, .of_gradient = true};
            a.a = make_matrix(&r, 1, m, k, true, 5, &unused);
            a.b = make_matrix(&r, 1, k, n, false, 2, &unused);
            a.out = make_accumulator(&r, (c + r.round) % 4, r.dtype, m * n, &want);
            thin_out(left ? &a.a : &a.b, r.dtype, k, left ? m : n, period);
            ms_store_double((void *)(left ? a.b.data : a.a.data), r.dtype, 0, NAN); /* in a row that is skipped */
            RUN(&r, matmul, &a);
            for (int64_t i = 0; i < m * n; i++) {
                for (int64_t row = period - 1; row < k; row += period)
                    want[i] +=
                        at(a.a.data, r.dtype, row * a.a.pitch + i / n) * at(a.b.data, r.dtype, row * a.b.pitch + i % n);
                EXPECT(&r, a.out.data, a.out.dtype, i, want[i], 2 + 2 * sqrt((double)k));
            }
        }
}

static double gelu(double x) {
    return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

static void check_gelu(rig *r, int64_t m, int64_t n, int64_t k, bool gradient) {
    double *x, *y;
    ms_matmul_args a = {1, m, n, k, r->dtype, .bias = noise(r, r->dtype, n, 1), .out_pitch = n + 3};
    a.a = make_matrix(r, 1, m, k, false, 0, &x);
    a.b = make_matrix(r, 1, k, n, !gradient, 0, &y);
    int64_t count = m * a.out_pitch;
    a.out = (ms_accumulator){poison(r, r->dtype, count), NULL, r->dtype};
    a.activated = gradient ? NULL : poison(r, r->dtype, count);
    a.gelu_input = gradient ? noise(r, r->dtype, count, 3) : NULL;
    RUN(r, matmul, &a);
    for (int64_t i = 0; i < count; i++) {
        int64_t row = i / a.out_pitch, j = i % a.out_pitch;
        double sum = j < n ? at(a.bias, r->dtype, j) : NAN, input = gradient ? at(a.gelu_input, r->dtype, i) : 0;
        for (int64_t step = 0; j < n && step < k; step++)
            sum += x[row * k + step] * y[step * n + j];
        double slope = gradient ? (gelu(input + 1e-5) - gelu(input - 1e-5)) / 2e-5 : 1;
        EXPECT(r, a.out.data, r->dtype, i, sum * slope, 2 + 2 * sqrt((double)k));
        if (a.activated)
            EXPECT(r, a.activated, r->dtype, i, gelu(at(a.out.data, r->dtype, i)), 1);
    }
}

Test(matmul, gelu_and_its_slope_are_applied_once_to_the_finished_sums) {
    for (rig r = {0}; next_rig(&r);)
        for (int gradient = 0; gradient < 2; gradient++) {
            check_gelu(&r, 13, 403, 201, gradient);
            check_gelu(&r, 2, 19, 5, gradient);
            check_gelu(&r, 5, 7, 0, gradient);
        }
}

/* Recomputation may apply alone a function that the forward pass had fused. */
Test(matmul, gelu_and_its_slope_have_the_bits_of_their_own_kernels) {
    enum { N = 1003 };
    static const float odd[] = {0, -0.0f, INFINITY, -INFINITY, 1e30f, -1e30f, 200, -200, 10, -10, 1e-30f, NAN};
    for (rig r = {0}; next_rig(&r);)
        for (int gradient = 0; r.dtype == MS_F32 && gradient < 2; gradient++) {
            float one = 1, *x = noise(&r, MS_F32, N, 12), *dy = noise(&r, MS_F32, N, 1);
            float *out = poison(&r, MS_F32, N), *fused = gradient ? out : poison(&r, MS_F32, N);
            float *alone = poison(&r, MS_F32, N), *first = gradient ? dy : x;
            memcpy(x, odd, sizeof odd);
            RUN(&r, matmul,
                (&(ms_matmul_args){1, 1, N, 1, MS_F32, .a = {&one, .pitch = 1}, .b = {first, .pitch = N},
                                   .out = {out, NULL, MS_F32}, .out_pitch = N, .activated = gradient ? NULL : fused,
                                   .gelu_input = gradient ? x : NULL}));
            RUN(&r, map,
                (&(ms_map_args){gradient ? MS_FN_GELU_GRAD : MS_FN_GELU,
                                1,
                                {N},
                                .out = {alone, MS_F32, {1}},
                                .in = {{first, MS_F32, {1}}, {x, MS_F32, {1}}}}));
            for (int i = 0; i < N; i++)
                if (fused[i] != alone[i] && !(isnan(fused[i]) && isnan(alone[i])))
                    cr_assert_fail("round %d, at %.9g: %.9g, not %.9g", r.round, x[i], fused[i], alone[i]);
        }
}
