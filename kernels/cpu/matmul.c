/* Matrix products. The result is cut into blocks, and one thread makes all of a block, so threads never wait for each
 * other. It takes the depth in slabs: the right factor's slab is packed to stay in the second-level cache, and the left
 * factor's rows pass by it once. With 256-bit vectors or wider the slabs are multiplied here, otherwise by CBLAS. */
#include "kernels/cpu/product.h"
#include "kernels/cpu/table.h"

#include <cblas.h>
#include <limits.h>
#include <omp.h>

enum {
    OWN_KERNEL = MS_LANES >= 8,
    BLOCK_ROWS = 1536,
    BLOCK_COLUMNS = OWN_KERNEL ? 192 : 1024,
    SLAB = 256,
    STRIP = 48, /* rows of the left factor that are copied at a time, where they cannot be read in place */
};

typedef struct plan {
    const ms_matmul_args *args;
    int64_t rows, columns, depth; /* of a full block and slab */
    int64_t row_blocks, column_blocks;
} plan;

/* One slab of one block: out = addend + bias + a . b */
typedef struct slab {
    int64_t batch, row, column, k; /* where it starts */
    int64_t rows, columns, depth;
    float *out;
    const float *addend, *bias;
    int64_t pitch;
} slab;

static int64_t offset_of(const ms_matrix *x, int64_t batch, int64_t row, int64_t column) {
    return batch * x->batch_stride + (x->transposed ? column * x->pitch + row : row * x->pitch + column);
}

/* Paced to arrive over `tiles` tiles. */
static ms_lookahead lookahead(const ms_matrix *x, ms_dtype dtype, int64_t offset, int64_t rows, int64_t columns,
                              int64_t tiles) {
    if (rows <= 0 || columns <= 0)
        return (ms_lookahead){0};
    int64_t size = (int64_t)ms_dtype_size(dtype);
    ms_lookahead ahead = {.data = (const char *)x->data + offset * size,
                          .rows = x->transposed ? columns : rows,
                          .bytes = (x->transposed ? rows : columns) * size,
                          .pitch = x->pitch * size};
    ahead.lines_per_tile = ms_lesser(ms_divide_up(ahead.rows * (ms_divide_up(ahead.bytes, 64) + 1), tiles), 16);
    return ahead;
}

/* Copies [depth, rows] so that each tile's rows are dense: [tile, depth, MS_TILE_ROWS]. */
static void pack_strip(const ms_matmul_args *a, int64_t offset, int64_t rows, int64_t depth, float *to) {
    float buffer[STRIP];
    for (int64_t k = 0; k < depth; k++) {
        const float *from = ms_cpu_read(a->a.data, a->dtype, offset + k * a->a.pitch, rows, buffer);
        int64_t i = 0;
        for (; i + MS_TILE_ROWS <= rows; i += MS_TILE_ROWS)
            memcpy(to + i * depth + k * MS_TILE_ROWS, from + i, MS_TILE_ROWS * sizeof(float));
        for (int64_t rest = 0; i + rest < rows; rest++)
            to[i * depth + k * MS_TILE_ROWS + rest] = from[i + rest];
    }
}

/* Rows [first, first + rows) of a slab; `p` already has its right factor. */
static void multiply_strip(const ms_matmul_args *a, const slab *s, int64_t first, int64_t rows, ms_product *p,
                           float *buffer) {
    int64_t offset = offset_of(&a->a, s->batch, s->row + first, s->k), step = rows;
    const float *left = buffer;
    p->left_row = s->depth;
    p->left_step = 1;
    if (a->a.transposed) {
        pack_strip(a, offset, rows, s->depth, buffer);
        p->left_row = 1;
        p->left_step = step = MS_TILE_ROWS;
    } else if (a->dtype == MS_F32) {
        left = (const float *)a->a.data + offset;
        p->left_row = a->a.pitch;
    } else {
        for (int64_t i = 0; i < rows; i++)
            ms_cpu_widen(a->a.data, a->dtype, offset + i * a->a.pitch, s->depth, buffer + i * s->depth);
    }
    for (int64_t i = 0; i < rows; i += step) {
        p->rows = ms_lesser(step, rows - i);
        p->left = left + i * s->depth;
        p->out = s->out + (first + i) * s->pitch;
        p->addend = s->addend ? s->addend + (first + i) * s->pitch : NULL;
        ms_cpu_multiply(p);
    }
}

