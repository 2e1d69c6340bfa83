/* An LSTM. Its weights are packed once for all steps. In a step, threads share out panels of units, so that each keeps
 * reading the same weights. Cells are finished a row of several panels at a time: a step's rows lie a whole sequence
 * apart, and one panel of many rows would compete for a few cache sets. */
#include "kernels/formulas/lstm.h"
#include "kernels/cpu/product.h"
#include "kernels/cpu/table.h"

enum { GATES = 4 };

/* The sums that a thread makes before it finishes them. */
enum { BLOCK_ROWS = 48, BLOCK_PANELS = 256 / MS_PANEL, SUM_PITCH = (BLOCK_PANELS * GATES + 1) * MS_PANEL };

/* A matrix as the right factor: for each panel of units, `blocks` panels of the given depth. */
typedef struct packed {
    float *panels;
    int64_t depth, blocks;
} packed;

/* fp32 rows, one for each row of the batch, that one product leaves for the next. */
typedef struct rows {
    float *data;
    int64_t pitch;
} rows;

typedef struct sequence {
    const ms_lstm_args *args;
    bool gradient;
    int64_t panels, step;
    packed weight, projection;
    rows from, to; /* the left factor of this step's first product, and that of the next step's */
    rows middle;   /* an mLSTM's second left factor */
} sequence;

/* The units of one panel, in one row of the batch. */
typedef struct units {
    int64_t row, first, count;
} units;

typedef void finisher(const sequence *s, units u, float *sums);

/* Where they lie in a [batch, length, blocks * width] array. */
static int64_t at_step(const sequence *s, units u, int64_t step, int64_t blocks) {
    return (u.row * s->args->length + step) * blocks * s->args->width + u.first;
}

static float *in_rows(rows r, units u) {
    return r.data + u.row * r.pitch + u.first;
}

/* In whole vectors, since a load cannot take its bytes from two stores that are still on their way. */
MS_FORMULA void copy_panel(float *to, const float *from) {
    ms_store(to, ms_load(from));
    ms_store(to + MS_LANES, ms_load(from + MS_LANES));
}

/* The rest of a short panel is zeros. */
MS_FORMULA void get(const void *data, ms_dtype dtype, int64_t at, units u, float *to) {
    if (dtype == MS_F32 && u.count == MS_PANEL) {
        copy_panel(to, (const float *)data + at);
        return;
    }
    ms_cpu_widen(data, dtype, at, u.count, to);
    ms_fill_row(0, MS_PANEL - u.count, to + u.count);
}

MS_FORMULA void put(void *data, ms_dtype dtype, int64_t at, units u, const float *from) {
    if (dtype == MS_F32 && u.count == MS_PANEL)
        copy_panel((float *)data + at, from);
    else
        ms_cpu_narrow(data, dtype, at, u.count, from);
}

/* Stores the operand of a product, and leaves it rounded as it was stored. */
MS_FORMULA void put_rounded(void *data, ms_dtype dtype, int64_t at, units u, float *values) {
    put(data, dtype, at, u, values);
    if (dtype != MS_F32)
        get(data, dtype, at, u, values);
}

static void get_c_before(const sequence *s, units u, int64_t step, float *c) {
    const ms_lstm_args *a = s->args;
    if (ms_lstm_resets(a, u.row, step))
        ms_fill_row(0, MS_PANEL, c);
    else if (step == 0)
        get(a->c, MS_F32, u.row * a->width + u.first, u, c);
    else
        get(a->cells, MS_F32, at_step(s, u, step - 1, 1), u, c);
}

/* ---- Forward ---- */

static void hand_on(const sequence *s, units u, int64_t step, float *h) {
    const ms_lstm_args *a = s->args;
    if (ms_lstm_resets(a, u.row, step))
        ms_fill_row(0, MS_PANEL, h);
    put(a->previous, a->dtype, at_step(s, u, step, 1), u, h);
    put(in_rows(s->to, u), MS_F32, 0, u, h);
}

static void start_forward(const sequence *s, units u, float *h) {
    get(s->args->h, s->args->dtype, u.row * s->args->width + u.first, u, h);
    hand_on(s, u, 0, h);
}

static void finish_projection(const sequence *s, units u, float *sums) {
    const ms_lstm_args *a = s->args;
    _Alignas(ms_vector) float m[MS_PANEL];
    int64_t at = at_step(s, u, s->step, 1);
    put_rounded(a->projected, a->dtype, at, u, sums);
    get(a->factors, a->dtype, at, u, m);
    for (int j = 0; j < MS_PANEL; j++)
        m[j] *= sums[j];
    put_rounded(a->y, a->dtype, at, u, m); /* which the cell then writes over */
    put(in_rows(s->middle, u), MS_F32, 0, u, m);
}

