/* A thread takes the depth of a block in slabs: the right factor's slab is packed to stay in the second-level cache,
 * and the left factor's rows pass by it once, in strips. Cores seldom run equally fast, so a thread that has no block
 * left takes strips from the others. In the portable build, CBLAS multiplies the slabs. */
#include "kernels/cpu/blocks.h"

#include "kernels/cpu/gelu.h"

#include <cblas.h>
#include <limits.h>
#include <omp.h>

enum {
    BLOCK_ROWS = 1536,
    SLAB_FLOATS = MS_USES_BLAS ? 1536 * 512 : 384 * 192,
    THIN_ROWS = 3,
};

/* One slab of one block: out = addend + bias + a . b */
typedef struct slab {
    int64_t batch, row, column, k; /* where it starts */
    int64_t rows, columns, depth;
    ms_matrix a, b; /* from there */
    bool in_place;
    float *out;
    const float *addend, *bias;
    int64_t pitch;
    int64_t offset;      /* of the block in the result */
    const int64_t *live; /* NULL, or the rows of the result that it makes; `offset` is then in row 0 */
    float *spare;        /* a row */
    bool paired;
    ms_device *device;
    ms_cpu_part part; /* of the thread that owns the block */
} slab;

/* Intel's cores read their caches more slowly than AMD's, and gain about 5% from taller tiles and wider slabs.
 * Arm's server cores have the registers for those tiles, and 1 MiB or more of second-level cache for those slabs. */
static bool reuses_more(void) {
#if MS_LANES == 16 && defined(__x86_64__)
    return __builtin_cpu_is("intel");
#else
    return MS_NEON;
#endif
}

/* Otherwise a block adds up in scratch memory, and is rounded once. */
static bool sums_in_place(const ms_blocks *p) {
    const ms_matmul_args *a = p->args;
    return a->out.dtype == MS_F32 && a->out_pitch >= a->n && a->out_pitch <= INT_MAX && p->takes != MS_LIVE_M;
}

/* Finishes a row of a block while it is in cache. */
static void finish_row(const ms_matmul_args *a, const slab *s, int64_t row, float *spare) {
    int64_t offset = s->offset + (s->live ? s->live[row] : row) * a->out_pitch, count = s->columns;
    float *sums = s->out + row * s->pitch;
    if (a->gelu_input)
        ms_gelu_slope_row(ms_cpu_read(a->gelu_input, a->dtype, offset, count, spare), count, sums);
    if (!s->in_place)
        ms_cpu_emit(&a->out, offset, count, sums);
    if (a->activated) {
        const float *x = ms_cpu_read(a->out.data, a->dtype, offset, count, spare);
        float *y = a->dtype == MS_F32 ? (float *)a->activated + offset : spare;
        ms_gelu_row(x, count, y);
        ms_cpu_write(a->activated, a->dtype, offset, count, y);
    }
}

static void finish_rows(const ms_matmul_args *a, const slab *s, int64_t first, int64_t count, float *spare) {
    if (s->k + s->depth < a->k || (s->in_place && !a->gelu_input && !a->activated))
        return;
    for (int64_t i = first; i < first + count; i++)
        finish_row(a, s, i, spare);
}

/* A first-level cache of Arm's has four ways of 16 KiB, too few for a tile's rows if they are whole 4 KiB apart. */
static bool rows_collide(int64_t pitch) {
    return MS_NEON && pitch % 1024 == 0;
}

/* Points `p` at the rows of the left factor that start at `offset`. A transposed strip is copied because its steps, a
 * pitch apart, would compete for a few cache sets. */
static void read_strip(const ms_matrix *a, ms_dtype dtype, int64_t offset, ms_product *p, float *buffer) {
    int64_t pitch = a->pitch, depth = p->depth;
    p->left = buffer;
    p->left_row = a->transposed ? 1 : depth;
    p->left_step = a->transposed ? MS_STRIP : 1;
    if (dtype == MS_F32 && !a->transposed && !rows_collide(pitch)) {
        p->left = (const float *)a->data + offset;
        p->left_row = pitch;
    } else if (dtype == MS_F32 && a->transposed && p->rows == MS_STRIP) {
        const float *from = (const float *)a->data + offset;
        for (int64_t k = 0; k < depth; k++)
            for (int i = 0; i < MS_STRIP; i += 8)
                memcpy(buffer + k * MS_STRIP + i, from + k * pitch + i, 8 * sizeof(float));
    } else if (a->transposed) {
        for (int64_t k = 0; k < depth; k++)
            ms_cpu_widen(a->data, dtype, offset + k * pitch, p->rows, buffer + k * MS_STRIP);
    } else {
        for (int64_t i = 0; i < p->rows; i++)
            ms_cpu_widen(a->data, dtype, offset + i * pitch, depth, buffer + i * depth);
    }
}

