/* Writes ops out once for each chunk of their rows. Inputs are split first, results that others read are joined, and
 * sums over the rows are added up in fp32. They are ordinary ops, so later passes and a plan see all that runs.
 *
 * In a loop over microbatches a chunk takes a number of rows for each row of the batch, so a short microbatch
 * shortens all the chunks. */
#include "vm/passes/chunks.h"

typedef struct pieces {
    ms_value **of_chunk; /* NULL until it is split or made */
    ms_value *sum;       /* over the chunks so far */
    int readers;         /* among the ops that are cut */
    ms_op *accumulate;   /* the op that adds it to a parameter's gradient, if that is all that reads it */
    ms_port gradient;    /* that op's port */
} pieces;

typedef struct cutter {
    ms_order *o;
    ms_builder *b;
    const ms_chunking *chunking;
    pieces *values;   /* by id, for those that existed at the start */
    int64_t *units;   /* by chunk */
    int64_t per_unit; /* rows */
} cutter;

static bool share_rows(cutter *c) {
    const ms_chunking *k = c->chunking;
    const ms_value *sample = k->sample;
    int64_t left = 1;
    for (int d = 0; d <= ms_last_row_dim(sample, k->rows); d++)
        left *= d == sample->batch_dim ? sample->batch_unit : sample->desc.dims[d];
    int64_t grains = (left + k->grain - 1) / k->grain, most = (grains + k->count - 1) / k->count * k->grain;
    c->per_unit = sample->batch_dim >= 0 ? c->o->l->out->micro_rows : 1;
    c->units = MS_BUILD_NEW(c->b, int64_t, k->count);
    for (int chunk = 0; c->units && chunk < k->count; chunk++) {
        c->units[chunk] = left < most ? left : most;
        left -= c->units[chunk];
    }
    return c->units != NULL;
}

/* Makes `piece` a chunk of `value`. Its rows lie in one dimension, and it keeps the others, which attributes count. */
static void shape_piece(const cutter *c, ms_value *piece, const ms_value *value, int chunk) {
    int last = ms_last_row_dim(value, c->chunking->rows);
    ms_value shaped = *value;
    shaped.id = piece->id;
    shaped.producer = piece->producer;
    shaped.var = NULL;
    for (int d = 0; d <= last; d++) {
        shaped.desc.dims[d] = d == last ? c->units[chunk] * c->per_unit : 1;
        shaped.offset[d] = 0;
    }
    if (value->batch_dim >= 0) {
        shaped.batch_dim = last;
        shaped.batch_unit = c->units[chunk];
    }
    *piece = shaped;
}

static void split(cutter *c, ms_value *value) {
    ms_builder *b = c->b;
    int count = c->chunking->count;
    int64_t *sizes = MS_BUILD_NEW(b, int64_t, count);
    for (int chunk = 0; sizes && chunk < count; chunk++)
        sizes[chunk] = c->units[chunk] * c->per_unit;
    const ms_attr *attrs =
        MS_ATTRS(MS_INT("axis", ms_last_row_dim(value, c->chunking->rows)), MS_INTS("sizes", sizes, count));
    const ms_op_def *def = NULL;
    ms_op *op = NULL;
    if (b->status == MS_OK)
        b->status = ms_find_op(b->program->registry, "split_rows", &def, b->err);
    if (b->status == MS_OK)
        b->status = ms_make_op(b->program, def, &value, 1, NULL, count, attrs, &b->source, &op, b->err);
    if (b->status != MS_OK)
        return;
    op->phase = b->phase;
    op->segment = b->segment;
    for (int chunk = 0; chunk < count; chunk++)
        shape_piece(c, op->out[chunk], value, chunk);
    c->values[value->id].of_chunk = op->out;
    ms_push_op(b, op);
}

/* The producer of `made` makes `value` instead, which the ops after the chunks read. */
static void hand_back(const ms_value *made, ms_value *value) {
    if (made)
        ms_set_output(made->producer, 0, value);
}

static void join(cutter *c, ms_value *value) {
    const ms_attr *attrs = MS_ATTRS(MS_INTS("shape", value->desc.dims, value->desc.ndim));
    hand_back(ms_emit_as(c->b, "join_rows", c->values[value->id].of_chunk, c->chunking->count, attrs, value), value);
}

/* Each chunk adds to the optimizer's accumulator, as each microbatch does. */
static void add_to_gradient(cutter *c, const pieces *of, ms_value *term, bool is_last) {
    ms_op *op = is_last ? of->accumulate : ms_duplicate_op(c->b, of->accumulate);
    if (!op)
        return;
    op->in[0] = term;
    op->segment = c->b->segment;
    ms_push_op(c->b, op);
    if (!is_last)
        ms_add_port(c->o->l, MS_PORT_GRADIENT, of->gradient.index, of->gradient.var, op->out[0]);
}