static void multiply_here(const ms_matmul_args *a, const slab *s, float *scratch) {
    int64_t panels = ms_divide_up(s->columns, MS_PANEL), next = s->k + s->depth;
    ms_cpu_pack(&a->b, a->dtype, offset_of(&a->b, s->batch, s->k, s->column), s->depth, s->columns, scratch);
    ms_lookahead ahead[2] = {lookahead(&a->b, a->dtype, offset_of(&a->b, s->batch, next, s->column),
                                       ms_lesser(s->depth, a->k - next), s->columns,
                                       ms_divide_up(s->rows, MS_TILE_ROWS) * panels)};
    ms_product p = {.columns = s->columns,
                    .depth = s->depth,
                    .right = scratch,
                    .right_panel = s->depth * MS_PANEL,
                    .right_step = MS_PANEL,
                    .pitch = s->pitch,
                    .bias = s->bias,
                    .ahead = ahead};
    for (int64_t first = 0; first < s->rows; first += STRIP) {
        ahead[1] = lookahead(&a->a, a->dtype, offset_of(&a->a, s->batch, s->row + first + STRIP, s->k),
                             ms_lesser(STRIP, s->rows - first - STRIP), s->depth, STRIP / MS_TILE_ROWS * panels);
        multiply_strip(a, s, first, ms_lesser(STRIP, s->rows - first), &p, scratch + panels * MS_PANEL * s->depth);
    }
}

/* A block as CBLAS takes it: fp32, at a pitch that fits an int. */
static const float *blas_block(const ms_matrix *x, ms_dtype dtype, int64_t offset, int64_t rows, int64_t columns,
                               float *buffer, int *pitch) {
    int64_t count = x->transposed ? columns : rows, length = x->transposed ? rows : columns;
    if (dtype == MS_F32 && x->pitch >= length && x->pitch <= INT_MAX) {
        *pitch = (int)x->pitch;
        return (const float *)x->data + offset;
    }
    for (int64_t i = 0; i < count; i++)
        ms_cpu_widen(x->data, dtype, offset + i * x->pitch, length, buffer + i * length);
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
    const float *left =
        blas_block(&a->a, a->dtype, offset_of(&a->a, s->batch, s->row, s->k), s->rows, s->depth, scratch, &left_pitch);
    const float *right = blas_block(&a->b, a->dtype, offset_of(&a->b, s->batch, s->k, s->column), s->depth, s->columns,
                                    scratch + s->rows * s->depth, &right_pitch);
    start_sums(s);
    /* An OpenMP BLAS would start its own team outside ours. The setting is this thread's alone, and is put back. */
    int threads = omp_get_max_threads();
    omp_set_num_threads(1);
    cblas_sgemm(CblasRowMajor, a->a.transposed ? CblasTrans : CblasNoTrans, a->b.transposed ? CblasTrans : CblasNoTrans,
                (int)s->rows, (int)s->columns, (int)s->depth, 1, left, left_pitch, right, right_pitch, 1, s->out,
                (int)s->pitch);
    omp_set_num_threads(threads);
}

/* Otherwise a block adds up in scratch memory, and is rounded once. */
static bool sums_in_place(const ms_matmul_args *a) {
    return a->out.dtype == MS_F32 && a->out_pitch >= a->n && a->out_pitch <= INT_MAX;
}

/* A part's scratch holds the bias, then the block's sums unless they are in place, then copies of the factors. */
static int64_t sums_size(const plan *p) {
    return sums_in_place(p->args) ? 0 : p->rows * p->columns;
}