static void finish_cell(const sequence *s, units u, float *sums) {
    const ms_lstm_args *a = s->args;
    _Alignas(ms_vector) float z[GATES][MS_PANEL], c[MS_PANEL], h[MS_PANEL];
    int64_t gates = at_step(s, u, s->step, GATES), at = at_step(s, u, s->step, 1);
    for (int64_t k = 0; k < GATES; k++) {
        get(a->gates, a->dtype, gates + k * a->width, u, z[k]);
        ms_add_row(sums + k * MS_PANEL, MS_PANEL, z[k]);
    }
    get_c_before(s, u, s->step, c);
#pragma omp simd
    for (int j = 0; j < MS_PANEL; j++) {
        ms_gates unit = {z[0][j], z[1][j], z[2][j], z[3][j]};
        h[j] = ms_lstm_cell(&unit, &c[j]);
        z[0][j] = unit.i, z[1][j] = unit.f, z[2][j] = unit.g, z[3][j] = unit.o;
    }
    for (int64_t k = 0; k < GATES; k++)
        put(a->activations, MS_F32, gates + k * a->width, u, z[k]);
    put(a->cells, MS_F32, at, u, c);
    put_rounded(a->y, a->dtype, at, u, h);
    if (s->step + 1 < a->length)
        hand_on(s, u, s->step + 1, h);
}

/* ---- The gradient ---- */

/* The gates' gradient at `step`, given what the later steps add to that of its h. */
static void differentiate_cell(const sequence *s, units u, int64_t step, const float *later) {
    const ms_lstm_args *a = s->args;
    _Alignas(ms_vector) float z[GATES][MS_PANEL], before[MS_PANEL], after[MS_PANEL], dh[MS_PANEL], dc[MS_PANEL];
    int64_t gates = at_step(s, u, step, GATES), at = at_step(s, u, step, 1), state = u.row * a->width + u.first;
    for (int64_t k = 0; k < GATES; k++)
        get(a->activations, MS_F32, gates + k * a->width, u, z[k]);
    get_c_before(s, u, step, before);
    get(a->cells, MS_F32, at, u, after);
    get(a->dy, a->dtype, at, u, dh);
    get(a->dc, MS_F32, state, u, dc);
#pragma omp simd
    for (int j = 0; j < MS_PANEL; j++) {
        ms_gates unit = {z[0][j], z[1][j], z[2][j], z[3][j]};
        unit = ms_lstm_cell_gradient(unit, before[j], after[j], dh[j] + later[j], &dc[j]);
        z[0][j] = unit.i, z[1][j] = unit.f, z[2][j] = unit.g, z[3][j] = unit.o;
    }
    if (ms_lstm_resets(a, u.row, step))
        ms_fill_row(0, MS_PANEL, dc);
    put(a->dc, MS_F32, state, u, dc);
    for (int64_t k = 0; k < GATES; k++) {
        put_rounded(a->dgates, a->dtype, gates + k * a->width, u, z[k]);
        put(in_rows(s->to, u), MS_F32, k * a->width, u, z[k]);
    }
}

static void start_gradient(const sequence *s, units u, float *spare) {
    const ms_lstm_args *a = s->args;
    int64_t state = u.row * a->width + u.first;
    ms_fill_row(0, MS_PANEL, spare);
    put(a->dc, MS_F32, state, u, a->dcells ? a->dcells + state : spare);
    differentiate_cell(s, u, a->length - 1, spare);
}

static void finish_dm(const sequence *s, units u, float *dm) {
    const ms_lstm_args *a = s->args;
    _Alignas(ms_vector) float dfactors[MS_PANEL], dprojected[MS_PANEL];
    int64_t at = at_step(s, u, s->step, 1);
    get(a->projected, a->dtype, at, u, dfactors);
    get(a->factors, a->dtype, at, u, dprojected);
    for (int j = 0; j < MS_PANEL; j++) {
        dfactors[j] *= dm[j];
        dprojected[j] *= dm[j];
    }
    put(a->dfactors, a->dtype, at, u, dfactors);
    put_rounded(a->dprojected, a->dtype, at, u, dprojected);
    put(in_rows(s->middle, u), MS_F32, 0, u, dprojected);
}

static void finish_dh(const sequence *s, units u, float *dh) {
    const ms_lstm_args *a = s->args;
    if (ms_lstm_resets(a, u.row, s->step))
        ms_fill_row(0, MS_PANEL, dh);
    if (s->step > 0)
        differentiate_cell(s, u, s->step - 1, dh);
    else
        put(a->dh, a->dtype, u.row * a->width + u.first, u, dh);
}

