/* Attention, a head at a time. A block of queries meets the keys that it may see, a block at a time, and only that
 * block of scores exists. The gradient makes the scores again from the saved log-sums. */
#include "kernels/formulas/attention.h"
#include "kernels/cpu/product.h"
#include "kernels/cpu/random.h"
#include "kernels/cpu/table.h"
#include "kernels/formulas/random.h"

enum { QUERIES = 48, KEYS = 256, SCORE_PITCH = KEYS + MS_PANEL /* so that rows do not share cache sets */ };

/* One thread's fp32 copies of a head. Rows are `size` long: the head's size, padded with zeros to whole panels. */
typedef struct head {
    const ms_attention_args *args;
    int64_t size, row, index; /* the batch row and the query head */
    int64_t first, queries;   /* the block of queries */
    int64_t low, keys; /* the keys that some query of the row sees. Only they are read, and `key` counts from `low` */
    ms_key_range seen[QUERIES];  /* by each query of the block */
    ms_key_range span;           /* holds them all, and begins on a panel */
    float *k_panels;             /* k', packed */
    float *k, *v;                /* packed; k for the gradient, v forward */
    float *v_panels, *dk, *dv;   /* the gradient's; dk and dv have every key */
    float *q, *y, *dy, *dq;      /* [QUERIES, size]; q is scaled */
    float *q_panels, *dy_panels; /* the gradient's; q and dy, packed */
    float *scores, *dscores;     /* [QUERIES, SCORE_PITCH] */
} head;

static int64_t padded_size(const ms_attention_args *a) {
    return ms_round_up(a->head_size, MS_PANEL);
}

static int64_t keys_floats(const ms_attention_args *a) {
    return ms_round_up(a->k_length, MS_PANEL) * padded_size(a);
}

static int64_t head_floats(const ms_attention_args *a, bool gradient) {
    return (2 * (int64_t)SCORE_PITCH + 6 * padded_size(a)) * QUERIES + (gradient ? 5 : 2) * keys_floats(a);
}

static float *take(float **scratch, int64_t floats) {
    *scratch += floats;
    return *scratch - floats;
}

static head lay_out(const ms_attention_args *a, bool gradient, float *scratch) {
    head h = {.args = a, .size = padded_size(a)};
    h.scores = take(&scratch, (int64_t)QUERIES * SCORE_PITCH);
    h.dscores = take(&scratch, (int64_t)QUERIES * SCORE_PITCH);
    h.q = take(&scratch, QUERIES * h.size);
    h.y = take(&scratch, QUERIES * h.size);
    h.dy = take(&scratch, QUERIES * h.size);
    h.dq = take(&scratch, QUERIES * h.size);
    h.q_panels = take(&scratch, QUERIES * h.size);
    h.dy_panels = take(&scratch, QUERIES * h.size);
    h.k_panels = take(&scratch, keys_floats(a));
    h.k = h.v = take(&scratch, keys_floats(a));
    if (gradient) {
        h.v_panels = take(&scratch, keys_floats(a));
        h.dk = take(&scratch, keys_floats(a));
        h.dv = take(&scratch, keys_floats(a));
    }
    return h;
}

static void start_row(head *h, int64_t row) {
    const ms_attention_args *a = h->args;
    ms_key_range hull = {0, ms_has_key_bounds(a) ? 0 : a->k_length};
    for (int64_t query = 0; ms_has_key_bounds(a) && query < a->q_length; query++)
        hull = ms_key_hull(hull, ms_visible_keys(a, row, query));
    const bool *mask = a->key_mask ? a->key_mask + row * a->k_length : NULL;
    while (mask && hull.end > hull.begin && !mask[hull.end - 1]) /* padding costs nothing */
        hull.end--;
    h->row = row;
    h->low = hull.begin;
    h->keys = hull.end - hull.begin;
}

