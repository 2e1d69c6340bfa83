/* Conversions between element types, and access to one element of an array of any type.
 * Narrowing a float rounds to nearest, ties to even, and keeps infinities and NaN. */
#ifndef MS_CONVERT_H
#define MS_CONVERT_H

#include "kernels/formulas/formula.h"
#include "vm/base/desc.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

MS_FORMULA float ms_bf16_to_float(uint16_t h) {
    return ms_bits_float((uint32_t)h << 16);
}

MS_FORMULA uint16_t ms_float_to_bf16(float x) {
#ifdef __CUDA_ARCH__
    return __bfloat16_as_ushort(__float2bfloat16_rn(x));
#else
    uint32_t bits = ms_float_bits(x), rounded = bits + 0x7fffU + (bits >> 16 & 1U);
    return (uint16_t)((x != x ? 0x7fff0000U : rounded) >> 16);
#endif
}

MS_FORMULA float ms_f16_to_float(uint16_t h) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(h));
#else
    uint32_t size = h & 0x7fffU, normal = (size << 13) + (112U << 23);
    uint32_t subnormal = ms_float_bits((float)(int32_t)size * 5.9604644775390625e-8f); /* units of 2^-24 */
    uint32_t bits = size < 0x400U ? subnormal : size >= 0x7c00U ? normal | 0x7f800000U : normal;
    return ms_bits_float(bits | (uint32_t)(h & 0x8000U) << 16);
#endif
}

MS_FORMULA uint16_t ms_float_to_f16(float x) {
#ifdef __CUDA_ARCH__
    return __half_as_ushort(__float2half_rn(x));
#else
    uint32_t size = ms_float_bits(x) & 0x7fffffffU;
    uint32_t normal = (size - (112U << 23) + 0xfffU + (size >> 13 & 1U)) >> 13;
    uint32_t subnormal = ms_float_bits(ms_bits_float(size) + 0.5f) - 0x3f000000U; /* the last place of 0.5 is 2^-24 */
    uint32_t beyond = size > 0x7f800000U ? 0x7e00U : 0x7c00U;
    uint32_t bits = size < 113U << 23 ? subnormal : size >= 143U << 23 ? beyond : normal;
    return (uint16_t)(bits | (ms_float_bits(x) >> 16 & 0x8000U));
#endif
}

/* The value that x has once it is stored as `dtype`, a float type. */
MS_FORMULA float ms_round_to(ms_dtype dtype, float x) {
    return dtype == MS_BF16  ? ms_bf16_to_float(ms_float_to_bf16(x))
           : dtype == MS_F16 ? ms_f16_to_float(ms_float_to_f16(x))
                             : x;
}

/* These truncate and saturate; NaN is 0. */
MS_FORMULA int64_t ms_saturate_i64(double x) {
    return x != x ? 0 : x >= 9223372036854775808.0 ? INT64_MAX : x <= -9223372036854775808.0 ? INT64_MIN : (int64_t)x;
}

MS_FORMULA int32_t ms_saturate_i32(double x) {
    return x != x ? 0 : x >= 2147483647.0 ? INT32_MAX : x <= -2147483648.0 ? INT32_MIN : (int32_t)x;
}

MS_FORMULA float ms_load_float(const void *data, ms_dtype dtype, int64_t i) {
    switch (dtype) {
    case MS_F32: return ((const float *)data)[i];
    case MS_BF16: return ms_bf16_to_float(((const uint16_t *)data)[i]);
    case MS_F16: return ms_f16_to_float(((const uint16_t *)data)[i]);
    case MS_I64: return (float)((const int64_t *)data)[i];
    case MS_I32: return (float)((const int32_t *)data)[i];
    default: return (float)((const uint8_t *)data)[i];
    }
}

MS_FORMULA void ms_store_float(void *data, ms_dtype dtype, int64_t i, float x) {
    switch (dtype) {
    case MS_F32: ((float *)data)[i] = x; break;
    case MS_BF16: ((uint16_t *)data)[i] = ms_float_to_bf16(x); break;
    case MS_F16: ((uint16_t *)data)[i] = ms_float_to_f16(x); break;
    case MS_I64: ((int64_t *)data)[i] = ms_saturate_i64(x); break;
    case MS_I32: ((int32_t *)data)[i] = ms_saturate_i32(x); break;
    default: ((uint8_t *)data)[i] = x != 0; break;
    }
}

MS_FORMULA void ms_store_double(void *data, ms_dtype dtype, int64_t i, double x) {
    switch (dtype) {
    case MS_I64: ((int64_t *)data)[i] = ms_saturate_i64(x); break;
    case MS_I32: ((int32_t *)data)[i] = ms_saturate_i32(x); break;
    case MS_BOOL: ((uint8_t *)data)[i] = x != 0; break;
    default: ms_store_float(data, dtype, i, (float)x); break;
    }
}

/* `dtype` is an integer type or bool. */
MS_FORMULA int64_t ms_load_integer(const void *data, ms_dtype dtype, int64_t i) {
    return dtype == MS_I64   ? ((const int64_t *)data)[i]
           : dtype == MS_I32 ? ((const int32_t *)data)[i]
                             : ((const uint8_t *)data)[i];
}

/* Wraps into int32. */
MS_FORMULA void ms_store_integer(void *data, ms_dtype dtype, int64_t i, int64_t x) {
    switch (dtype) {
    case MS_I64: ((int64_t *)data)[i] = x; break;
    case MS_I32: ((int32_t *)data)[i] = (int32_t)(uint32_t)(uint64_t)x; break;
    default: ms_store_float(data, dtype, i, (float)x); break;
    }
}

#endif
