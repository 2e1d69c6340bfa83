/* Some elements of a logical tensor: a flat, row-major range of one of its slices. Everything counts from 0. */
#ifndef MS_REGION_H
#define MS_REGION_H

#include "vm/base/desc.h"

typedef struct ms_region {
    ms_desc slice;
    int64_t offset[MS_MAX_DIMS]; /* of the slice, in the logical tensor */
    int64_t first, count;        /* in the slice */
} ms_region;

static inline ms_region ms_whole_region(const ms_desc *whole) {
    return (ms_region){.slice = *whole, .count = ms_numel(whole)};
}

static inline size_t ms_region_bytes(const ms_region *r) {
    return (size_t)r->count * ms_dtype_size(r->slice.dtype);
}

#endif