static int64_t kv_offset(const head *h, int64_t key) {
    const ms_attention_args *a = h->args;
    return (h->row * a->k_length + key) * a->kv_pitch + h->index / (a->heads / a->kv_heads) * a->head_size;
}

static int64_t query_offset(const head *h, int64_t pitch) {
    return (h->row * h->args->q_length + h->first) * pitch + h->index * h->args->head_size;
}

static float *block_lse(const head *h) {
    return h->args->lse + (h->row * h->args->heads + h->index) * h->args->q_length + h->first;
}

/* Whether a head's row is whole vectors of fp32, which are copied without a call. */
static bool is_plain(const head *h) {
    return h->args->dtype == MS_F32 && h->args->head_size == h->size;
}

static void copy_rows(const float *from, int64_t from_pitch, int64_t count, int64_t size, float *to, int64_t pitch) {
    for (int64_t i = 0; i < count; i++)
        for (int64_t j = 0; j < size; j += MS_PANEL) {
            ms_store(to + i * pitch + j, ms_load(from + i * from_pitch + j));
            ms_store(to + i * pitch + j + MS_LANES, ms_load(from + i * from_pitch + j + MS_LANES));
        }
}

static void read_rows(const head *h, const void *data, int64_t offset, int64_t pitch, int64_t count, float *to) {
    int64_t size = h->args->head_size;
    if (is_plain(h))
        copy_rows((const float *)data + offset, pitch, count, size, to, size);
    else
        for (int64_t i = 0; i < count; i++, to += h->size) {
            ms_cpu_widen(data, h->args->dtype, offset + i * pitch, size, to);
            ms_fill_row(0, h->size - size, to + size);
        }
}

static void write_rows(const head *h, void *data, int64_t offset, int64_t pitch, int64_t count, const float *from) {
    if (is_plain(h))
        copy_rows(from, h->size, count, h->size, (float *)data + offset, pitch);
    else
        for (int64_t i = 0; i < count; i++)
            ms_cpu_narrow(data, h->args->dtype, offset + i * pitch, h->args->head_size, from + i * h->size);
}

static void pack_keys(const head *h, const void *data, bool transposed, float *panels) {
    const ms_attention_args *a = h->args;
    ms_matrix keys = {.data = data, .transposed = transposed, .pitch = a->kv_pitch};
    ms_cpu_pack(&keys, a->dtype, false, kv_offset(h, h->low), transposed ? a->head_size : h->keys,
                transposed ? h->keys : a->head_size, panels);
}

static void pack_queries(const head *h, const float *rows, float *panels) {
    for (int64_t j = 0; j < h->size; j += MS_PANEL)
        copy_rows(rows + j, h->size, h->queries, MS_PANEL, panels + j * h->queries, MS_PANEL);
}

/* Larger blocks make better products, but more of their scores lie beyond the diagonal. */
static int64_t block_size(const ms_attention_args *a) {
    return a->k_length > 2 * (int64_t)KEYS ? QUERIES : 16;
}

/* Asks for the head's rows of the block after this one. */
static void fetch_next_block(const head *h, const void *data, int64_t pitch) {
    const ms_attention_args *a = h->args;
    for (int64_t i = h->queries; i < ms_lesser(2 * h->queries, a->q_length - h->first); i++)
        ms_fetch_run(data, a->dtype, query_offset(h, pitch) + i * pitch, a->head_size);
}

static void start_queries(head *h, int64_t first) {
    const ms_attention_args *a = h->args;
    h->first = first;
    h->queries = ms_lesser(block_size(a), a->q_length - first);
    read_rows(h, a->q, query_offset(h, a->q_pitch), a->q_pitch, h->queries, h->q);
    fetch_next_block(h, a->q, a->q_pitch);
    ms_scale_row(h->q, a->scale, h->queries * h->size, h->q);
    h->span = (ms_key_range){0, 0};
    for (int64_t i = 0; i < h->queries; i++) {
        ms_key_range seen = ms_visible_keys(a, h->row, first + i);
        seen = (ms_key_range){seen.begin - h->low, ms_lesser(seen.end - h->low, h->keys)};
        h->seen[i] = seen.begin < seen.end ? seen : (ms_key_range){0, 0};
        h->span = ms_key_hull(h->span, h->seen[i]);
    }
    h->span.begin -= h->span.begin % MS_PANEL;
}

