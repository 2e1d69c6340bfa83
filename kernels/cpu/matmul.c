/* Matrix products. The result is cut into blocks, and one thread makes all of a block, so threads never wait for each
 * other. It takes the depth in slabs: the right factor's slab is packed to stay in the second-level cache, and the left
 * factor's rows pass by it once. With 256-bit vectors or wider the slabs are multiplied here, otherwise by CBLAS. */
#include "kernels/cpu/product.h"
#include "kernels/cpu/table.h"
#include "kernels/formulas/elementary.h"

#include <cblas.h>
#include <limits.h>
#include <omp.h>

enum {
    USES_BLAS = MS_LANES < 8,
    BLOCK_ROWS = 1536,
    BLOCK_COLUMNS = USES_BLAS ? 1536 : 384,
    SLAB = USES_BLAS ? 512 : 192,
    THIN_ROWS = 3,
    STRIP = 24, /* rows of the left factor that are copied at a time, where they cannot be read in place */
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

/* Points `p` at the rows of the left factor that start at `offset`. A transposed strip is copied because its steps, a
 * pitch apart, would compete for a few cache sets. */
static void read_strip(const ms_matmul_args *a, int64_t offset, ms_product *p, float *buffer) {
    int64_t pitch = a->a.pitch, depth = p->depth;
    p->left = buffer;
    p->left_row = a->a.transposed ? 1 : depth;
    p->left_step = a->a.transposed ? STRIP : 1;
    if (a->dtype == MS_F32 && !a->a.transposed) {
        p->left = (const float *)a->a.data + offset;
        p->left_row = pitch;
    } else if (a->dtype == MS_F32 && p->rows == STRIP) {
        const float *from = (const float *)a->a.data + offset;
        for (int64_t k = 0; k < depth; k++)
            for (int i = 0; i < STRIP; i += 8)
                memcpy(buffer + k * STRIP + i, from + k * pitch + i, 8 * sizeof(float));
    } else if (a->a.transposed) {
        for (int64_t k = 0; k < depth; k++)
            ms_cpu_widen(a->a.data, a->dtype, offset + k * pitch, p->rows, buffer + k * STRIP);
    } else {
        for (int64_t i = 0; i < p->rows; i++)
            ms_cpu_widen(a->a.data, a->dtype, offset + i * pitch, depth, buffer + i * depth);
    }
}

static void multiply_here(const ms_matmul_args *a, const slab *s, float *scratch) {
    ms_cpu_pack(&a->b, a->dtype, offset_of(&a->b, s->batch, s->k, s->column), s->depth, s->columns, scratch);
    ms_product p = {.columns = s->columns,
                    .depth = s->depth,
                    .right = scratch,
                    .right_panel = s->depth * MS_PANEL,
                    .right_step = MS_PANEL,
                    .pitch = s->pitch,
                    .bias = s->bias};
    float *strip = scratch + ms_round_up(s->columns, MS_PANEL) * s->depth;
    for (int64_t first = 0; first < s->rows; first += STRIP) {
        p.rows = ms_lesser(STRIP, s->rows - first);
        p.out = s->out + first * s->pitch;
        p.addend = s->addend ? s->addend + first * s->pitch : NULL;
        read_strip(a, offset_of(&a->a, s->batch, s->row + first, s->k), &p, strip);
        ms_cpu_multiply(&p);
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

/* A linear layer on a row or two, as in decoding, reads each weight too few times to repay packing it. */
static bool is_thin(const ms_matmul_args *a) {
    return a->m <= THIN_ROWS && !a->a.transposed && a->b.transposed;
}

static void multiply_by_dots(const ms_matmul_args *a, const slab *s, float *scratch) {
    const float *rows[THIN_ROWS];
    for (int64_t i = 0; i < s->rows; i++, scratch += s->depth)
        rows[i] = ms_cpu_read(a->a.data, a->dtype, offset_of(&a->a, s->batch, s->row + i, s->k), s->depth, scratch);
    start_sums(s);
    for (int64_t j = 0; j < s->columns; j++) {
        int64_t offset = offset_of(&a->b, s->batch, s->k, s->column + j);
        const float *column = ms_cpu_read(a->b.data, a->dtype, offset, s->depth, scratch);
        for (int64_t i = 0; i < s->rows; i++)
            s->out[i * s->pitch + j] += ms_dot(rows[i], column, s->depth);
    }
}

/* Otherwise a block adds up in scratch memory, and is rounded once. */
static bool sums_in_place(const ms_matmul_args *a) {
    return a->out.dtype == MS_F32 && a->out_pitch >= a->n && a->out_pitch <= INT_MAX;
}

/* A part's scratch holds the bias, then the block's sums unless they are in place, then copies of the factors. */
static int64_t sums_size(const plan *p) {
    return sums_in_place(p->args) ? 0 : p->rows * p->columns;
}

/* Finishes a row of a block while it is in cache. `spare` has room for it. */
static void finish_row(const ms_matmul_args *a, int64_t offset, int64_t count, float *sums, float *spare) {
    if (a->gelu_input) {
        const float *x = ms_cpu_read(a->gelu_input, a->dtype, offset, count, spare);
#pragma omp simd
        for (int64_t j = 0; j < count; j++)
            sums[j] *= ms_gelu_slope(x[j]);
    }
    if (!sums_in_place(a))
        ms_cpu_emit(&a->out, offset, count, sums);
    if (a->activated) {
        const float *x = ms_cpu_read(a->out.data, a->dtype, offset, count, spare);
        float *y = a->dtype == MS_F32 ? (float *)a->activated + offset : spare;
#pragma omp simd
        for (int64_t j = 0; j < count; j++)
            y[j] = ms_gelu(x[j]);
        ms_cpu_write(a->activated, a->dtype, offset, count, y);
    }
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
    void (*multiply)(const ms_matmul_args *, const slab *, float *) = is_thin(a)  ? multiply_by_dots
                                                                      : USES_BLAS ? multiply_by_blas
                                                                                  : multiply_here;
    if (a->k == 0)
        start_sums(&s);
    for (; s.k < a->k; s.k += s.depth, s.addend = s.out, s.bias = NULL) {
        s.depth = ms_lesser(p->depth, a->k - s.k);
        multiply(a, &s, part.scratch + p->columns + sums_size(p));
    }
    for (int64_t i = 0; i < s.rows; i++) /* the bias is no longer needed */
        finish_row(a, offset + i * a->out_pitch, s.columns, s.out + i * s.pitch, part.scratch);
}

/* The blocks that let `threads` finish soonest. Each block reads its own copy of both factors, which costs about as
 * much as multiplying EDGE more rows and columns. */
static plan make_plan(const ms_matmul_args *a, int threads) {
    enum { EDGE = 12 };
    int64_t fewest_rows = ms_divide_up(a->m, BLOCK_ROWS), fewest_columns = ms_divide_up(a->n, BLOCK_COLUMNS);
    plan best = {.args = a};
    double soonest = INFINITY;
    for (int64_t row_blocks = fewest_rows + threads - 1; row_blocks >= fewest_rows; row_blocks--) {
        int64_t bands = a->batch * row_blocks, column_blocks = ms_round_up(bands * fewest_columns, threads) / bands;
        plan p = {.args = a,
                  .rows = ms_round_up(ms_divide_up(a->m, row_blocks), 2),
                  .columns = ms_round_up(ms_divide_up(a->n, column_blocks), MS_PANEL),
                  .depth = is_thin(a) || a->k == 0 ? a->k : ms_divide_up(a->k, ms_divide_up(a->k, SLAB))};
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
    int64_t copies = (is_thin(a) ? THIN_ROWS + 1 : p.columns + (USES_BLAS ? p.rows : STRIP)) * p.depth;
    MS_TRY(ms_cpu_reserve(d, 0, p.columns + sums_size(&p) + copies, err));
    ms_cpu_each(d, a->batch * p.row_blocks * p.column_blocks, p.rows * p.columns * cost, multiply_block, &p);
    return MS_OK;
}