/* ---- Both ---- */

/* A product for each panel of units, and what is then done with each row of it. */
typedef struct pass {
    const sequence *sequence;
    const packed *right; /* NULL for no product */
    rows left;
    finisher *finish;
} pass;

static int64_t panel_floats(const packed *p) {
    return p->blocks * p->depth * MS_PANEL;
}

static units units_of(const ms_lstm_args *a, int64_t row, int64_t panel) {
    return (units){row, panel * MS_PANEL, ms_lesser(MS_PANEL, a->width - panel * MS_PANEL)};
}

/* Rows [first, end) of the panels [begin, stop). */
typedef struct block {
    int64_t first, end, begin, stop;
} block;

/* Asks for one gate's share of what a cell reads and writes, since hardware prefetchers miss the next row. */
static void fetch_gate(const sequence *s, units u, int64_t k) {
    const ms_lstm_args *a = s->args;
    int64_t step = s->gradient ? ms_greater(s->step - 1, 0) : s->step, at = at_step(s, u, step, 1);
    int64_t gate = at_step(s, u, step, GATES) + k * a->width;
    ms_fetch_run(a->activations, MS_F32, gate, u.count);
    ms_fetch_run(s->gradient ? a->dgates : a->gates, a->dtype, gate, u.count);
    if (k == 0)
        ms_fetch_run(s->gradient ? a->dy : a->y, a->dtype, at, u.count);
    if (k == 1)
        ms_fetch_run(a->cells, MS_F32, s->gradient && step > 0 ? at - a->width : at, u.count);
    if (k == 2 && !s->gradient && step + 1 < a->length)
        ms_fetch_run(a->previous, a->dtype, at + a->width, u.count);
}

/* A block's rows times the weights of its `turn`th panel, a gate at a time. Meanwhile its share of the block's cells
 * arrives, in the order of their rows, and so do the next panel's weights. */
static void multiply(const pass *p, block b, int64_t turn, bool downward, float *sums) {
    const sequence *s = p->sequence;
    const packed *right = p->right;
    int64_t width = s->args->width, count = b.end - b.first, panels = b.stop - b.begin;
    int64_t place = downward ? panels - 1 - turn : turn, pieces = right->blocks * right->depth / width;
    int64_t step = (int64_t)sizeof(float) * MS_PANEL / ms_divide_up(count, MS_TILE_ROWS);
    const float *weights = right->panels + (b.begin + place) * panel_floats(right);
    const char *coming = (const char *)(weights + (turn + 1 == panels ? 0 : downward ? -1 : 1) * panel_floats(right));
    for (int64_t row = 0, rows; row < count; row += rows) {
        rows = count - row == MS_TILE_ROWS + 2 ? 4 : ms_lesser(MS_TILE_ROWS, count - row); /* two rows run slowly */
        for (int64_t k = 0; k < pieces; k++, coming += width * step) {
            for (int64_t cell = turn * count + row; cell < turn * count + row + rows; cell++)
                fetch_gate(s, units_of(s->args, b.first + cell / panels, b.begin + cell % panels), k);
            float *out = sums + row * SUM_PITCH + (place * GATES + (s->gradient ? 0 : k)) * MS_PANEL;
            const float *left = p->left.data + (b.first + row) * p->left.pitch + (s->gradient ? k * width : 0);
            ms_cpu_multiply(&(ms_product){.rows = rows,
                                          .columns = MS_PANEL,
                                          .depth = width,
                                          .left = left,
                                          .left_row = p->left.pitch,
                                          .left_step = 1,
                                          .right = weights + k * width * MS_PANEL,
                                          .out = out,
                                          .addend = s->gradient && k > 0 ? out : NULL,
                                          .pitch = SUM_PITCH,
                                          .coming = coming,
                                          .coming_step = step});
        }
    }
}

static void run_block(const pass *p, block b, bool downward, float *sums) {
    const sequence *s = p->sequence;
    for (int64_t turn = 0; p->right && turn < b.stop - b.begin; turn++)
        multiply(p, b, turn, downward, sums);
    for (int64_t row = b.first; row < b.end; row++, sums += SUM_PITCH)
        for (int64_t panel = b.begin; panel < b.stop; panel++)
            p->finish(s, units_of(s->args, row, panel), sums + (panel - b.begin) * GATES * MS_PANEL);
}

