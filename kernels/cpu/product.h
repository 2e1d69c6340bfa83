/* Products of fp32 blocks that are already in the cache: the inner loops of matmul and attention.
 *
 * A tile of the result stays in registers while it adds up. Each step broadcasts single elements of the left factor,
 * which may therefore have any strides, and loads one row of a panel of the right factor. */
#ifndef MS_CPU_PRODUCT_H
#define MS_CPU_PRODUCT_H

#include "kernels/cpu/launch.h"
#include "kernels/cpu/vector.h"

enum {
    MS_TILE_ROWS = MS_REGISTERS == 32 ? 8 : 6,
    MS_TALL_ROWS = MS_REGISTERS == 32 ? 12 : MS_TILE_ROWS,
    MS_PANEL = 2 * MS_LANES,
    MS_STRIP = 24, /* rows of the left factor that are copied at a time, where they cannot be read in place */
};

/* Fused at every level of optimization, as product.c's assembly is, so that a row's bits do not depend on its tile. */
MS_FORMULA ms_vector ms_add_scaled(float factor, ms_vector x, ms_vector sum) {
#if MS_LANES == 8 && defined(__FMA__)
    return _mm256_fmadd_ps(_mm256_set1_ps(factor), x, sum);
#elif MS_NEON
    return vfmaq_n_f32(sum, x, factor);
#else
    return sum + factor * x;
#endif
}

/* After a tile's row. GCC for Arm would load the factors of all rows first, and spill the sums to make room. */
MS_FORMULA void ms_end_row(void) {
#if MS_NEON
    __asm__ volatile("");
#endif
}

/* `count` runs of memory. */
typedef struct ms_runs {
    const char *data;
    int64_t count, pitch, length; /* the last two in bytes */
} ms_runs;

/* Memory that the caller needs soon, in that order. A product asks for a few cache lines of it with each tile, so that
 * it arrives while the multipliers are busy. */
typedef struct ms_lookahead {
    int next, count;  /* of `runs` */
    int64_t at;       /* within the first run that is left */
    int64_t lines;    /* in all */
    int64_t per_tile; /* 0 once there is no more */
    ms_runs runs[8];
} ms_lookahead;

/* Adds `count` runs of `length` elements, from element `offset`. */
static inline void ms_look_at(ms_lookahead *ahead, const void *data, ms_dtype dtype, int64_t offset, int64_t pitch,
                              int64_t count, int64_t length) {
    if (!data || count <= 0 || length <= 0)
        return;
    int64_t size = (int64_t)ms_dtype_size(dtype);
    const char *first = (const char *)data + offset * size;
    int64_t bytes = length * size + (int64_t)((uintptr_t)first % MS_CACHE_LINE);
    ahead->runs[ahead->count++] = (ms_runs){first, count, pitch * size, bytes};
    ahead->lines += count * ms_divide_up(bytes, MS_CACHE_LINE);
}

static inline void ms_spread_over(ms_lookahead *ahead, int64_t tiles) {
    ahead->per_tile = ms_divide_up(ahead->lines, ms_greater(tiles, 1));
}

/* One tile's lines, where per_tile is not 0. */
MS_FORMULA void ms_fetch_ahead(ms_lookahead *ahead) {
    ms_runs runs = ahead->runs[ahead->next];
    int64_t at = ahead->at;
    for (int64_t lines = ahead->per_tile; lines > 0; lines--) {
        __builtin_prefetch(runs.data + at, 0, 2);
        at += MS_CACHE_LINE;
        if (at < runs.length)
            continue;
        at = 0;
        if (--runs.count > 0) {
            runs.data += runs.pitch;
        } else if (++ahead->next < ahead->count) {
            runs = ahead->runs[ahead->next];
        } else {
            ahead->per_tile = 0;
            return;
        }
    }
    ahead->runs[ahead->next].data = runs.data;
    ahead->runs[ahead->next].count = runs.count;
    ahead->at = at;
}

/* out [rows, columns] = addend + bias + left [rows, depth] . right [depth, columns] */
typedef struct ms_product {
    int64_t rows, columns, depth;
    const float *left; /* (i, k) is at i * left_row + k * left_step */
    int64_t left_row, left_step;
    const float *right; /* (k, j) is at j / MS_PANEL * right_panel + k * MS_PANEL + j % MS_PANEL; whole panels */
    int64_t right_panel;
    float *out;
    const float *addend; /* NULL, `out`, or rows at the same pitch */
    int64_t pitch;
    const float *bias;   /* NULL or [columns] */
    ms_lookahead *ahead; /* NULL, or advanced by the product */
    const char *coming;  /* NULL, or dense memory that one row of tiles fetches evenly, as it goes down the depth */
    int64_t coming_step; /* its bytes for each step of each panel */
    bool tall;           /* tiles have MS_TALL_ROWS where they can */
    bool paired;         /* each element of the factors is two bfloat16 steps. Only where ms_cpu_has_pairs */
} ms_product;

#define ms_cpu_multiply MS_PER_ISA(ms_cpu_multiply)
#define ms_cpu_pack MS_PER_ISA(ms_cpu_pack)
#define ms_cpu_pair_strip MS_PER_ISA(ms_cpu_pair_strip)

void ms_cpu_multiply(const ms_product *p);

/* Copies the [depth, columns] block that starts `offset` elements into a matrix to dense panels, padded with zeros:
 * right_panel is depth * MS_PANEL. For a paired product that depth is halved, rounding up. */
void ms_cpu_pack(const ms_matrix *x, ms_dtype dtype, bool paired, int64_t offset, int64_t depth, int64_t columns,
                 float *panels);

/* Makes `buffer` the left factor of a paired product, from the p->rows <= MS_STRIP rows that start at `offset`. */
void ms_cpu_pair_strip(const ms_matrix *x, int64_t offset, int64_t depth, ms_product *p, float *buffer);

#endif
