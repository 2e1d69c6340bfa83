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
    float *slopes;               /* likewise: the soft cap's, for the gradient */
    ms_lookahead *ahead;         /* the next head's memory */
} head;

static int64_t padded_size(const ms_attention_args *a) {
    return ms_round_up(a->head_size, MS_PANEL);
}

static int64_t keys_floats(const ms_attention_args *a) {
    return ms_round_up(a->k_length, MS_PANEL) * padded_size(a);
}

static int64_t head_floats(const ms_attention_args *a, bool gradient) {
    return (3 * (int64_t)SCORE_PITCH + 6 * padded_size(a)) * QUERIES + (gradient ? 5 : 2) * keys_floats(a);
}

static float *take(float **scratch, int64_t floats) {
    *scratch += floats;
    return *scratch - floats;
}

static head lay_out(const ms_attention_args *a, bool gradient, float *scratch, ms_lookahead *ahead) {
    head h = {.args = a, .size = padded_size(a), .ahead = ahead};
    h.scores = take(&scratch, (int64_t)QUERIES * SCORE_PITCH);
    h.dscores = take(&scratch, (int64_t)QUERIES * SCORE_PITCH);
    h.slopes = take(&scratch, (int64_t)QUERIES * SCORE_PITCH);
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

MS_FORMULA void copy_rows(const float *from, int64_t from_pitch, int64_t count, int64_t size, float scale, float *to,
                          int64_t pitch) {
    for (int64_t i = 0; i < count; i++, from += from_pitch, to += pitch)
        for (int64_t j = 0; j < size; j += MS_PANEL) {
            ms_store(to + j, ms_load(from + j) * scale);
            ms_store(to + j + MS_LANES, ms_load(from + j + MS_LANES) * scale);
        }
}

/* The block's rows of an array like q, times `scale`. */
static void read_queries(const head *h, const void *data, int64_t pitch, float scale, float *to) {
    int64_t size = h->args->head_size, offset = query_offset(h, pitch);
    if (is_plain(h)) {
        copy_rows((const float *)data + offset, pitch, h->queries, size, scale, to, size);
        return;
    }
    for (int64_t i = 0; i < h->queries; i++) {
        ms_cpu_widen(data, h->args->dtype, offset + i * pitch, size, to + i * h->size);
        ms_fill_row(0, h->size - size, to + i * h->size + size);
    }
    if (scale != 1)
        ms_scale_row(to, scale, h->queries * h->size, to);
}

/* May overwrite `from`. */
MS_FORMULA void write_rows(const head *h, void *data, int64_t offset, int64_t pitch, int64_t count, float scale,
                           float *from) {
    if (is_plain(h)) {
        copy_rows(from, h->size, count, h->size, scale, (float *)data + offset, pitch);
        return;
    }
    ms_scale_row(from, scale, count * h->size, from);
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
        copy_rows(rows + j, h->size, h->queries, MS_PANEL, 1, panels + j * h->queries, MS_PANEL);
}

/* Larger blocks make better products, but more of their scores lie beyond the diagonal. */
static int64_t block_size(const ms_attention_args *a) {
    if (a->k_length > 2 * (int64_t)KEYS)
        return QUERIES;
    return a->causal || a->window > 0 || ms_has_key_bounds(a) ? 16 : 32;
}

/* A head is many short runs, which hardware prefetchers miss. So the products of the one before ask for them, if they
 * take long enough and the cache has room for both. `index` counts through the batch's query heads. */
static void look_at_head(const head *h, int64_t index, bool gradient) {
    enum { FEWEST_QUERIES = 16, MOST_FLOATS = 1 << 15 };
    const ms_attention_args *a = h->args;
    *h->ahead = (ms_lookahead){0};
    if (index == a->batch * a->heads || a->q_length < FEWEST_QUERIES ||
        ms_greater(a->q_length, a->k_length) * h->size > MOST_FLOATS)
        return;
    head next = {.args = a, .row = index / a->heads, .index = index % a->heads};
    int64_t pitch = a->heads * a->head_size, q = query_offset(&next, a->q_pitch), y = query_offset(&next, pitch);
    int64_t k = kv_offset(&next, h->low), keys = k == kv_offset(h, h->low) ? 0 : h->keys;
    ms_look_at(h->ahead, a->k, a->dtype, k, a->kv_pitch, keys, a->head_size);
    ms_look_at(h->ahead, a->v, a->dtype, k, a->kv_pitch, keys, a->head_size);
    ms_look_at(h->ahead, a->q, a->dtype, q, a->q_pitch, a->q_length, a->head_size);
    ms_look_at(h->ahead, a->y, a->dtype, y, pitch, a->q_length, a->head_size);
    if (gradient) {
        ms_look_at(h->ahead, a->dy, a->dtype, y, pitch, a->q_length, a->head_size);
        ms_look_at(h->ahead, a->dq, a->dtype, q, a->q_pitch, a->q_length, a->head_size);
        ms_look_at(h->ahead, a->dk, a->dtype, k, a->kv_pitch, keys, a->head_size);
        ms_look_at(h->ahead, a->dv, a->dtype, k, a->kv_pitch, keys, a->head_size);
    }
    int64_t scores = a->q_length * h->keys / (a->causal ? 2 : 1);
    ms_spread_over(h->ahead, scores * (gradient ? 6 : 2) / MS_TILE_ROWS / MS_PANEL); /* roughly its tiles */
}

static void start_queries(head *h, int64_t first) {
    const ms_attention_args *a = h->args;
    h->first = first;
    h->queries = ms_lesser(block_size(a), a->q_length - first);
    read_queries(h, a->q, a->q_pitch, a->scale, h->q);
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
                                  .pitch = SCORE_PITCH,
                                  .ahead = h->ahead});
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
                                  .pitch = h->size,
                                  .ahead = h->ahead});
}