/* What a strip fetches as it multiplies: what it will finish its rows with, and then the next strip's left factor. */
static ms_lookahead look_ahead(const ms_matmul_args *a, const slab *s, int64_t first, int64_t rows) {
    ms_lookahead ahead = {0};
    if (s->k + s->depth == a->k && !s->live)
        ms_look_at(&ahead, a->gelu_input ? a->gelu_input : a->activated, a->dtype, s->offset + first * a->out_pitch,
                   a->out_pitch, rows, s->columns);
    int64_t next = ms_offset_of(&s->a, 0, first + rows, 0), more = ms_lesser(MS_STRIP, s->rows - first - rows);
    if (s->a.transposed)
        ms_look_at(&ahead, s->a.data, a->dtype, next, s->a.pitch, s->depth, more);
    else
        ms_look_at(&ahead, s->a.data, a->dtype, next, s->a.pitch, more, s->depth);
    int64_t height = reuses_more() ? MS_TALL_ROWS : MS_TILE_ROWS;
    ms_spread_over(&ahead, ms_divide_up(rows, height) * ms_divide_up(s->columns, MS_PANEL));
    return ahead;
}

/* A slab whose right factor is packed. Any thread may multiply a strip of it, and gets the same bits. */
typedef struct strips {
    const ms_matmul_args *args;
    const slab *slab;
    const float *panels;
    int64_t spare, buffer; /* where in a thread's scratch its spare row lies, and its copy of a strip */
} strips;

static void multiply_strip(const void *context, ms_cpu_part part) {
    const strips *all = context;
    const ms_matmul_args *a = all->args;
    const slab *s = all->slab;
    int64_t first = part.begin * MS_STRIP, depth = s->paired ? ms_divide_up(s->depth, 2) : s->depth;
    int64_t rows = ms_lesser(MS_STRIP, s->rows - first);
    ms_lookahead ahead = look_ahead(a, s, first, rows);
    ms_product p = {.rows = rows,
                    .columns = s->columns,
                    .depth = depth,
                    .right = all->panels,
                    .right_panel = depth * MS_PANEL,
                    .out = s->out + first * s->pitch,
                    .addend = s->addend ? s->addend + first * s->pitch : NULL,
                    .pitch = s->pitch,
                    .bias = s->bias,
                    .ahead = &ahead,
                    .tall = reuses_more(),
                    .paired = s->paired};
    int64_t left = ms_offset_of(&s->a, 0, first, 0);
    if (s->paired)
        ms_cpu_pair_strip(&s->a, left, s->depth, &p, part.scratch + all->buffer);
    else
        read_strip(&s->a, a->dtype, left, &p, part.scratch + all->buffer);
    ms_cpu_multiply(&p);
    finish_rows(a, s, first, p.rows, part.scratch + all->spare);
}

static void multiply_here(const ms_matmul_args *a, const slab *s, float *scratch) {
    int64_t depth = s->paired ? ms_divide_up(s->depth, 2) : s->depth;
    ms_cpu_pack(&s->b, a->dtype, s->paired, 0, s->depth, s->columns, scratch);
    float *buffer = scratch + ms_round_up(s->columns, MS_PANEL) * depth;
    strips all = {a, s, scratch, s->spare - s->part.scratch, buffer - s->part.scratch};
    ms_cpu_share(s->device, s->part, ms_divide_up(s->rows, MS_STRIP), multiply_strip, &all);
}

/* A block as CBLAS takes it: fp32, at a pitch that fits an int. */
static const float *blas_block(const ms_matrix *x, ms_dtype dtype, int64_t rows, int64_t columns, float *buffer,
                               int *pitch) {
    int64_t count = x->transposed ? columns : rows, length = x->transposed ? rows : columns;
    if (dtype == MS_F32 && x->pitch >= length && x->pitch <= INT_MAX) {
        *pitch = (int)x->pitch;
        return x->data;
    }
    for (int64_t i = 0; i < count; i++)
        ms_cpu_widen(x->data, dtype, i * x->pitch, length, buffer + i * length);
    *pitch = (int)length;
    return buffer;
}

static void start_sums(const slab *s) {
    for (int64_t i = 0; i < s->rows; i++) {
        float *row = s->out + i * s->pitch;
        if (!s->addend)
            ms_fill_row(0, s->columns, row);
        else if (s->addend != s->out)
            memcpy(row, s->addend + i * s->pitch, (size_t)s->columns * sizeof(float));
        if (s->bias)
            ms_add_row(s->bias, s->columns, row);
    }
}

