/* An LSTM. Its weights are packed once for all steps. In a step, threads share out panels of units, so that each keeps
 * reading the same weights, and a panel's cells are finished while its product is in cache. */
#include "kernels/formulas/lstm.h"
#include "kernels/cpu/product.h"
#include "kernels/cpu/table.h"

enum { GATES = 4, SUM_PITCH = GATES * MS_PANEL };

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

/* A whole panel of fp32 is copied without a call. The rest of a short one is zeros. */
MS_FORMULA void get(const void *data, ms_dtype dtype, int64_t at, units u, float *to) {
    if (dtype == MS_F32 && u.count == MS_PANEL) {
        memcpy(to, (const float *)data + at, MS_PANEL * sizeof *to);
        return;
    }
    ms_cpu_widen(data, dtype, at, u.count, to);
    ms_fill_row(0, MS_PANEL - u.count, to + u.count);
}

MS_FORMULA void put(void *data, ms_dtype dtype, int64_t at, units u, const float *from) {
    if (dtype == MS_F32 && u.count == MS_PANEL)
        memcpy((float *)data + at, from, MS_PANEL * sizeof *from);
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

static units units_of(const ms_lstm_args *a, int64_t panel) {
    return (units){0, panel * MS_PANEL, ms_lesser(MS_PANEL, a->width - panel * MS_PANEL)};
}

/* A step's rows lie a whole sequence apart, which processors do not foresee. */
static void fetch_cell(const sequence *s, units u) {
    const ms_lstm_args *a = s->args;
    int64_t step = s->gradient ? ms_greater(s->step - 1, 0) : s->step, at = at_step(s, u, step, 1);
    for (int64_t k = 0; k < GATES; k++) {
        int64_t gate = at_step(s, u, step, GATES) + k * a->width;
        ms_fetch_run(a->activations, MS_F32, gate, u.count);
        ms_fetch_run(s->gradient ? a->dgates : a->gates, a->dtype, gate, u.count);
    }
    ms_fetch_run(s->gradient ? a->dy : a->y, a->dtype, at, u.count);
    ms_fetch_run(a->cells, MS_F32, s->gradient && step > 0 ? at - a->width : at, u.count);
}

/* One tile of rows times a panel's weights. Each such tile fetches its share of the `next` panel's. */
static void multiply(const pass *p, int64_t panel, int64_t next, int64_t first, float *sums) {
    const packed *right = p->right;
    int64_t batch = p->sequence->args->batch;
    int64_t step = (int64_t)sizeof(float) * MS_PANEL / ms_divide_up(batch, MS_TILE_ROWS);
    const char *coming = (const char *)(right->panels + next * panel_floats(right));
    ms_cpu_multiply(&(ms_product){.rows = ms_lesser(MS_TILE_ROWS, batch - first),
                                  .columns = right->blocks * MS_PANEL,
                                  .depth = right->depth,
                                  .left = p->left.data + first * p->left.pitch,
                                  .left_row = p->left.pitch,
                                  .left_step = 1,
                                  .right = right->panels + panel * panel_floats(right),
                                  .right_panel = right->depth * MS_PANEL,
                                  .out = sums,
                                  .pitch = SUM_PITCH,
                                  .coming = coming + first / MS_TILE_ROWS * right->blocks * right->depth * step,
                                  .coming_step = step});
}

static void run_panels(const void *context, ms_cpu_part part) {
    const pass *p = context;
    const ms_lstm_args *a = p->sequence->args;
    int64_t direction = p->sequence->step % 2 ? -1 : 1; /* so that a step starts with the weights still in cache */
    for (int64_t left = part.end - part.begin; left > 0; left--) {
        int64_t panel = direction > 0 ? part.end - left : part.begin + left - 1;
        units u = units_of(a, panel);
        for (int64_t first = 0; first < a->batch; first += MS_TILE_ROWS) {
            int64_t end = ms_lesser(first + MS_TILE_ROWS, a->batch);
            for (u.row = first; u.row < end; u.row++)
                fetch_cell(p->sequence, u);
            if (p->right)
                multiply(p, panel, left > 1 ? panel + direction : panel, first, part.scratch);
            for (u.row = first; u.row < end; u.row++)
                p->finish(p->sequence, u, part.scratch + (u.row - first) * SUM_PITCH);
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
            units u = units_of(a, panel);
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
    MS_TRY(ms_cpu_reserve(d, bytes, (int64_t)MS_TILE_ROWS * SUM_PITCH, err));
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
