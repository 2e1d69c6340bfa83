/* The widest vector of this build, and the reductions that compilers will not vectorise well by themselves. */
#ifndef MS_CPU_VECTOR_H
#define MS_CPU_VECTOR_H

#include "kernels/formulas/elementary.h"

#ifdef __AVX__
#include <immintrin.h>
#endif

/* Compilers for aarch64 assume NEON in the portable build too, so the Makefile says which build this is. */
#ifndef MS_NEON
#define MS_NEON 0
#elif MS_NEON
#include <arm_neon.h>
#endif

#if defined(__AVX512F__)
#define MS_LANES 16
#elif defined(__AVX2__)
#define MS_LANES 8
#else
#define MS_LANES 4
#endif

enum { MS_REGISTERS = MS_LANES == 16 || MS_NEON ? 32 : 16 }; /* that hold a vector, which bounds a product's tile */

/* A loop of at most 12 turns, whose number is known once its function is inlined. Given a count, Clang would
 * unroll before that, and leave the loop's arrays in memory. */
#ifdef __clang__
#define MS_UNROLLED_FOR(...) _Pragma("clang loop unroll(full)") for (__VA_ARGS__)
#else
#define MS_UNROLLED_FOR(...) _Pragma("GCC unroll 12") for (__VA_ARGS__)
#endif

typedef float ms_vector __attribute__((vector_size(MS_LANES * sizeof(float))));
typedef int32_t ms_lanes __attribute__((vector_size(MS_LANES * sizeof(float))));
typedef uint32_t ms_words __attribute__((vector_size(MS_LANES * sizeof(float))));
typedef float ms_quad __attribute__((vector_size(4 * sizeof(float))));

MS_FORMULA ms_vector ms_load(const float *from) {
    ms_vector v;
    memcpy(&v, from, sizeof v);
    return v;
}

MS_FORMULA void ms_store(float *to, ms_vector v) {
    memcpy(to, &v, sizeof v);
}

MS_FORMULA ms_vector ms_splat(float x) {
    return x - (ms_vector){0};
}