static void multiply_by_blas(const ms_matmul_args *a, const slab *s, float *scratch) {
    int left_pitch, right_pitch;
    const float *left = blas_block(&s->a, a->dtype, s->rows, s->depth, scratch, &left_pitch);
    const float *right = blas_block(&s->b, a->dtype, s->depth, s->columns, scratch + s->rows * s->depth, &right_pitch);
    start_sums(s);
    /* An OpenMP BLAS would start its own team outside ours. The setting is this thread's alone, and is put back. */
    int threads = omp_get_max_threads();
    omp_set_num_threads(1);
    cblas_sgemm(CblasRowMajor, a->a.transposed ? CblasTrans : CblasNoTrans, a->b.transposed ? CblasTrans : CblasNoTrans,
                (int)s->rows, (int)s->columns, (int)s->depth, 1, left, left_pitch, right, right_pitch, 1, s->out,
                (int)s->pitch);
    omp_set_num_threads(threads);
    finish_rows(a, s, 0, s->rows, s->spare);
}

/* A linear layer on a row or two, as in decoding, reads each weight too few times to repay packing it. */
static bool is_thin(const ms_matmul_args *a) {
    return a->m <= THIN_ROWS && !a->a.transposed && a->b.transposed;
}

static void multiply_by_dots(const ms_matmul_args *a, const slab *s, float *scratch) {
    const float *rows[THIN_ROWS];
    for (int64_t i = 0; i < s->rows; i++, scratch += s->depth)
        rows[i] = ms_cpu_read(s->a.data, a->dtype, i * s->a.pitch, s->depth, scratch);
    start_sums(s);
    for (int64_t j = 0; j < s->columns; j++) {
        const float *column = ms_cpu_read(s->b.data, a->dtype, j * s->b.pitch, s->depth, scratch);
        for (int64_t i = 0; i < s->rows; i++)
            s->out[i * s->pitch + j] += ms_dot(rows[i], column, s->depth);
    }
    finish_rows(a, s, 0, s->rows, s->spare);
}

/* A part's scratch holds the bias and a spare row, then the block's sums unless they are in place, then what is
 * gathered, then copies of the factors. */
static int64_t sums_size(const ms_blocks *p) {
    return sums_in_place(p) ? 0 : p->rows * p->columns;
}

static int64_t gathered_size(const ms_blocks *p) {
    int64_t width = p->takes == MS_LIVE_K ? p->rows + p->columns : p->takes == MS_LIVE_M ? p->rows : 0;
    return ms_round_up(width * p->depth, MS_PANEL);
}

static ms_matrix from(ms_matrix x, ms_dtype dtype, int64_t offset) {
    x.data = (const char *)x.data + offset * (int64_t)ms_dtype_size(dtype);
    return x;
}

/* `length` elements from each of `count` stored rows. */
static ms_matrix gather(ms_matrix x, ms_dtype dtype, const int64_t *rows, int64_t count, int64_t length, void *buffer) {
    size_t bytes = (size_t)length * ms_dtype_size(dtype);
    for (int64_t i = 0; i < count; i++)
        memcpy((char *)buffer + (size_t)i * bytes, from(x, dtype, rows[i] * x.pitch).data, bytes);
    return (ms_matrix){buffer, x.transposed, length, 0};
}

static void find_factors(const ms_blocks *p, slab *s, float *buffer) {
    const ms_matmul_args *a = p->args;
    int64_t row = p->takes == MS_LIVE_M ? 0 : s->row, k = p->takes == MS_LIVE_K ? 0 : s->k;
    s->a = from(a->a, a->dtype, ms_offset_of(&a->a, s->batch, row, k));
    s->b = from(a->b, a->dtype, ms_offset_of(&a->b, s->batch, k, s->column));
    if (p->takes == MS_LIVE_M)
        s->a = gather(s->a, a->dtype, s->live, s->rows, s->depth, buffer);
    if (p->takes == MS_LIVE_K) {
        s->a = gather(s->a, a->dtype, p->live + s->k, s->depth, s->rows, buffer);
        s->b = gather(s->b, a->dtype, p->live + s->k, s->depth, s->columns, buffer + s->depth * s->rows);
    }
}