/* A single query, as in decoding, reads each key and value once, which does not repay packing them. */
static bool is_single(const ms_attention_args *a) {
    return a->q_length == 1;
}

/* The row of `key`, which lies at `at`. Nothing is packed, so k_panels is free to hold it. */
MS_FORMULA const float *read_key(const head *h, const void *data, int64_t at, int64_t key) {
    enum { AHEAD = 8 };
    const ms_attention_args *a = h->args;
    if (key + AHEAD < h->span.end)
        ms_fetch_run(data, a->dtype, at + AHEAD * a->kv_pitch, a->head_size);
    return ms_cpu_read(data, a->dtype, at, a->head_size, h->k_panels);
}

static void score_single(const head *h, int64_t key, int64_t keys) {
    const ms_attention_args *a = h->args;
    int64_t at = kv_offset(h, h->low + key);
    for (int64_t j = 0; j < keys; j++, at += a->kv_pitch)
        h->scores[j] = ms_sum_of(read_key(h, a->k, at, key + j), h->q, 0, a->head_size);
}

static void mix_single(const head *h, int64_t key, int64_t keys) {
    const ms_attention_args *a = h->args;
    int64_t at = kv_offset(h, h->low + key), count = a->head_size;
    for (int64_t j = 0; j < keys; j++, at += a->kv_pitch) {
        const float *v = read_key(h, a->v, at, key + j);
        float weight = h->scores[j], *y = h->y;
#pragma omp simd
        for (int64_t i = 0; i < count; i++)
            y[i] += weight * v[i];
    }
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

static void cap_row(float cap, int64_t count, float *row, float *slopes) {
    float inverse = 1 / cap;
#pragma omp simd
    for (int64_t j = 0; j < count; j++) {
        float share = ms_tanh(row[j] * inverse);
        row[j] = cap * share;
        slopes[j] = 1 - share * share;
    }
}

/* Caps query i's scores in the block that starts at `key`, adds its bias, and hides those that it does not see, up to
 * the end of a panel. */
MS_FORMULA void mask_row(const head *h, int64_t i, int64_t key, int64_t keys) {
    float *row = h->scores + i * SCORE_PITCH;
    int64_t padded = ms_round_up(keys, MS_PANEL), end = end_in_block(h, i, key, keys);
    if (h->args->soft_cap > 0)
        cap_row(h->args->soft_cap, padded, row, h->slopes + i * SCORE_PITCH);
    if (h->args->bias.data && end > 0)
        bias_row(h, i, key, end, row);
    if (h->args->key_mask)
        hide_masked(h, key, end, row);
    ms_fill_row(-INFINITY, ms_lesser(end, h->seen[i].begin - key), row);
    do { /* the pitch has room for a panel more */
        ms_store(row + end, ms_splat(-INFINITY));
        ms_store(row + end + MS_LANES, ms_splat(-INFINITY));
        end += MS_PANEL;
    } while (end < padded);
}

/* The softmax takes MS_ABREAST queries at a time. Rows of zeros make up their number. */
static void mask_block(const head *h, int64_t key, int64_t keys) {
    for (int64_t i = 0; i < h->queries; i++)
        mask_row(h, i, key, keys);
    for (int64_t i = h->queries; i % MS_ABREAST != 0; i++) {
        ms_fill_row(0, ms_round_up(keys, MS_PANEL), h->scores + i * SCORE_PITCH);
        ms_fill_row(0, ms_round_up(keys, MS_PANEL), h->dscores + i * SCORE_PITCH);
    }
}

/* Raises each of `largest` to the largest score of its row. */
MS_FORMULA void find_largest(const float *rows, int64_t count, float largest[MS_ABREAST]) {
    ms_vector best[MS_ABREAST];
    MS_EACH_ABREAST (i)
        best[i] = ms_splat(largest[i]);
    for (int64_t j = 0; j < count; j += MS_LANES)
        MS_EACH_ABREAST (i)
            best[i] = ms_larger(ms_load(rows + i * SCORE_PITCH + j), best[i]);
    MS_EACH_ABREAST (i)
        largest[i] = ms_largest_lane(best[i]);
}

/* exp(score - shift), for one vector of each row. */
MS_FORMULA void weigh(const float *rows, const float shifts[MS_ABREAST], ms_vector weights[MS_ABREAST]) {
    MS_EACH_ABREAST (i)
        weights[i] = ms_load(rows + i * SCORE_PITCH) - shifts[i];
    ms_exp_abreast(weights);
}

/* Turns scores into powers, and adds those to the totals. */
MS_FORMULA void add_powers(float *rows, int64_t count, const float shifts[MS_ABREAST], float totals[MS_ABREAST]) {
    ms_vector sums[MS_ABREAST] = {{0}}, powers[MS_ABREAST];
    for (int64_t j = 0; j < count; j += MS_LANES) {
        weigh(rows + j, shifts, powers);
        MS_EACH_ABREAST (i) {
            ms_store(rows + i * SCORE_PITCH + j, powers[i]);
            sums[i] += powers[i];
        }
    }
    MS_EACH_ABREAST (i)
        totals[i] += ms_add_lanes(sums[i]);
}

static void drop_row(const head *h, int64_t i, int64_t key, int64_t count, const float *row, float *kept) {
    const ms_attention_args *a = h->args;
    int64_t index = ms_attention_mask_index(a, h->row, h->index, h->first + i) + h->low + key;
    ms_cpu_drop(a->key, a->dropout, index, count, row, kept);
}

/* Each query keeps the largest score so far, and its sums are relative to that. */
static void attend(head *h) {
    const ms_attention_args *a = h->args;
    float largest[QUERIES], before[QUERIES], shifts[QUERIES] = {0}, totals[QUERIES] = {0};
    int64_t rows = ms_round_up(h->queries, MS_ABREAST), pitch = a->heads * a->head_size;
    ms_fill_row(-INFINITY, QUERIES, largest);
    ms_fill_row(0, h->queries * h->size, h->y);
    for (int64_t key = h->span.begin; key < h->span.end; key += KEYS) {
        int64_t keys = ms_lesser(KEYS, h->span.end - key), padded = ms_round_up(keys, MS_PANEL);
        if (is_single(a))
            score_single(h, key, keys);
        else
            score(h, h->q, h->k_panels, key, keys, h->scores);
        mask_block(h, key, keys);
        memcpy(before, largest, sizeof before);
        for (int64_t i = 0; i < rows; i += MS_ABREAST)
            find_largest(h->scores + i * SCORE_PITCH, padded, largest + i);
        for (int64_t i = 0; i < QUERIES; i++)
            shifts[i] = ms_exp_shift(largest[i]);
        for (int64_t i = 0; key > h->span.begin && i < h->queries; i++)
            if (before[i] != largest[i]) {
                float shrink = ms_exp(before[i] - shifts[i]);
                totals[i] *= shrink;
                ms_scale_row(h->y + i * h->size, shrink, h->size, h->y + i * h->size);
            }
        for (int64_t i = 0; i < rows; i += MS_ABREAST)
            add_powers(h->scores + i * SCORE_PITCH, padded, shifts + i, totals + i);
        for (int64_t i = 0; a->dropout > 0 && i < h->queries; i++)
            drop_row(h, i, key, padded, h->scores + i * SCORE_PITCH, h->scores + i * SCORE_PITCH);
        if (is_single(a))
            mix_single(h, key, keys);
        else
            mix(h, h->scores, false, keys, h->v + key * MS_PANEL, h->y);
    }
    for (int64_t i = 0, at = query_offset(h, pitch); i < h->queries; i++, at += pitch)
        write_rows(h, a->y, at, pitch, 1, totals[i] == 0 ? 0 : 1 / totals[i], h->y + i * h->size);
    float *lse = block_lse(h);
    for (int64_t i = 0; i < h->queries; i++)
        lse[i] = shifts[i] + logf(totals[i]);
}

static void forward(const void *context, ms_cpu_part part) {
    const ms_attention_args *a = context;
    ms_lookahead ahead;
    head h = lay_out(a, false, part.scratch, &ahead);
    start_row(&h, part.begin / a->heads);
    h.index = part.begin % a->heads;
    if (!is_single(a)) {
        pack_keys(&h, a->k, true, h.k_panels);
        pack_keys(&h, a->v, false, h.v);
    }
    look_at_head(&h, part.begin + 1, false);
    for (int64_t first = 0; first < a->q_length; first += h.queries) {
        start_queries(&h, first);
        attend(&h);
    }
}

/* Turns scores into weights, and the weights' gradient into that of the scores. `means` are that gradient's under the
 * softmax. */
MS_FORMULA void differentiate_rows(float *rows, float *drows, int64_t count, const float *lse, const float *means) {
    ms_vector weights[MS_ABREAST];
    for (int64_t j = 0; j < count; j += MS_LANES) {
        weigh(rows + j, lse, weights);
        MS_EACH_ABREAST (i) {
            int64_t at = i * SCORE_PITCH + j;
            ms_store(rows + at, weights[i]);
            ms_store(drows + at, weights[i] * (ms_load(drows + at) - means[i]));
        }
    }
}

/* The same for the queries from `first`, where v met only the weights that dropout kept. */
static void differentiate_dropped(const head *h, int64_t first, int64_t key, int64_t count, const float *lse,
                                  const float *means) {
    _Alignas(ms_vector) float weights[MS_ABREAST][KEYS];
    float *row = h->scores + first * SCORE_PITCH, *drow = h->dscores + first * SCORE_PITCH;
    for (int64_t j = 0; j < count; j += MS_LANES) {
        ms_vector some[MS_ABREAST];
        weigh(row + j, lse, some);
        MS_EACH_ABREAST (i)
            ms_store(weights[i] + j, some[i]);
    }
    for (int64_t i = 0; i < ms_lesser(MS_ABREAST, h->queries - first); i++, row += SCORE_PITCH, drow += SCORE_PITCH) {
        drop_row(h, first + i, key, count, weights[i], row);
        for (int64_t j = 0; j < count; j += MS_LANES)
            ms_store(drow + j, ms_load(row + j) * ms_load(drow + j) - ms_load(weights[i] + j) * means[i]);
    }
}

static void add_bias_gradient(const head *h, int64_t key, int64_t keys) {
    float *sums = ms_bias_gradient_of_head(h->args, h->row, h->index) + h->low + key;
    for (int64_t i = 0; i < h->queries; i++)
        ms_add_row(h->dscores + i * SCORE_PITCH, end_in_block(h, i, key, keys),
                   sums + ms_bias_of_query(h->args, h->first + i));
}

static void pass_through_cap(const head *h, int64_t keys) {
    for (int64_t at = 0; at < h->queries * SCORE_PITCH; at += SCORE_PITCH)
#pragma omp simd
        for (int64_t j = at; j < at + keys; j++)
            h->dscores[j] *= h->slopes[j];
}

/* Of y and dy, for query i of the block. */
MS_FORMULA float mean_gradient(const head *h, int64_t i) {
    ms_vector sum = {0};
    for (int64_t j = i * h->size; j < (i + 1) * h->size; j += MS_LANES)
        sum += ms_load(h->y + j) * ms_load(h->dy + j);
    return ms_add_lanes(sum);
}

static void differentiate(head *h) {
    const ms_attention_args *a = h->args;
    read_queries(h, a->y, a->heads * a->head_size, 1, h->y);
    read_queries(h, a->dy, a->heads * a->head_size, 1, h->dy);
    pack_queries(h, h->q, h->q_panels);
    pack_queries(h, h->dy, h->dy_panels);
    const float *saved = block_lse(h);
    float means[QUERIES] = {0}, lse[QUERIES] = {0};
    for (int64_t i = 0; i < h->queries; i++) {
        means[i] = mean_gradient(h, i);
        lse[i] = ms_exp_shift(saved[i]);
    }
    ms_fill_row(0, h->queries * h->size, h->dq);
    for (int64_t key = h->span.begin; key < h->span.end; key += KEYS) {
        int64_t keys = ms_lesser(KEYS, h->span.end - key), padded = ms_round_up(keys, MS_PANEL);
        score(h, h->q, h->k_panels, key, keys, h->scores);
        mask_block(h, key, keys);
        score(h, h->dy, h->v_panels, key, keys, h->dscores);
        for (int64_t i = 0; i < h->queries; i += MS_ABREAST)
            if (a->dropout > 0)
                differentiate_dropped(h, i, key, padded, lse + i, means + i);
            else
                differentiate_rows(h->scores + i * SCORE_PITCH, h->dscores + i * SCORE_PITCH, padded, lse + i,
                                   means + i);
        if (a->bias.gradient)
            add_bias_gradient(h, key, keys);
        if (a->soft_cap > 0)
            pass_through_cap(h, keys);
        mix(h, h->scores, true, keys, h->dy_panels, h->dv + (h->low + key) * h->size);
        mix(h, h->dscores, true, keys, h->q_panels, h->dk + (h->low + key) * h->size);
        mix(h, h->dscores, false, keys, h->k + key * MS_PANEL, h->dq);
    }
    write_rows(h, a->dq, query_offset(h, a->q_pitch), a->q_pitch, h->queries, a->scale, h->dq);
}

/* One head of keys and values, with all the query heads that read it. */
static void backward(const void *context, ms_cpu_part part) {
    const ms_attention_args *a = context;
    int64_t group = a->heads / a->kv_heads;
    ms_lookahead ahead;
    head h = lay_out(a, true, part.scratch, &ahead);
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
    for (int64_t end = h.index + group; h.index < end; h.index++) {
        look_at_head(&h, h.row * a->heads + h.index + 1, true);
        for (int64_t first = 0; first < a->q_length; first += h.queries) {
            start_queries(&h, first);
            differentiate(&h);
        }
    }
    write_rows(&h, a->dk, offset, a->kv_pitch, a->k_length, 1, h.dk);
    write_rows(&h, a->dv, offset, a->kv_pitch, a->k_length, 1, h.dv);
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
