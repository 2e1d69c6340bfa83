/* Convolution and its transpose. Both gather: an item is a block of the result's positions in some of its channels.
 * The positions of a transpose that are a stride apart, a phase, are a convolution with some of the taps. */
#include "kernels/cpu/conv_product.h"
#include "kernels/cpu/conv_stage.h"
#include "kernels/cpu/table.h"

enum {
    MOST_CHANNELS = 128,
    MOST_POSITIONS = 768,
    LEAST_POSITIONS = 48,
    MOST_FLOATS = 48 * 1024, /* of an item's sums, which stay in the second cache */
};

typedef struct job {
    ms_conv_args a;
    bool transposed;
    bool winograd; /* then `a` has one tap across, and its terms give two phases */
    const void *source;
    const float *weight;                               /* with Winograd, one for each term */
    int64_t in, out;                                   /* a group's channels in the source and the result */
    int64_t sizes[MS_CONV_AXES], phases[MS_CONV_AXES]; /* of the result */
    ms_conv_axis widest[MS_CONV_AXES];                 /* as many taps as any phase has */
    ms_conv_cut cut;                                   /* of a phase */
    int64_t groups, channels, channel_blocks; /* of an item, which has all of a group's channels if it has several */
    int64_t depth, pitch;                     /* the most steps of a product; between an item's rows of sums */
} job;

/* A convolution whose x is the source, and whose tap t is the weight's first + t * step. */
typedef struct phase {
    ms_conv_axis axes[MS_CONV_AXES];
    int64_t index[MS_CONV_AXES], first[MS_CONV_AXES], step[MS_CONV_AXES];
} phase;

/* The result's position index + q * stride meets y's q + (index + low - tap * dilation) / stride, if that divides. */
static void set_phase(const job *j, int axis, int64_t index, phase *p) {
    const ms_conv_axis *a = &j->a.axes[axis];
    ms_conv_axis *own = &p->axes[axis];
    *own = j->widest[axis];
    p->index[axis] = index;
    p->first[axis] = 0;
    p->step[axis] = 1;
    if (!j->transposed || (j->winograd && axis == MS_ACROSS))
        return;
    own->taps = 0;
    for (int64_t tap = a->taps - 1; tap >= 0; tap--) {
        int64_t distance = index + a->low - tap * a->dilation;
        if (distance % a->stride != 0)
            continue;
        if (own->taps == 0) {
            p->first[axis] = tap;
            own->low = -distance / a->stride;
        } else if (own->taps == 1) {
            p->step[axis] = tap - p->first[axis];
            own->dilation = own->low + distance / a->stride;
        }
        own->taps++;
    }
}

static int64_t terms_of(const job *j) {
    return j->winograd ? MS_TERMS : 1;
}

/* How many sums an item keeps for each channel and position. */
static int64_t sums_of(const job *j) {
    return j->winograd ? MS_TERMS : j->phases[MS_ACROSS];
}

static int64_t weights_of(const job *j) {
    return j->a.groups * j->a.out * j->a.in * ms_taps_of(j->a.axes);
}

static int64_t weight_tap(const job *j, const phase *p, int64_t tap) {
    int64_t at = 0, unit = 1;
    for (int axis = MS_ACROSS; axis >= 0; axis--) {
        at += (p->first[axis] + tap % p->axes[axis].taps * p->step[axis]) * unit;
        tap /= p->axes[axis].taps;
        unit *= j->a.axes[axis].taps;
    }
    return at;
}

typedef struct item {
    int64_t index;
    ms_conv_block block;
    int64_t group, groups, first, channels; /* the last counts those of all its groups */
    float *sums;                            /* [sums_of, channels, pitch] */
    float *row;                             /* a row of the block with its phases in turn */
    float *starts;                          /* [2, channels]: the bias, and zeros */
    ms_conv_step *steps;
    float *stage;
} item;

static void find_item(const job *j, int64_t index, item *it) {
    it->index = index;
    int64_t bundles = ms_divide_up(j->a.groups, j->groups);
    it->block = ms_cpu_conv_block(&j->cut, index / j->channel_blocks / bundles);
    it->group = index / j->channel_blocks % bundles * j->groups;
    it->groups = ms_lesser(j->groups, j->a.groups - it->group);
    it->first = index % j->channel_blocks * j->channels;
    it->channels = ms_lesser(j->channels, it->groups * j->out - it->first);
}

