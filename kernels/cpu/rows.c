/* Runs of elements, to and from fp32. */
#include "kernels/cpu/launch.h"
#include "kernels/cpu/vector.h"

/* The cases give the formulas a constant type, so that their loops vectorise. */
MS_FORMULA void widen_as(const void *data, ms_dtype dtype, int64_t offset, int64_t count, float *values) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        values[i] = ms_load_float(data, dtype, offset + i);
}

void ms_cpu_widen(const void *data, ms_dtype dtype, int64_t offset, int64_t count, float *values) {
#ifdef __F16C__
    for (; dtype == MS_F16 && count >= 8; count -= 8, offset += 8, values += 8)
        _mm256_storeu_ps(values, _mm256_cvtph_ps(_mm_loadu_si128((const void *)((const uint16_t *)data + offset))));
#elif MS_NEON
    for (; dtype == MS_F16 && count >= 4; count -= 4, offset += 4, values += 4)
        ms_store(values, vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16((const uint16_t *)data + offset))));
#endif
    switch (dtype) {
    case MS_F32: widen_as(data, MS_F32, offset, count, values); break;
    case MS_BF16: widen_as(data, MS_BF16, offset, count, values); break;
    case MS_F16: widen_as(data, MS_F16, offset, count, values); break;
    case MS_BOOL: widen_as(data, MS_BOOL, offset, count, values); break;
    default: widen_as(data, dtype, offset, count, values); break;
    }
}

MS_FORMULA void narrow_as(void *data, ms_dtype dtype, int64_t offset, int64_t count, const float *values) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        ms_store_float(data, dtype, offset + i, values[i]);
}

void ms_cpu_narrow(void *data, ms_dtype dtype, int64_t offset, int64_t count, const float *values) {
#ifdef __F16C__
    for (; dtype == MS_F16 && count >= 8; count -= 8, offset += 8, values += 8)
        _mm_storeu_si128((void *)((uint16_t *)data + offset),
                         _mm256_cvtps_ph(_mm256_loadu_ps(values), _MM_FROUND_TO_NEAREST_INT));
#elif MS_NEON
    for (; dtype == MS_F16 && count >= 4; count -= 4, offset += 4, values += 4)
        vst1_u16((uint16_t *)data + offset, vreinterpret_u16_f16(vcvt_f16_f32(ms_load(values))));
#endif
    switch (dtype) {
    case MS_F32: narrow_as(data, MS_F32, offset, count, values); break;
    case MS_BF16: narrow_as(data, MS_BF16, offset, count, values); break;
    case MS_F16: narrow_as(data, MS_F16, offset, count, values); break;
    case MS_BOOL: narrow_as(data, MS_BOOL, offset, count, values); break;
    default: narrow_as(data, dtype, offset, count, values); break;
    }
}

MS_FORMULA void add_as(const void *addend, ms_dtype dtype, int64_t offset, int64_t count, const float *x, float *sum) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        sum[i] = ms_load_float(addend, dtype, offset + i) + x[i];
}

void ms_cpu_emit(const ms_accumulator *accumulator, int64_t offset, int64_t count, float *values) {
    if (accumulator->addend && accumulator->dtype == MS_F32) {
        add_as(accumulator->addend, MS_F32, offset, count, values, (float *)accumulator->data + offset);
        return;
    }
    if (accumulator->addend && accumulator->dtype == MS_BF16)
        add_as(accumulator->addend, MS_BF16, offset, count, values, values);
    else if (accumulator->addend)
        add_as(accumulator->addend, MS_F16, offset, count, values, values);
    ms_cpu_write(accumulator->data, accumulator->dtype, offset, count, values);
}
