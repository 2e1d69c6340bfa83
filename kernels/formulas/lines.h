/* Where the lines of [outer, count, inner] lie, and the order that topk puts their elements in. */
#ifndef MS_LINES_H
#define MS_LINES_H

#include "kernels/formulas/convert.h"
#include "vm/device/line_kernels.h"

MS_FORMULA int64_t ms_line_start(int64_t line, int64_t count, int64_t inner) {
    return inner == 1 ? line * count : line / inner * count * inner + line % inner;
}

/* An integer that is ordered as x is. The two zeros are equal, and so are all NaNs, just above infinity. */
MS_FORMULA int32_t ms_float_key(float x) {
    int32_t bits = (int32_t)ms_float_bits(x), size = bits & INT32_MAX;
    int32_t key = bits < 0 ? -size : size;
    return size > 0x7f800000 ? 0x7f800001 : key;
}

/* An element of a line. The lesser key comes first, and of equal keys the lesser index. */
typedef struct ms_ranked {
    int64_t key, index;
} ms_ranked;

MS_FORMULA bool ms_precedes(ms_ranked a, ms_ranked b) {
    return a.key < b.key || (a.key == b.key && a.index < b.index);
}

MS_FORMULA bool ms_holds_floats(ms_dtype dtype) {
    return dtype == MS_F32 || dtype == MS_BF16 || dtype == MS_F16;
}

MS_FORMULA ms_ranked ms_rank_element(const ms_topk_args *a, int64_t start, int64_t index) {
    int64_t at = start + index * a->inner;
    int64_t key = ms_holds_floats(a->dtype) ? ms_float_key(ms_load_float(a->x, a->dtype, at))
                                            : ms_load_integer(a->x, a->dtype, at);
    ms_ranked element = {a->largest ? ~key : key, index};
    return element;
}

MS_FORMULA void ms_copy_element(void *to, int64_t i, const void *from, int64_t j, ms_dtype dtype) {
    switch (dtype) {
    case MS_F32: ((float *)to)[i] = ((const float *)from)[j]; break;
    case MS_BF16:
    case MS_F16: ((uint16_t *)to)[i] = ((const uint16_t *)from)[j]; break;
    default: ms_store_integer(to, dtype, i, ms_load_integer(from, dtype, j)); break;
    }
}

/* Makes the line's element `index` its result number `place`. */
MS_FORMULA void ms_topk_store(const ms_topk_args *a, int64_t line, int64_t place, int64_t index) {
    int64_t at = ms_line_start(line, a->k, a->inner) + place * a->inner;
    a->indices[at] = index;
    ms_copy_element(a->values, at, a->x, ms_line_start(line, a->count, a->inner) + index * a->inner, a->dtype);
}

/* Takes that result's gradient back to its element. A hand-built program may give any index. */
MS_FORMULA void ms_topk_return(const ms_topk_args *a, int64_t line, int64_t place) {
    int64_t at = ms_line_start(line, a->k, a->inner) + place * a->inner;
    int64_t index = a->indices[at];
    if (index >= 0 && index < a->count)
        ms_copy_element(a->dx, ms_line_start(line, a->count, a->inner) + index * a->inner, a->dvalues, at, a->dtype);
}

#endif