static int64_t items_of(const job *j) {
    return j->cut.blocks * ms_divide_up(j->a.groups, j->groups) * j->channel_blocks;
}

/* What follows a stage: the channels from `next`, or else the result and the first stage of the next item. */
static ms_lookahead look_ahead(const job *j, const item *it, const phase *p, int64_t next, int64_t staged) {
    ms_lookahead ahead = {0};
    item coming = *it;
    if (it->groups > 1) /* too little arithmetic to hide anything */
        return ahead;
    if (next >= j->in) {
        if (p->index[MS_DEEP] + p->index[MS_DOWN] + p->index[MS_ACROSS] > 0 || it->index + 1 == items_of(j))
            return ahead;
        ms_conv_axis axes[MS_CONV_AXES];
        for (int i = 0; i < MS_CONV_AXES; i++)
            axes[i] = (ms_conv_axis){j->sizes[i], p->axes[i].y, j->phases[i], j->phases[i], 1, 0, false};
        ms_cpu_look_at_block(&ahead, axes, j->a.groups * j->out * ms_plane_of_x(axes), it->block, j->a.result.data,
                             j->a.result.dtype, it->group * j->out + it->first, it->channels);
        find_item(j, it->index + 1, &coming);
        next = 0;
    }
    ms_cpu_look_at_block(&ahead, p->axes, j->a.groups * j->in * ms_plane_of_x(p->axes), coming.block, j->source,
                         j->a.dtype, coming.group * j->in + next, ms_lesser(staged, j->in - next));
    ms_spread_over(&ahead, terms_of(j) * ms_tiles_of(it->channels, ms_positions_in(it->block.size)));
    return ahead;
}

static void sum_phase(const job *j, const item *it, const phase *p, float *sums) {
    int64_t taps = ms_taps_of(p->axes), all_taps = ms_taps_of(j->a.axes), filter = j->a.in * all_taps;
    int64_t in = taps > 0 ? j->in : 0, staged = ms_staged_channels(in, taps, j->winograd), terms = terms_of(j);
    int64_t weight_in = j->transposed ? filter : all_taps, weight_out = j->transposed ? all_taps : filter;
    ms_stage stage =
        ms_cpu_plan_stage(p->axes, j->a.groups * j->in * ms_plane_of_x(p->axes), &j->cut, it->block, it->stage);
    stage.winograd = j->winograd;
    for (int64_t tap = 0; tap < taps; tap += terms) {
        int64_t shift, copy = ms_copy_of_tap(p->axes, stage.shifts, tap, &shift), left = weight_tap(j, p, tap);
        for (int64_t i = 0; i < staged; i++)
            it->steps[(i * taps + tap) / terms] =
                (ms_conv_step){i * weight_in + left, (i * stage.copies + copy) * stage.pitch + shift * stage.shift};
    }
    ms_conv_product product = {.rows = it->channels / it->groups,
                               .columns = ms_positions_in(it->block.size),
                               .steps = it->steps,
                               .left_row = weight_out,
                               .pitch = j->pitch};
    for (int64_t i = 0, stages = ms_greater(1, ms_divide_up(in, staged)); i < it->groups * stages; i++) {
        int64_t group = it->group + i / stages, row = i / stages * j->out, first = i % stages * staged;
        const float *weight = j->weight + group * j->a.out * filter + it->first * weight_out;
        int64_t count = ms_lesser(staged, in - first);
        ms_cpu_stage(&stage, j->source, j->a.dtype, group * j->in + first, count);
        ms_lookahead ahead = look_ahead(j, it, p, first + staged, staged);
        product.ahead = &ahead;
        product.depth = count * taps / terms;
        for (int64_t term = 0; term < terms; term++) {
            bool takes_bias = !j->winograd || term == 1; /* which both neighbours add */
            product.left = weight + term * weights_of(j) + first * weight_in;
            product.right = stage.data + term * stage.pitch;
            product.start = first > 0 ? NULL : it->starts + row + (takes_bias ? 0 : j->channels);
            product.out = sums + (term * j->channels + row) * j->pitch;
            ms_cpu_multiply_steps(&product);
        }
    }
    for (int64_t c = 0; j->winograd && c < it->channels; c++)
        ms_y_of_sums(sums + c * j->pitch, j->channels * j->pitch, product.columns);
}