/* scores [queries, keys] = rows . panels, for the block that starts at `key` */
static void score(const head *h, const float *rows, const float *panels, int64_t key, int64_t keys, float *scores) {
    int64_t depth = h->args->head_size;
    ms_cpu_multiply(&(ms_product){.rows = h->queries,
                                  .columns = ms_round_up(keys, MS_PANEL),
                                  .depth = depth,
                                  .left = rows,
                                  .left_row = h->size,
                                  .left_step = 1,
                                  .right = panels + key * depth,
                                  .right_panel = depth * MS_PANEL,
                                  .out = scores,
                                  .pitch = SCORE_PITCH});
}

/* sums [queries, size] += scores . panels [keys, size], or sums [keys, size] += scores' . panels [queries, size] */
static void mix(const head *h, const float *scores, bool transposed, int64_t keys, const float *panels, float *sums) {
    ms_cpu_multiply(&(ms_product){.rows = transposed ? keys : h->queries,
                                  .columns = h->size,
                                  .depth = transposed ? h->queries : keys,
                                  .left = scores,
                                  .left_row = transposed ? 1 : SCORE_PITCH,
                                  .left_step = transposed ? SCORE_PITCH : 1,
                                  .right = panels,
                                  .right_panel = (transposed ? h->queries : h->keys) * MS_PANEL,
                                  .out = sums,
                                  .addend = sums,
                                  .pitch = h->size});
}

/* How many of the block's keys come before the end of query i's. */
static int64_t end_in_block(const head *h, int64_t i, int64_t key, int64_t keys) {
    return ms_greater(0, ms_lesser(keys, h->seen[i].end - key));
}

static void bias_row(const head *h, int64_t i, int64_t key, int64_t count, float *row) {
    const ms_attention_args *a = h->args;
    _Alignas(ms_vector) float buffer[KEYS];
    int64_t at = ms_bias_of_head(a, h->row, h->index) + ms_bias_of_query(a, h->first + i) + h->low + key;
    ms_add_row(ms_cpu_read(a->bias.data, a->bias.dtype, at, count, buffer), count, row);
}

static void hide_masked(const head *h, int64_t key, int64_t count, float *row) {
    const uint8_t *mask = (const uint8_t *)h->args->key_mask + h->row * h->args->k_length + h->low + key;
    if (memchr(mask, 0, (size_t)count))
        for (int64_t j = 0; j < count; j++)
            row[j] = mask[j] ? row[j] : -INFINITY;
}

/* Adds query i's bias to the block that starts at `key`, and hides the scores that it does not see. Gives their count
 * in whole panels. */
static int64_t mask_row(const head *h, int64_t i, int64_t key, int64_t keys, float *row) {
    int64_t padded = ms_round_up(keys, MS_PANEL), end = end_in_block(h, i, key, keys);
    if (h->args->bias.data && end > 0)
        bias_row(h, i, key, end, row);
    if (h->args->key_mask)
        hide_masked(h, key, end, row);
    ms_fill_row(-INFINITY, ms_lesser(end, h->seen[i].begin - key), row);
    ms_fill_row(-INFINITY, padded - end, row + end);
    return padded;
}

static void drop_row(const head *h, int64_t i, int64_t key, int64_t count, float *row) {
    const ms_attention_args *a = h->args;
    int64_t index = ms_attention_mask_index(a, h->row, h->index, h->first + i) + h->low + key;
    ms_cpu_drop(a->key, a->dropout, index, count, row, row);
}

