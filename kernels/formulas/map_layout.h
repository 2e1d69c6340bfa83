/* What the host works out about an element-wise call before a device runs it. */
#ifndef MS_MAP_LAYOUT_H
#define MS_MAP_LAYOUT_H

#include "kernels/formulas/functions.h"

static inline int64_t ms_map_count(const ms_map_args *a) {
    int64_t count = 1;
    for (int d = 0; d < a->ndim; d++)
        count *= a->dims[d];
    return count;
}

/* Whether the arithmetic is int64. Otherwise it is fp32, or double for a function with no operands. */
static inline bool ms_map_is_integer(const ms_map_args *a) {
    for (int i = 0; i < ms_operand_count(a->fn); i++)
        if (ms_is_float(a->in[i].dtype))
            return false;
    return ms_has_integer_form(a->fn);
}

/* The same call, in the same row-major order, over the fewest dimensions (at least one): those of size 1 are dropped,
 * and neighbours that are contiguous in every array are merged. */
static inline ms_map_args ms_map_merged(const ms_map_args *a) {
    ms_map_args m = *a;
    const ms_strided *from[4] = {&a->out, &a->in[0], &a->in[1], &a->in[2]};
    ms_strided *to[4] = {&m.out, &m.in[0], &m.in[1], &m.in[2]};
    int arrays = 1 + ms_operand_count(a->fn);
    m.ndim = 0;
    for (int d = 0; d < a->ndim; d++) {
        if (a->dims[d] == 1)
            continue;
        bool merges = m.ndim > 0;
        for (int i = 0; merges && i < arrays; i++)
            merges = to[i]->strides[m.ndim - 1] == from[i]->strides[d] * a->dims[d];
        if (!merges)
            m.dims[m.ndim++] = 1;
        m.dims[m.ndim - 1] *= a->dims[d];
        for (int i = 0; i < arrays; i++)
            to[i]->strides[m.ndim - 1] = from[i]->strides[d];
    }
    if (m.ndim == 0) {
        m.dims[m.ndim++] = 1;
        for (int i = 0; i < arrays; i++)
            to[i]->strides[0] = 1;
    }
    return m;
}

#endif