static void add_to_sum(cutter *c, ms_value *value, ms_value *term, bool is_last) {
    pieces *of = &c->values[value->id];
    ms_dtype dtype = value->desc.dtype;
    if (!of->sum) {
        of->sum = term;
        return;
    }
    of->sum = ms_emit_as(c->b, "add", MS_IN(of->sum, term), NULL, value);
    if (of->sum && ms_is_16_bit(dtype))
        of->sum->desc.dtype = MS_F32;
    if (is_last && ms_is_16_bit(dtype))
        of->sum = ms_emit_as(c->b, "cast", MS_IN(of->sum), MS_ATTRS(MS_INT("dtype", dtype)), value);
    if (is_last)
        hand_back(of->sum, value);
}

static void collect(cutter *c, ms_value *value, ms_op *copy, int output, bool by_rows, int chunk) {
    pieces *of = &c->values[value->id];
    ms_value *made = copy->out[output];
    bool is_last = chunk == c->chunking->count - 1, is_read_later = c->o->readers[value->id] > of->readers;
    if (by_rows) {
        if (!of->of_chunk && !(of->of_chunk = MS_BUILD_NEW(c->b, ms_value *, c->chunking->count)))
            return;
        shape_piece(c, made, value, chunk);
        of->of_chunk[chunk] = made;
        if (is_last && is_read_later) /* at once, so that a collective on it runs beside the last weight gradient */
            join(c, value);
    } else if (is_read_later) {
        if (ms_is_16_bit(made->desc.dtype) && ms_can_accumulate(copy, output, MS_F32))
            made->desc.dtype = MS_F32;
        if (of->accumulate)
            add_to_gradient(c, of, made, is_last);
        else
            add_to_sum(c, value, made, is_last);
    }
}

static void push_chunk(cutter *c, const ms_op *op, ms_operands by_rows, int chunk) {
    c->b->source = op->source;
    ms_op *copy = ms_duplicate_op(c->b, op);
    if (!copy)
        return;
    for (int i = 0; i < op->n_in; i++)
        if (by_rows & MS_BIT(i))
            copy->in[i] = c->values[op->in[i]->id].of_chunk[chunk];
    ms_push_op(c->b, copy);
    for (int i = 0; i < op->n_out; i++)
        collect(c, op->out[i], copy, i, by_rows & MS_BIT(op->n_in + i), chunk);
}

static bool is_cut(const cutter *c, const ms_value *value) {
    int at = c->o->made_at[value->id];
    return at >= c->chunking->begin && at < c->chunking->end;
}

static void take_accumulations(cutter *c) {
    const ms_lowered *out = c->o->l->out;
    for (const ms_port *port = out->ports; port < out->ports + out->n_ports; port++) {
        ms_op *op = port->kind == MS_PORT_GRADIENT ? port->value->producer : NULL;
        if (!op || !ms_op_is(op, "accumulate") || !is_cut(c, op->in[0]) || c->o->readers[op->in[0]->id] != 1)
            continue;
        const ms_op *producer = op->in[0]->producer;
        ms_operands by_rows = c->chunking->by_rows[c->o->made_at[op->in[0]->id] - c->chunking->begin];
        for (int i = 0; i < producer->n_out; i++)
            if (producer->out[i] == op->in[0] && !(by_rows & MS_BIT(producer->n_in + i)) &&
                producer->phase == op->phase) {
                c->values[op->in[0]->id] = (pieces){.accumulate = op, .gradient = *port};
                ms_set_op(c->o, c->o->made_at[op->out[0]->id], NULL);
            }
    }
}

static void split_inputs(cutter *c, const ms_op *op, ms_operands by_rows) {
    c->b->source = op->source;
    for (int i = 0; i < op->n_in; i++) {
        if (!(by_rows & MS_BIT(i)))
            continue;
        pieces *of = &c->values[op->in[i]->id];
        of->readers++;
        if (!is_cut(c, op->in[i]) && !of->of_chunk)
            split(c, op->in[i]);
    }
}

void ms_push_chunks(ms_order *o, const ms_chunking *chunking) {
    ms_builder *b = &o->l->b;
    cutter c = {.o = o, .b = b, .chunking = chunking, .values = MS_BUILD_NEW(b, pieces, b->program->n_values)};
    if (!c.values || !share_rows(&c))
        return;
    ms_op *const *ops = o->ops.at + chunking->begin;
    int n_ops = chunking->end - chunking->begin;
    b->phase = ops[0]->phase;
    b->segment = ops[0]->segment;
    take_accumulations(&c);
    for (int i = 0; i < n_ops; i++)
        split_inputs(&c, ops[i], chunking->by_rows[i]);
    for (int chunk = 0; chunk < chunking->count; chunk++)
        for (int i = 0; i < n_ops && b->status == MS_OK; i++)
            push_chunk(&c, ops[i], chunking->by_rows[i], chunk);
}
