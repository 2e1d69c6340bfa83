/* How convolutions become products. A block of y's positions is flattened, and what it meets of a few channels of x is
 * copied so that each tap reads it as one run. There is a copy for each tap, except that taps along the middle axis
 * share one where they can: a 3 x 3 kernel needs three. Padding, strides and 16-bit types end here. */
#ifndef MS_CPU_CONV_STAGE_H
#define MS_CPU_CONV_STAGE_H

#include "kernels/cpu/blocks.h"
#include "kernels/cpu/conv_winograd.h"

enum { MS_DEEP, MS_DOWN, MS_ACROSS }; /* the axes */
enum { MS_BUNDLED_CHANNELS = 16 };    /* small groups share the planning of a stage, up to so many outputs */

/* A sheet is a batch row at one position of the first axis. A block's positions are ordered [row, sheet, column]. */
typedef struct ms_conv_extent {
    int64_t sheets, rows, columns;
} ms_conv_extent;

typedef struct ms_conv_block {
    ms_conv_extent first, size;
} ms_conv_block;

typedef struct ms_conv_cut {
    ms_conv_extent whole, most;
    int64_t blocks;
} ms_conv_cut;

/* `count` elements of a channel, a stride apart from `from`, go to `to`. They are zeros if `from` is negative. */
typedef struct ms_stage_run {
    int64_t from, to, count;
} ms_stage_run;

/* The copies of one block. Those of a channel follow each other, and then come the next channel's. */
typedef struct ms_stage {
    const ms_conv_axis *axes;
    int64_t copies, length, pitch;
    int64_t shifts, shift; /* how many taps share a copy, and how far apart they start */
    ms_stage_run *runs, *zeros, *end;
    int64_t count; /* of `runs`. `zeros` go on to `end` */
    float *data;
    int64_t cleared; /* channels whose zeros are in place */
    bool winograd;   /* for the caller to set: each four copies become their terms */
} ms_stage;

/* ms_even_share where both may be 0, and the result is not. */
static inline int64_t ms_piece_of(int64_t count, int64_t most) {
    return ms_greater(1, ms_even_share(count, ms_greater(1, most)));
}

static inline int64_t ms_positions_in(ms_conv_extent e) {
    return e.sheets * e.rows * e.columns;
}

static inline int64_t ms_taps_of(const ms_conv_axis *axes) {
    return axes[MS_DEEP].taps * axes[MS_DOWN].taps * axes[MS_ACROSS].taps;
}

static inline int64_t ms_plane_of_x(const ms_conv_axis *axes) {
    return axes[MS_DEEP].x * axes[MS_DOWN].x * axes[MS_ACROSS].x;
}

/* Channels times taps at a time, unless one channel has more. Winograd's terms make four products of them. */
static inline int64_t ms_stage_depth(bool winograd) {
    return winograd ? 384 : 144;
}

static inline int64_t ms_staged_channels(int64_t channels, int64_t taps, bool winograd) {
    return ms_piece_of(channels, ms_stage_depth(winograd) / ms_greater(taps, 1));
}

/* An odd number of cache lines, so that the rows of a tile fall in different sets. */
static inline int64_t ms_odd_pitch(int64_t floats) {
    enum { LINE = MS_CACHE_LINE / sizeof(float) };
    return (ms_divide_up(floats, LINE) | 1) * LINE;
}

/* How many taps share a copy, in every block of a cut. */
static inline int64_t ms_shifts_of(const ms_conv_axis *axes, const ms_conv_cut *cut) {
    const ms_conv_axis *down = &axes[MS_DOWN];
    return down->taps > 1 && down->stride == 1 && down->dilation <= cut->most.rows ? down->taps : 1;
}

/* The copy that a tap reads, and which of its shifts. Taps are counted as in the weight. */
static inline int64_t ms_copy_of_tap(const ms_conv_axis *axes, int64_t shifts, int64_t tap, int64_t *shift) {
    int64_t across = axes[MS_ACROSS].taps;
    *shift = tap / across % shifts;
    return tap / across / shifts * across + tap % across;
}

/* Most runs are too short for memcpy. */
MS_FORMULA void ms_copy_run(const float *from, int64_t count, float *to) {
    int64_t i = 0;
    for (; i + MS_LANES <= count; i += MS_LANES) {
        ms_vector v = ms_load(from + i);
        __asm__("" : "+r"(i)); /* or compilers call memcpy after all */
        ms_store(to + i, v);
    }
#if MS_LANES == 16 && defined(__AVX512F__)
    __mmask16 rest = (__mmask16)((1U << (count - i)) - 1);
    if (rest)
        _mm512_mask_storeu_ps(to + i, rest, _mm512_maskz_loadu_ps(rest, from + i));
#else
    if (i < count && i > 0) {
        ms_store(to + count - MS_LANES, ms_load(from + count - MS_LANES));
        return;
    }
    for (; i < count; i++) {
        __asm__("" : "+r"(i));
        to[i] = from[i];
    }
#endif
}

#define ms_cpu_join_axes MS_PER_ISA(ms_cpu_join_axes)
#define ms_cpu_cut_conv MS_PER_ISA(ms_cpu_cut_conv)
#define ms_cpu_conv_block MS_PER_ISA(ms_cpu_conv_block)
#define ms_cpu_stage_scratch MS_PER_ISA(ms_cpu_stage_scratch)
#define ms_cpu_plan_stage MS_PER_ISA(ms_cpu_plan_stage)
#define ms_cpu_stage MS_PER_ISA(ms_cpu_stage)
#define ms_cpu_look_at_block MS_PER_ISA(ms_cpu_look_at_block)

/* The same convolution with longer rows, if its last axes are pointwise. */
ms_conv_args ms_cpu_join_axes(const ms_conv_args *a);

/* Cuts an extent that is not empty into blocks of about `positions` at most. */
ms_conv_cut ms_cpu_cut_conv(ms_conv_extent whole, int64_t positions);
ms_conv_block ms_cpu_conv_block(const ms_conv_cut *cut, int64_t index);

/* The floats that a stage needs for `depth` channels times taps, in whole cache lines. They also serve fewer taps. */
int64_t ms_cpu_stage_scratch(const ms_conv_axis *axes, ms_conv_extent most, int64_t depth);

/* x's batch rows are `batch_stride` apart. The stage borrows `axes` and `scratch`. */
ms_stage ms_cpu_plan_stage(const ms_conv_axis *axes, int64_t batch_stride, const ms_conv_cut *cut, ms_conv_block block,
                           float *scratch);

/* Fills s->data from channels [first, first + count) of x. A tap's run may be read on to the end of a vector. */
void ms_cpu_stage(ms_stage *s, const void *x, ms_dtype dtype, int64_t first, int64_t count);

/* Adds what a block meets of those channels, in up to 3 of the lookahead's runs, if it is whole rows of one sheet. */
void ms_cpu_look_at_block(ms_lookahead *ahead, const ms_conv_axis *axes, int64_t batch_stride, ms_conv_block block,
                          const void *x, ms_dtype dtype, int64_t first, int64_t count);

#endif