static void run_panels(const void *context, ms_cpu_part part) {
    const pass *p = context;
    int64_t batch = p->sequence->args->batch, blocks = ms_divide_up(part.end - part.begin, BLOCK_PANELS);
    bool downward = p->sequence->step % 2; /* so that a step starts with the weights still in cache */
    for (int64_t i = 0; i < blocks; i++) {
        block b = {.begin = part.begin + (downward ? blocks - 1 - i : i) * BLOCK_PANELS};
        b.stop = ms_lesser(b.begin + BLOCK_PANELS, part.end);
        for (; b.first < batch; b.first = b.end) {
            b.end = ms_lesser(b.first + BLOCK_ROWS, batch);
            run_block(p, b, downward, part.scratch);
        }
    }
}

static void run_pass(ms_device *d, const sequence *s, const packed *right, rows left, finisher *finish) {
    int64_t cost = s->args->batch * (256 + (right ? right->blocks * right->depth : 0));
    ms_cpu_for(d, s->panels, cost, run_panels, &(pass){s, right, left, finish});
}

/* Forward multiplies by the transposes, and the gradient by the matrices as they are. */
static void pack_panels(const void *context, ms_cpu_part part) {
    const sequence *s = context;
    const ms_lstm_args *a = s->args;
    for (int64_t panel = part.begin; panel < part.end; panel++)
        for (int which = 0; which < (a->factors ? 2 : 1); which++) {
            const packed *p = which ? &s->projection : &s->weight;
            ms_matrix x = {.data = which ? a->projection : a->weight, .transposed = !s->gradient, .pitch = a->width};
            units u = units_of(a, 0, panel);
            for (int64_t k = 0; k < p->blocks; k++)
                ms_cpu_pack(&x, a->dtype, false, s->gradient ? u.first : (k * a->width + u.first) * a->width, p->depth,
                            u.count, p->panels + panel * panel_floats(p) + k * p->depth * MS_PANEL);
        }
}

static ms_status prepare(ms_device *d, const ms_lstm_args *a, bool gradient, sequence *s, ms_error *err) {
    int64_t depth = gradient ? GATES * a->width : a->width;
    int64_t pitch = ms_round_up(depth, MS_PANEL) + MS_PANEL; /* so that rows do not share cache sets */
    *s = (sequence){a, gradient, .panels = ms_divide_up(a->width, MS_PANEL),
                    .weight = {NULL, depth, gradient ? 1 : GATES}, .projection = {NULL, a->width, a->factors ? 1 : 0}};
    int64_t weights = s->panels * panel_floats(&s->weight), projections = s->panels * panel_floats(&s->projection);
    size_t bytes = (size_t)(weights + projections + 3 * a->batch * pitch) * sizeof(float);
    MS_TRY(ms_cpu_reserve(d, bytes, ms_lesser(a->batch, BLOCK_ROWS) * SUM_PITCH, err));
    s->weight.panels = ms_cpu_shared(d);
    s->projection.panels = s->weight.panels + weights;
    s->from = (rows){s->projection.panels + projections, pitch};
    s->to = (rows){s->from.data + a->batch * pitch, pitch};
    s->middle = (rows){s->to.data + a->batch * pitch, pitch};
    ms_cpu_for(d, s->panels, panel_floats(&s->weight), pack_panels, s);
    return MS_OK;
}

static void begin_step(sequence *s, int64_t step) {
    rows written = s->to;
    s->to = s->from;
    s->from = written;
    s->step = step;
}

ms_status MS_CPU_KERNEL(lstm)(ms_device *d, const ms_lstm_args *a, ms_error *err) {
    sequence s;
    if (a->batch == 0 || a->length == 0 || a->width == 0)
        return MS_OK;
    MS_TRY(prepare(d, a, false, &s, err));
    run_pass(d, &s, NULL, s.from, start_forward);
    for (int64_t step = 0; step < a->length; step++) {
        begin_step(&s, step);
        if (a->factors)
            run_pass(d, &s, &s.projection, s.from, finish_projection);
        run_pass(d, &s, &s.weight, a->factors ? s.middle : s.from, finish_cell);
    }
    return MS_OK;
}

ms_status MS_CPU_KERNEL(lstm_grad)(ms_device *d, const ms_lstm_args *a, ms_error *err) {
    sequence s;
    if (a->batch == 0 || a->length == 0 || a->width == 0)
        return MS_OK;
    MS_TRY(prepare(d, a, true, &s, err));
    s.step = a->length;
    run_pass(d, &s, NULL, s.from, start_gradient);
    for (int64_t step = a->length - 1; step >= 0; step--) {
        begin_step(&s, step);
        run_pass(d, &s, &s.weight, s.from, a->factors ? finish_dm : finish_dh);
        if (a->factors)
            run_pass(d, &s, &s.projection, s.middle, finish_dh);
    }
    return MS_OK;
}