void ms_cpu_multiply_block(const void *context, ms_cpu_part part) {
    const ms_blocks *p = context;
    const ms_matmul_args *a = p->args;
    slab s = {.batch = part.begin / p->row_blocks / p->column_blocks,
              .row = part.begin / p->column_blocks % p->row_blocks * p->rows,
              .column = part.begin % p->column_blocks * p->columns,
              .in_place = sums_in_place(p),
              .spare = part.scratch + p->columns,
              .out = part.scratch + 2 * p->columns,
              .pitch = p->columns,
              .paired = p->paired,
              .device = p->device,
              .part = part};
    s.rows = ms_lesser(p->rows, a->m - s.row);
    s.columns = ms_lesser(p->columns, a->n - s.column);
    s.bias = a->bias ? ms_cpu_read(a->bias, a->dtype, s.column, s.columns, part.scratch) : NULL;
    s.live = p->takes == MS_LIVE_M ? p->live + s.row : NULL;
    s.offset = (s.live ? 0 : s.batch * a->m + s.row) * a->out_pitch + s.column;
    if (s.in_place) {
        s.out = (float *)a->out.data + s.offset;
        s.addend = a->out.addend ? (const float *)a->out.addend + s.offset : NULL;
        s.pitch = a->out_pitch;
    }
    void (*multiply)(const ms_matmul_args *, const slab *, float *) = is_thin(a)     ? multiply_by_dots
                                                                      : MS_USES_BLAS ? multiply_by_blas
                                                                                     : multiply_here;
    if (a->k == 0) {
        start_sums(&s);
        finish_rows(a, &s, 0, s.rows, s.spare);
    }
    float *gathered = part.scratch + 2 * p->columns + sums_size(p);
    for (; s.k < a->k; s.k += s.depth, s.addend = s.out, s.bias = NULL) {
        s.depth = ms_lesser(p->depth, a->k - s.k);
        find_factors(p, &s, gathered);
        multiply(a, &s, gathered + gathered_size(p));
    }
}

/* Each block reads its own copy of both factors, which costs about as much as multiplying EDGE more rows and columns.
 * Other kernels share out rows, so threads that share out columns instead must fetch each other's part of the left
 * factor and of the result. */
ms_blocks ms_cpu_cut_blocks(ms_device *d, const ms_matmul_args *a, int threads) {
    enum { EDGE = 12, SHALLOWEST = 128 };
    bool paired = a->dtype == MS_BF16 && ms_cpu_has_pairs(d);
    /* Deep slabs pass over the result less often. Wide ones repay copying a transposed left factor. */
    int64_t deepest = MS_USES_BLAS ? 512 : a->a.transposed ? 192 : 384;
    int64_t depth = MS_USES_BLAS || paired ? deepest : ms_lesser(deepest, ms_greater(a->k, SHALLOWEST));
    int64_t widest = SLAB_FLOATS / depth * (reuses_more() ? 2 : 1);
    deepest *= paired ? 2 : 1;
    int64_t fewest_rows = ms_divide_up(a->m, BLOCK_ROWS), fewest_columns = ms_divide_up(a->n, widest);
    ms_blocks best = {.args = a};
    double soonest = INFINITY;
    for (int64_t row_blocks = fewest_rows + threads - 1; row_blocks >= fewest_rows; row_blocks--) {
        int64_t bands = a->batch * row_blocks, column_blocks = ms_round_up(bands * fewest_columns, threads) / bands;
        ms_blocks p = {.device = d,
                       .args = a,
                       .paired = paired,
                       .rows = ms_round_up(ms_divide_up(a->m, row_blocks), 2),
                       .columns = ms_round_up(ms_divide_up(a->n, column_blocks), MS_PANEL),
                       .depth = is_thin(a) ? a->k : ms_even_share(a->k, deepest),
                       .deepest = deepest};
        p.row_blocks = ms_divide_up(a->m, p.rows);
        p.column_blocks = ms_divide_up(a->n, p.columns);
        double time = (double)ms_divide_up(a->batch * p.row_blocks * p.column_blocks, threads) *
                      (double)((p.rows + EDGE) * (p.columns + EDGE));
        if (!a->a.transposed && a->batch * p.row_blocks % threads != 0)
            time += EDGE * (double)(a->batch * a->m) * (1 + (double)a->n / (double)(a->k + 1)) / threads;
        if (time < soonest) {
            soonest = time;
            best = p;
        }
    }
    return best;
}

int64_t ms_cpu_block_scratch(const ms_blocks *p) {
    int64_t copies = (is_thin(p->args) ? THIN_ROWS + 1 : p->columns + (MS_USES_BLAS ? p->rows : MS_STRIP)) * p->depth;
    return 2 * p->columns + sums_size(p) + gathered_size(p) + copies;
}