/* Each query keeps the largest score so far, and its sums are relative to that. */
static void attend(head *h) {
    const ms_attention_args *a = h->args;
    float largest[QUERIES], total[QUERIES] = {0};
    ms_fill_row(-INFINITY, QUERIES, largest);
    ms_fill_row(0, h->queries * h->size, h->y);
    for (int64_t key = h->span.begin; key < h->span.end; key += KEYS) {
        int64_t keys = ms_lesser(KEYS, h->span.end - key);
        score(h, h->q, h->k_panels, key, keys, h->scores);
        for (int64_t i = 0; i < h->queries; i++) {
            float *row = h->scores + i * SCORE_PITCH, before = largest[i];
            int64_t padded = mask_row(h, i, key, keys, row);
            largest[i] = ms_at_least(before, ms_largest(row, padded));
            if (key > h->span.begin) {
                float shrink = ms_exp(before - ms_exp_shift(largest[i]));
                total[i] *= shrink;
                ms_scale_row(h->y + i * h->size, shrink, h->size, h->y + i * h->size);
            }
        }
        for (int64_t i = 0, padded = ms_round_up(keys, MS_PANEL); i < h->queries; i++) {
            float *row = h->scores + i * SCORE_PITCH;
            ms_exp_row(row, ms_exp_shift(largest[i]), padded, row);
            total[i] += ms_sum_of(row, NULL, 0, padded);
            if (a->dropout > 0)
                drop_row(h, i, key, padded, row);
        }
        mix(h, h->scores, false, keys, h->v + key * MS_PANEL, h->y);
    }
    float *lse = block_lse(h);
    for (int64_t i = 0; i < h->queries; i++) {
        lse[i] = ms_exp_shift(largest[i]) + logf(total[i]);
        ms_scale_row(h->y + i * h->size, total[i] == 0 ? 0 : 1 / total[i], h->size, h->y + i * h->size);
    }
    write_rows(h, a->y, query_offset(h, a->heads * a->head_size), a->heads * a->head_size, h->queries, h->y);
}

static void forward(const void *context, ms_cpu_part part) {
    const ms_attention_args *a = context;
    head h = lay_out(a, false, part.scratch);
    start_row(&h, part.begin / a->heads);
    h.index = part.begin % a->heads;
    pack_keys(&h, a->k, true, h.k_panels);
    pack_keys(&h, a->v, false, h.v);
    for (int64_t first = 0; first < a->q_length; first += h.queries) {
        start_queries(&h, first);
        attend(&h);
    }
}

/* Turns query i's scores into the weights that v met, and the weights' gradient into that of the scores. `mean` is
 * that gradient's mean under the softmax. */
static void differentiate_row(const head *h, int64_t i, int64_t key, int64_t keys, float mean) {
    float *row = h->scores + i * SCORE_PITCH, *drow = h->dscores + i * SCORE_PITCH;
    float lse = ms_exp_shift(block_lse(h)[i]);
    int64_t padded = mask_row(h, i, key, keys, row);
    if (h->args->dropout == 0) {
#pragma omp simd
        for (int64_t j = 0; j < padded; j++) {
            row[j] = ms_exp(row[j] - lse);
            drow[j] = row[j] * (drow[j] - mean);
        }
        return;
    }
    _Alignas(ms_vector) float weights[KEYS];
    ms_exp_row(row, lse, padded, weights);
    memcpy(row, weights, (size_t)padded * sizeof *row);
    drop_row(h, i, key, padded, row);
#pragma omp simd
    for (int64_t j = 0; j < padded; j++)
        drow[j] = row[j] * drow[j] - weights[j] * mean;
}

static void add_bias_gradient(const head *h, int64_t key, int64_t keys) {
    float *sums = ms_bias_gradient_of_head(h->args, h->row, h->index) + h->low + key;
    for (int64_t i = 0; i < h->queries; i++)
        ms_add_row(h->dscores + i * SCORE_PITCH, end_in_block(h, i, key, keys),
                   sums + ms_bias_of_query(h->args, h->first + i));
}