static void multiply_block(const void *context, ms_cpu_part part) {
    const plan *p = context;
    const ms_matmul_args *a = p->args;
    slab s = {.batch = part.begin / p->row_blocks / p->column_blocks,
              .column = part.begin / p->row_blocks % p->column_blocks * p->columns,
              .row = part.begin % p->row_blocks * p->rows,
              .out = part.scratch + p->columns,
              .pitch = p->columns};
    s.rows = ms_lesser(p->rows, a->m - s.row);
    s.columns = ms_lesser(p->columns, a->n - s.column);
    s.bias = a->bias ? ms_cpu_read(a->bias, a->dtype, s.column, s.columns, part.scratch) : NULL;
    int64_t offset = (s.batch * a->m + s.row) * a->out_pitch + s.column;
    if (sums_in_place(a)) {
        s.out = (float *)a->out.data + offset;
        s.addend = a->out.addend ? (const float *)a->out.addend + offset : NULL;
        s.pitch = a->out_pitch;
    }
    if (a->k == 0)
        start_sums(&s);
    for (; s.k < a->k; s.k += s.depth, s.addend = s.out, s.bias = NULL) {
        s.depth = ms_lesser(p->depth, a->k - s.k);
        (OWN_KERNEL ? multiply_here : multiply_by_blas)(a, &s, part.scratch + p->columns + sums_size(p));
    }
    for (int64_t i = 0; !sums_in_place(a) && i < s.rows; i++)
        ms_cpu_emit(&a->out, offset + i * a->out_pitch, s.columns, s.out + i * s.pitch);
}

/* The blocks that let `threads` finish soonest. Each block reads its own copy of both factors, which costs about as
 * much as multiplying EDGE more rows and columns. */
static plan make_plan(const ms_matmul_args *a, int threads) {
    enum { EDGE = 12 };
    int64_t fewest_rows = ms_divide_up(a->m, BLOCK_ROWS), fewest_columns = ms_divide_up(a->n, BLOCK_COLUMNS);
    plan best = {0};
    double soonest = INFINITY;
    for (int64_t row_blocks = fewest_rows + threads - 1; row_blocks >= fewest_rows; row_blocks--) {
        int64_t bands = a->batch * row_blocks, column_blocks = ms_round_up(bands * fewest_columns, threads) / bands;
        plan p = {.args = a,
                  .rows = ms_round_up(ms_divide_up(a->m, row_blocks), 2),
                  .columns = ms_round_up(ms_divide_up(a->n, column_blocks), MS_PANEL),
                  .depth = a->k ? ms_divide_up(a->k, ms_divide_up(a->k, SLAB)) : 0};
        p.row_blocks = ms_divide_up(a->m, p.rows);
        p.column_blocks = ms_divide_up(a->n, p.columns);
        double time = (double)ms_divide_up(a->batch * p.row_blocks * p.column_blocks, threads) *
                      (double)((p.rows + EDGE) * (p.columns + EDGE));
        if (time < soonest) {
            soonest = time;
            best = p;
        }
    }
    return best;
}

ms_status MS_CPU_KERNEL(matmul)(ms_device *d, const ms_matmul_args *a, ms_error *err) {
    if (a->batch == 0 || a->m == 0 || a->n == 0)
        return MS_OK;
    int64_t cost = a->k / MS_PANEL + 1; /* of one element */
    plan p = make_plan(a, ms_cpu_parts(d, a->batch * a->m * a->n, cost));
    int64_t copies = (p.columns + (OWN_KERNEL ? STRIP : p.rows)) * p.depth;
    MS_TRY(ms_cpu_reserve(d, 0, p.columns + sums_size(&p) + copies, err));
    ms_cpu_each(d, a->batch * p.row_blocks * p.column_blocks, p.rows * p.columns * cost, multiply_block, &p);
    return MS_OK;
}