/* May read and write on to the end of a vector of each phase. */
static void interleave(const float *sums, int64_t apart, int64_t phases, int64_t count, float *row) {
#if MS_LANES == 16 && defined(__AVX512F__)
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
    for (; phases == 2 && count > 0; count -= MS_LANES, sums += MS_LANES, row += MS_PANEL) {
        ms_store(row, _mm512_permutex2var_ps(ms_load(sums), low, ms_load(sums + apart)));
        ms_store(row + MS_LANES, _mm512_permutex2var_ps(ms_load(sums), high, ms_load(sums + apart)));
    }
#endif
    if (phases == 2) {
#pragma omp simd
        for (int64_t i = 0; i < count; i++) {
            row[2 * i] = sums[i];
            row[2 * i + 1] = sums[apart + i];
        }
        return;
    }
    for (int64_t i = 0; i < count; i++)
        for (int64_t k = 0; k < phases; k++)
            row[i * phases + k] = sums[k * apart + i];
}

/* The last positions of a phase may lie beyond the result. */
static void emit_sheet(const job *j, const item *it, const phase *p, int64_t i) {
    const ms_accumulator *result = &j->a.result;
    const int64_t *sizes = j->sizes, *phases = j->phases;
    ms_conv_extent first = it->block.first, size = it->block.size;
    int64_t sheet = first.sheets + i, planes = p->axes[MS_DEEP].y;
    int64_t plane = sheet % planes * phases[MS_DEEP] + p->index[MS_DEEP], column = first.columns * phases[MS_ACROSS];
    int64_t top = first.rows * phases[MS_DOWN] + p->index[MS_DOWN];
    int64_t rows = ms_lesser(size.rows, ms_divide_up(sizes[MS_DOWN] - top, phases[MS_DOWN]));
    int64_t count = ms_lesser(size.columns * phases[MS_ACROSS], sizes[MS_ACROSS] - column);
    int64_t channel = (sheet / planes * j->a.groups + it->group) * j->out + it->first;
    for (int64_t c = 0; plane < sizes[MS_DEEP] && c < it->channels; c++) {
        int64_t at = (((channel + c) * sizes[MS_DEEP] + plane) * sizes[MS_DOWN] + top) * sizes[MS_ACROSS] + column;
        for (int64_t r = 0; r < rows; r++, at += phases[MS_DOWN] * sizes[MS_ACROSS]) {
            float *row = it->sums + c * j->pitch + (r * size.sheets + i) * size.columns;
            if (phases[MS_ACROSS] > 1) {
                interleave(row, j->channels * j->pitch, phases[MS_ACROSS], size.columns, it->row);
                row = it->row;
            }
            if (result->dtype == MS_F32 && !result->addend)
                ms_copy_run(row, count, (float *)result->data + at);
            else
                ms_cpu_emit(result, at, count, row);
        }
    }
}

/* Where an item's arrays start in its scratch memory, after the sums. */
typedef struct layout {
    int64_t row, starts, steps, stage;
} layout;

static layout layout_of(const job *j) {
    int64_t row = sums_of(j) * j->channels * j->pitch;
    int64_t starts = row + ms_odd_pitch(j->phases[MS_ACROSS] * ms_round_up(j->cut.most.columns, MS_LANES));
    int64_t steps = starts + ms_odd_pitch(2 * j->channels);
    int64_t stage = steps + ms_odd_pitch(j->depth * (int64_t)(sizeof(ms_conv_step) / sizeof(float)));
    return (layout){row, starts, steps, stage};
}

static void run_item(const void *context, ms_cpu_part part) {
    const job *j = context;
    const layout at = layout_of(j);
    item it = {.sums = part.scratch,
               .row = part.scratch + at.row,
               .starts = part.scratch + at.starts,
               .steps = (ms_conv_step *)(void *)(part.scratch + at.steps),
               .stage = part.scratch + at.stage};
    find_item(j, part.begin, &it);
    ms_fill_row(0, 2 * j->channels, it.starts);
    if (j->a.bias)
        ms_cpu_widen(j->a.bias, j->a.dtype, it.group * j->out + it.first, it.channels, it.starts);

    phase p;
    for (int64_t outer = 0; outer < j->phases[MS_DEEP] * j->phases[MS_DOWN]; outer++) {
        set_phase(j, MS_DEEP, outer / j->phases[MS_DOWN], &p);
        set_phase(j, MS_DOWN, outer % j->phases[MS_DOWN], &p);
        for (int64_t across = 0; across < sums_of(j) / terms_of(j); across++) {
            set_phase(j, MS_ACROSS, across, &p);
            sum_phase(j, &it, &p, it.sums + across * j->channels * j->pitch);
        }
        for (int64_t sheet = 0; sheet < it.block.size.sheets; sheet++)
            emit_sheet(j, &it, &p, sheet);
    }
}