MS_FORMULA float ms_add_lanes(ms_vector v) {
    union {
        ms_vector whole;
        ms_quad quads[MS_LANES / 4];
    } u = {v};
    ms_quad sum = u.quads[0];
    for (int i = 1; i < MS_LANES / 4; i++)
        sum += u.quads[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* The sum of (x - shift) * (y - shift), or of x - shift when y is NULL. Four sums hide the latency of an addition. */
MS_FORMULA float ms_sum_of(const float *x, const float *y, float shift, int64_t count) {
    const int64_t lanes = MS_LANES;
    ms_vector sums[4] = {{0}};
    int64_t i = 0;
    for (; i + 4 * lanes <= count; i += 4 * lanes)
#pragma GCC unroll 4
        for (int64_t j = 0; j < 4; j++) {
            ms_vector term = ms_load(x + i + j * lanes) - shift;
            sums[j] += y ? term * (ms_load(y + i + j * lanes) - shift) : term;
        }
    for (; i + lanes <= count; i += lanes)
        sums[0] += y ? (ms_load(x + i) - shift) * (ms_load(y + i) - shift) : ms_load(x + i) - shift;
    float rest = 0;
    for (; i < count; i++)
        rest += y ? (x[i] - shift) * (y[i] - shift) : x[i] - shift;
    return ms_add_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) + rest;
}

/* The same in pieces that add up in double, so that the error does not grow with the length. */
MS_FORMULA float ms_long_sum_of(const float *x, const float *y, float shift, int64_t count) {
    enum { PIECE = 64 * MS_LANES };
    double sum = 0;
    for (int64_t i = 0; i < count; i += PIECE)
        sum += ms_sum_of(x + i, y ? y + i : NULL, shift, count - i < PIECE ? count - i : PIECE);
    return (float)sum;
}

MS_FORMULA float ms_sum(const float *x, int64_t count) {
    return ms_long_sum_of(x, NULL, 0, count);
}

MS_FORMULA __attribute__((nonnull)) float ms_dot(const float *x, const float *y, int64_t count) {
    return ms_long_sum_of(x, y, 0, count);
}

/* In these two, y where either is NaN. */
MS_FORMULA ms_vector ms_larger(ms_vector x, ms_vector y) {
#if MS_LANES == 16 && defined(__AVX512F__)
    return _mm512_max_ps(x, y);
#elif MS_LANES == 8 && defined(__AVX__)
    return _mm256_max_ps(x, y);
#else
    ms_lanes first = x > y;
    return (ms_vector)((first & (ms_lanes)x) | (~first & (ms_lanes)y));
#endif
}

MS_FORMULA ms_vector ms_smaller(ms_vector x, ms_vector y) {
#if MS_LANES == 16 && defined(__AVX512F__)
    return _mm512_min_ps(x, y);
#elif MS_LANES == 8 && defined(__AVX__)
    return _mm256_min_ps(x, y);
#else
    ms_lanes first = x < y;
    return (ms_vector)((first & (ms_lanes)x) | (~first & (ms_lanes)y));
#endif
}

/* Of lanes without NaN. */
MS_FORMULA float ms_largest_lane(ms_vector v) {
#if MS_LANES == 16 && defined(__AVX512F__)
    return _mm512_reduce_max_ps(v);
#elif MS_LANES == 8 && defined(__AVX__)
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_max_ss(half, _mm_movehdup_ps(half))[0];
#elif MS_NEON
    return vmaxvq_f32(v);
#else
    float best = v[0];
    for (int lane = 1; lane < MS_LANES; lane++)
        best = v[lane] > best ? v[lane] : best;
    return best;
#endif
}

/* Passes over NaN; -infinity over nothing. */
MS_FORMULA float ms_largest(const float *x, int64_t count) {
    const int64_t lanes = MS_LANES;
    ms_vector even = (ms_vector){0} - INFINITY, odd = even;
    int64_t i = 0;
    for (; i + 2 * lanes <= count; i += 2 * lanes) {
        even = ms_larger(ms_load(x + i), even);
        odd = ms_larger(ms_load(x + i + lanes), odd);
    }
    float best = ms_largest_lane(ms_larger(odd, even));
    for (; i < count; i++)
        best = x[i] > best ? x[i] : best;
    return best;
}

/* What to subtract from a row before exp: its largest value, unless infinity - infinity would come of it. */
MS_FORMULA float ms_exp_shift(float largest) {
    return fabsf(largest) < INFINITY ? largest : 0;
}

/* The steps of exp wait for each other, and are too many for a processor to look past. So each step is taken for
 * several vectors in turn, which compilers do not arrange by themselves. */
enum { MS_ABREAST = 4, MS_ABREAST_FLOATS = MS_ABREAST * MS_LANES };
#define MS_EACH_ABREAST(j) _Pragma("GCC unroll 4") for (int64_t j = 0; j < MS_ABREAST; j++)

/* ms_exp, in place. */
MS_FORMULA void ms_exp_abreast(ms_vector x[MS_ABREAST]) {
    static const float terms[] = {MS_EXP_TERMS};
    ms_vector shifted[MS_ABREAST], r[MS_ABREAST];
    MS_EACH_ABREAST (j)
        x[j] = ms_smaller(ms_splat(MS_EXP_MOST), ms_larger(ms_splat(MS_EXP_LEAST), x[j]));
    MS_EACH_ABREAST (j)
        shifted[j] = MS_EXP_SHIFTED(x[j]);
    MS_EACH_ABREAST (j) {
        r[j] = MS_EXP_REMAINDER(x[j], shifted[j] - MS_EXP_ROUNDER);
        x[j] = ms_splat(terms[0]);
    }
#pragma GCC unroll 8
    for (size_t term = 1; term < sizeof terms / sizeof *terms; term++)
        MS_EACH_ABREAST (j)
            x[j] = x[j] * r[j] + terms[term];
    MS_EACH_ABREAST (j)
        x[j] *= (ms_vector)((ms_words)shifted[j] << 23);
}

/* In these, y may be x. */
MS_FORMULA void ms_exp_row(const float *x, float shift, int64_t count, float *y) {
    int64_t i = 0;
    for (; i + MS_ABREAST_FLOATS <= count; i += MS_ABREAST_FLOATS) {
        ms_vector powers[MS_ABREAST];
        MS_EACH_ABREAST (j)
            powers[j] = ms_load(x + i + j * MS_LANES) - shift;
        ms_exp_abreast(powers);
        MS_EACH_ABREAST (j)
            ms_store(y + i + j * MS_LANES, powers[j]);
    }
#pragma omp simd
    for (int64_t j = i; j < count; j++)
        y[j] = ms_exp(x[j] - shift);
}

MS_FORMULA void ms_scale_row(const float *x, float scale, int64_t count, float *y) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        y[i] = x[i] * scale;
}

MS_FORMULA void ms_add_row(const float *x, int64_t count, float *sum) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        sum[i] += x[i];
}

MS_FORMULA void ms_fill_row(float value, int64_t count, float *y) {
    for (int64_t i = 0; i < count; i++)
        y[i] = value;
}

#endif
