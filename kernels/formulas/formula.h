/* The headers of this folder hold arithmetic that every device shares. They are both C11 and CUDA C++.
 * Formulas choose with ?: between values that are already computed, so that loops over them vectorise. */
#ifndef MS_FORMULA_H
#define MS_FORMULA_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define MS_FORMULA static __host__ __device__ __forceinline__
#else
#define MS_FORMULA static inline __attribute__((always_inline))
#endif

MS_FORMULA uint32_t ms_float_bits(float x) {
#ifdef __CUDA_ARCH__
    return __float_as_uint(x);
#else
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
#endif
}

MS_FORMULA float ms_bits_float(uint32_t bits) {
#ifdef __CUDA_ARCH__
    return __uint_as_float(bits);
#else
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
#endif
}

/* NaN wins, from either side. */
MS_FORMULA float ms_maximum(float x, float y) {
    float larger = x > y ? x : y;
    return x != x ? x : larger;
}

MS_FORMULA float ms_minimum(float x, float y) {
    float smaller = x < y ? x : y;
    return x != x ? x : smaller;
}

/* condition ? x : y. Given a branch to a constant, GCC copies and folds the code after it, which slows vector loops. */
MS_FORMULA float ms_choose(bool condition, float x, float y) {
#ifdef __CUDA_ARCH__
    return condition ? x : y;
#else
    uint32_t mask = -(uint32_t)condition;
    return ms_bits_float((ms_float_bits(x) & mask) | (ms_float_bits(y) & ~mask));
#endif
}

/* A NaN x stays NaN. */
MS_FORMULA float ms_at_least(float x, float low) {
    return ms_choose(low > x, low, x);
}

MS_FORMULA float ms_at_most(float x, float high) {
    return ms_choose(high < x, high, x);
}

MS_FORMULA float ms_clamp(float x, float low, float high) {
    return ms_at_most(ms_at_least(x, low), high);
}

MS_FORMULA int64_t ms_within(int64_t i, int64_t least, int64_t most) {
    return i < least ? least : i > most ? most : i;
}

#endif