/* The bits depend only on how the source's channels are cut, so the items may follow the thread count. */
static void cut_items(const ms_device *d, job *j) {
    const ms_conv_axis *axes = j->widest;
    const ms_conv_extent whole = {j->a.batch * axes[MS_DEEP].y, axes[MS_DOWN].y, axes[MS_ACROSS].y};
    j->depth = ms_greater(ms_stage_depth(j->winograd), ms_taps_of(axes));
    int64_t channels = MOST_CHANNELS, threads = ms_cpu_parts(d, INT32_MAX, INT16_MAX);
    j->groups = ms_piece_of(j->a.groups, MS_BUNDLED_CHANNELS / j->out);
    int64_t sums = ms_lesser(j->groups * j->out, channels) * sums_of(j);
    int64_t positions = ms_lesser(MOST_POSITIONS, MOST_FLOATS / ms_greater(1, ms_greater(sums, j->depth / 4)));
    for (;;) {
        j->cut = ms_cpu_cut_conv(whole, ms_greater(positions, LEAST_POSITIONS));
        j->channels = ms_lesser(j->out, ms_round_up(ms_piece_of(j->out, channels), 8));
        j->channel_blocks = ms_divide_up(j->out, j->channels);
        j->channels *= j->groups;
        int64_t items = items_of(j);
        if (items % threads == 0 || items >= 4 * threads)
            break;
        if (positions >= 2 * channels && positions >= 2 * (int64_t)LEAST_POSITIONS)
            positions /= 2;
        else if (channels > MS_BUNDLED_CHANNELS)
            channels /= 2;
        else
            break;
    }
    j->pitch = ms_odd_pitch(ms_positions_in(j->cut.most));
}

static job job_of(const ms_conv_args *a, bool transposed) {
    job j = {.a = ms_cpu_join_axes(a),
             .transposed = transposed,
             .source = transposed ? a->y : a->x,
             .in = transposed ? a->out : a->in,
             .out = transposed ? a->in : a->out};
    for (int i = 0; i < MS_CONV_AXES; i++) {
        const ms_conv_axis *axis = &j.a.axes[i];
        j.sizes[i] = transposed ? axis->x : axis->y;
        j.phases[i] = transposed ? ms_lesser(axis->stride, axis->x) : 1;
        j.widest[i] = *axis;
        if (transposed)
            j.widest[i] =
                (ms_conv_axis){axis->y, ms_divide_up(axis->x, axis->stride), axis->taps, 1, 1, 0, axis->circular};
    }
    j.winograd = ms_suits_winograd(&j.a, j.sizes[MS_ACROSS]);
    if (j.winograd) {
        ms_conv_axis *across = &j.a.axes[MS_ACROSS];
        j.widest[MS_ACROSS].low = transposed ? 2 - across->low : across->low;
        j.widest[MS_ACROSS] = ms_winograd_axis(j.widest[MS_ACROSS]);
        j.phases[MS_ACROSS] = 2;
        across->taps = 1;
    }
    return j;
}

static void convert_weight(const void *context, ms_cpu_part part) {
    enum { PIECE = 256 };
    const job *j = context;
    float *weight = (float *)j->weight, buffer[3 * PIECE];
    if (!j->winograd)
        ms_cpu_widen(j->a.weight, j->a.dtype, part.begin, part.end - part.begin, weight + part.begin);
    for (int64_t i = part.begin; j->winograd && i < part.end; i += PIECE) {
        int64_t count = ms_lesser(PIECE, part.end - i);
        const float *taps = ms_cpu_read(j->a.weight, j->a.dtype, 3 * i, 3 * count, buffer);
        ms_terms_of_weight(taps, count, j->transposed, weight + i, weights_of(j));
    }
}

