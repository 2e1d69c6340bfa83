/* Which positions pooling and interpolation read, and with what weights. The arithmetic on positions is exact. */
#ifndef MS_RESAMPLE_H
#define MS_RESAMPLE_H

#include "kernels/formulas/formula.h"
#include "vm/device/resample_kernels.h"

/* Position o reads from floor((o * stride - low) / spread) to floor((o * stride - low + window - 1) / spread). */
typedef struct ms_reach {
    int64_t window, stride, low, spread;
} ms_reach;

/* Positions `begin` up to `end`. */
typedef struct ms_stretch {
    int64_t begin, end;
} ms_stretch;

MS_FORMULA int64_t ms_divide_down(int64_t a, int64_t b) {
    return a / b - (a % b < 0);
}

MS_FORMULA ms_reach ms_reach_of(const ms_resampler *r) {
    int64_t n = r->sources, m = r->targets;
    ms_reach nearest = {1, n, 0, m}, linear = {2 * m + 1, 2 * n, m - n, 2 * m}, corners = {m, n - 1, 0, m - 1};
    ms_reach pooled = {(r->window - 1) * r->dilation + 1, r->stride, r->padding, 1};
    switch (r->how) {
    case MS_RESAMPLE_NEAREST: return nearest;
    case MS_RESAMPLE_LINEAR: return linear;
    case MS_RESAMPLE_CORNERS: return corners;
    default: return pooled;
    }
}

/* The positions of x that y's position `at` may read. Both count within their arrays. */
MS_FORMULA ms_stretch ms_read_by(const ms_resample_args *a, int64_t at) {
    ms_reach r = ms_reach_of(&a->map);
    int64_t first = (at + a->y_first) * r.stride - r.low, last = first + r.window - 1, unit = r.spread;
    if (a->transposed) {
        int64_t start = (at + a->y_first) * r.spread + r.low;
        first = start - r.window + r.stride, last = start + r.spread - 1, unit = r.stride;
    }
    ms_stretch read = {ms_within(ms_divide_down(first, unit) - a->x_first, 0, a->x_count),
                       ms_within(ms_divide_down(last, unit) + 1 - a->x_first, 0, a->x_count)};
    return read;
}

/* What a position of x is to a position of y that may read it. */
typedef struct ms_link {
    float weight; /* 0: nothing, even if it holds a NaN */
    int32_t tap;
} ms_link;

MS_FORMULA ms_link ms_link_of(const ms_resample_args *a, int64_t y_at, int64_t x_at) {
    const ms_resampler *map = &a->map;
    int64_t o = a->transposed ? x_at + a->x_first : y_at + a->y_first;
    int64_t i = a->transposed ? y_at + a->y_first : x_at + a->x_first;
    ms_reach r = ms_reach_of(map);
    int64_t start = o * r.stride - r.low;
    ms_link link = {1, 0};
    if (map->how == MS_RESAMPLE_LINEAR || map->how == MS_RESAMPLE_CORNERS) {
        int64_t distance = ms_within(start, 0, (map->sources - 1) * r.spread) - i * r.spread;
        link.weight = (float)ms_within(r.spread - (distance < 0 ? -distance : distance), 0, r.spread) / (float)r.spread;
    } else if (map->how == MS_RESAMPLE_MEAN || map->how == MS_RESAMPLE_INNER_MEAN) {
        int64_t margin = map->how == MS_RESAMPLE_MEAN ? map->padding : 0, end = map->sources + margin;
        link.weight = 1 / (float)(ms_within(start + r.window, -margin, end) - ms_within(start, -margin, end));
    } else if (map->how != MS_RESAMPLE_NEAREST) {
        link.weight = (i - start) % map->dilation == 0 ? 1 : 0;
        link.tap = (int32_t)((i - start) / map->dilation);
    }
    return link;
}

/* Where the taps begin for position `at` of the array on the side of the targets. */
MS_FORMULA int32_t *ms_taps_at(const ms_resample_args *a, int64_t row, int64_t at) {
    return a->taps + (row * a->taps_count + at + (a->transposed ? a->x_first : a->y_first) - a->taps_first) * a->inner;
}

/* Whether x takes the place of a window's best so far, which is at `tap`, or is none if that is negative. */
MS_FORMULA bool ms_beats(float x, float best, int32_t tap) {
    return (x > best) | (x != x) | (tap < 0);
}

#endif