static void differentiate(head *h) {
    const ms_attention_args *a = h->args;
    int64_t pitch = a->heads * a->head_size;
    read_rows(h, a->y, query_offset(h, pitch), pitch, h->queries, h->y);
    read_rows(h, a->dy, query_offset(h, pitch), pitch, h->queries, h->dy);
    fetch_next_block(h, a->y, pitch);
    fetch_next_block(h, a->dy, pitch);
    pack_queries(h, h->q, h->q_panels);
    pack_queries(h, h->dy, h->dy_panels);
    float means[QUERIES];
    for (int64_t i = 0; i < h->queries; i++)
        means[i] = ms_dot(h->y + i * h->size, h->dy + i * h->size, h->size);
    ms_fill_row(0, h->queries * h->size, h->dq);
    for (int64_t key = h->span.begin; key < h->span.end; key += KEYS) {
        int64_t keys = ms_lesser(KEYS, h->span.end - key);
        score(h, h->q, h->k_panels, key, keys, h->scores);
        score(h, h->dy, h->v_panels, key, keys, h->dscores);
        for (int64_t i = 0; i < h->queries; i++)
            differentiate_row(h, i, key, keys, means[i]);
        if (a->bias.gradient)
            add_bias_gradient(h, key, keys);
        mix(h, h->scores, true, keys, h->dy_panels, h->dv + (h->low + key) * h->size);
        mix(h, h->dscores, true, keys, h->q_panels, h->dk + (h->low + key) * h->size);
        mix(h, h->dscores, false, keys, h->k + key * MS_PANEL, h->dq);
    }
    ms_scale_row(h->dq, a->scale, h->queries * h->size, h->dq);
    write_rows(h, a->dq, query_offset(h, a->q_pitch), a->q_pitch, h->queries, h->dq);
}

/* One head of keys and values, with all the query heads that read it. */
static void backward(const void *context, ms_cpu_part part) {
    const ms_attention_args *a = context;
    int64_t group = a->heads / a->kv_heads;
    head h = lay_out(a, true, part.scratch);
    start_row(&h, part.begin / a->kv_heads);
    h.index = part.begin % a->kv_heads * group;
    int64_t offset = kv_offset(&h, 0);
    pack_keys(&h, a->k, true, h.k_panels);
    pack_keys(&h, a->v, true, h.v_panels);
    pack_keys(&h, a->k, false, h.k);
    ms_fill_row(0, a->k_length * h.size, h.dk);
    ms_fill_row(0, a->k_length * h.size, h.dv);
    if (a->bias.gradient)
        ms_fill_row(0, group * a->bias.queries * a->bias.width, ms_bias_gradient_of_head(a, h.row, h.index));
    for (int64_t end = h.index + group; h.index < end; h.index++)
        for (int64_t first = 0; first < a->q_length; first += h.queries) {
            start_queries(&h, first);
            differentiate(&h);
        }
    write_rows(&h, a->dk, offset, a->kv_pitch, a->k_length, h.dk);
    write_rows(&h, a->dv, offset, a->kv_pitch, a->k_length, h.dv);
}

static ms_status for_heads(ms_device *d, const ms_attention_args *a, bool gradient, ms_error *err) {
    if (a->batch == 0 || a->heads == 0)
        return MS_OK;
    MS_TRY(ms_cpu_reserve(d, 0, head_floats(a, gradient), err));
    int64_t cost = (a->q_length + 8) * keys_floats(a) / MS_LANES;
    ms_cpu_each(d, a->batch * (gradient ? a->kv_heads : a->heads), cost, gradient ? backward : forward, a);
    return MS_OK;
}

ms_status MS_CPU_KERNEL(attention)(ms_device *d, const ms_attention_args *a, ms_error *err) {
    return for_heads(d, a, false, err);
}

ms_status MS_CPU_KERNEL(attention_grad)(ms_device *d, const ms_attention_args *a, ms_error *err) {
    return for_heads(d, a, true, err);
}