/* The shared memory starts with `shared` floats for the caller, and each thread has at least `own`. */
static ms_status prepare(ms_device *d, job *j, int64_t shared, int64_t own, ms_error *err) {
    cut_items(d, j);
    int64_t converted = j->a.dtype == MS_F32 && !j->winograd ? 0 : terms_of(j) * weights_of(j);
    own = ms_greater(own, layout_of(j).stage + ms_cpu_stage_scratch(j->widest, j->cut.most, j->depth));
    MS_TRY(ms_cpu_reserve(d, (size_t)(shared + converted) * sizeof(float), own, err));
    j->weight = converted ? (float *)ms_cpu_shared(d) + shared : j->a.weight;
    if (converted)
        ms_cpu_for(d, weights_of(j), terms_of(j), convert_weight, j);
    return MS_OK;
}

static void run(ms_device *d, const job *j) {
    int64_t cost = ms_positions_in(j->cut.most) * j->channels * (j->in * ms_taps_of(j->a.axes) / MS_PANEL + 1);
    ms_cpu_each(d, items_of(j), cost, run_item, j);
}

static ms_status gather(ms_device *d, const ms_conv_args *a, bool transposed, ms_error *err) {
    job j = job_of(a, transposed);
    MS_TRY(prepare(d, &j, 0, 0, err));
    run(d, &j);
    return MS_OK;
}

ms_status MS_CPU_KERNEL(conv)(ms_device *d, const ms_conv_args *a, ms_error *err) {
    return a->batch * a->groups * a->out == 0 ? MS_OK : gather(d, a, false, err);
}

/* A circular transpose wraps y if that has x's period. Otherwise it computes all that the taps reach, and wraps it. */
typedef struct wrapping {
    const ms_conv_args *a;
    ms_conv_args unwrapped;
} wrapping;

static int64_t wrapped(const wrapping *w, int axis, int64_t at) {
    const ms_conv_axis *a = &w->a->axes[axis];
    return ((at + w->unwrapped.axes[axis].low - a->low) % a->x + a->x) % a->x;
}

static void wrap_planes(const void *context, ms_cpu_part part) {
    const wrapping *w = context;
    const ms_conv_axis *from = w->unwrapped.axes, *to = w->a->axes;
    const float *x = (const float *)w->unwrapped.result.data + part.begin * ms_plane_of_x(from);
    int64_t size = ms_plane_of_x(to), width = to[MS_ACROSS].x, channels = w->a->groups * w->a->in;
    for (int64_t plane = part.begin; plane < part.end; plane++) {
        ms_fill_row(w->a->bias ? ms_load_float(w->a->bias, w->a->dtype, plane % channels) : 0, size, part.scratch);
        for (int64_t r = 0; r < from[MS_DEEP].x * from[MS_DOWN].x; r++) {
            int64_t row = wrapped(w, MS_DEEP, r / from[MS_DOWN].x) * to[MS_DOWN].x;
            row += wrapped(w, MS_DOWN, r % from[MS_DOWN].x);
            for (int64_t done = 0, count; done < from[MS_ACROSS].x; done += count, x += count) {
                int64_t column = wrapped(w, MS_ACROSS, done);
                count = ms_lesser(from[MS_ACROSS].x - done, width - column);
                ms_add_row(x, count, part.scratch + row * width + column);
            }
        }
        ms_cpu_emit(&w->a->result, plane * size, size, part.scratch);
    }
}

ms_status MS_CPU_KERNEL(conv_transpose)(ms_device *d, const ms_conv_args *a, ms_error *err) {
    int64_t planes = a->batch * a->groups * a->in;
    if (planes == 0)
        return MS_OK;
    wrapping w = {a, *a};
    bool wraps = false;
    for (ms_conv_axis *axis = w.unwrapped.axes; axis < w.unwrapped.axes + MS_CONV_AXES; axis++)
        if (axis->circular && axis->x != axis->y * axis->stride) {
            axis->x = (axis->y - 1) * axis->stride + (axis->taps - 1) * axis->dilation + 1;
            axis->low = 0;
            axis->circular = false;
            wraps = true;
        }
    if (!wraps)
        return gather(d, a, true, err);
    w.unwrapped.bias = NULL;
    job j = job_of(&w.unwrapped, true);
    MS_TRY(prepare(d, &j, planes * ms_plane_of_x(w.unwrapped.axes), ms_plane_of_x(a->axes), err));
    j.a.result = w.unwrapped.result = (ms_accumulator){ms_cpu_shared(d), NULL, MS_F32};
    run(d, &j);
    ms_cpu_for(d, planes, ms_plane_of_x(a->axes), wrap_planes, &w);
    return MS_OK;
}
