/* Random samples and dropout. */
#include "kernels/cpu/random.h"
#include "kernels/cpu/table.h"
#include "kernels/formulas/random.h"

enum { PIECE = 512, BLOCKS = PIECE / 2 + 16 /* at two elements each, with room for a ragged start and end */ };

/* Blocks [first, first + count), and the next few, so that the loop has no scalar tail. */
static void draw_blocks(ms_random_key key, int64_t first, int64_t count, ms_random_block *blocks) {
    count = ms_round_up(count, 8);
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        blocks[i] = ms_philox(key, (uint64_t)(first + i));
}

/* How many elements from i on, up to PIECE, have consecutive logical indices. */
static int64_t run_length(const ms_window *w, int64_t i, int64_t end) {
    int64_t width = w->dims[w->ndim - 1];
    return ms_lesser(ms_lesser(PIECE, width - i % width), end - i);
}

static void sample(const void *context, ms_cpu_part part) {
    const ms_random_args *a = context;
    ms_random_block blocks[BLOCKS];
    int lanes = ms_random_lanes(a->distribution);
    for (int64_t i = part.begin, count; i < part.end; i += count) {
        count = run_length(&a->window, i, part.end);
        int64_t index = ms_window_index(&a->window, i);
        int skipped = (int)(index % lanes);
        draw_blocks(a->key, index / lanes, ms_divide_up(skipped + count, lanes), blocks);
        for (int j = 0; j < count; j++)
            ms_store_sample(a, i + j, blocks[(skipped + j) / lanes], (skipped + j) % lanes);
    }
}

ms_status MS_CPU_KERNEL(random)(ms_device *d, const ms_random_args *a, ms_error *err) {
    (void)err;
    ms_random_args merged = *a;
    merged.window = ms_window_merged(&a->window);
    ms_cpu_for(d, ms_window_count(&a->window), 16, sample, &merged);
    return MS_OK;
}

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a word's low half must be its first lane");

void ms_cpu_drop(ms_random_key key, float rate, int64_t index, int64_t count, const float *x, float *y) {
    union {
        ms_random_block blocks[BLOCKS];
        uint16_t lanes[BLOCKS * MS_DROPOUT_LANES];
    } drawn;
    int32_t threshold = (int32_t)ms_dropout_threshold(rate);
    float scale = ms_dropout_scale(rate);
    int64_t skipped = index % MS_DROPOUT_LANES;
    for (int64_t done = 0; done < count; done += PIECE) {
        int64_t length = ms_lesser(PIECE, count - done);
        draw_blocks(key, (index + done) / MS_DROPOUT_LANES, ms_divide_up(skipped + length, MS_DROPOUT_LANES),
                    drawn.blocks);
#pragma omp simd
        for (int64_t i = 0; i < length; i++) {
            float kept = x[done + i] * scale;
            y[done + i] = drawn.lanes[skipped + i] >= threshold ? kept : 0;
        }
    }
}

static void drop(const void *context, ms_cpu_part part) {
    const ms_dropout_args *a = context;
    _Alignas(64) float buffer[PIECE];
    for (int64_t i = part.begin, count; i < part.end; i += count) {
        count = run_length(&a->window, i, part.end);
        const float *x = ms_cpu_read(a->x, a->out.dtype, i, count, buffer);
        ms_cpu_drop(a->key, a->rate, ms_window_index(&a->window, i), count, x, buffer);
        ms_cpu_emit(&a->out, i, count, buffer);
    }
}

ms_status MS_CPU_KERNEL(dropout)(ms_device *d, const ms_dropout_args *a, ms_error *err) {
    (void)err;
    ms_dropout_args merged = *a;
    merged.window = ms_window_merged(&a->window);
    ms_cpu_for(d, ms_window_count(&a->window), 2, drop, &merged);
    return MS_OK;
}
