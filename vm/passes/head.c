/* Keeps a head's logits from ever being whole. From a loss it finds the ops that make or read the logits or their
 * gradient, brings them together, and has them run on one chunk of the rows after another.
 *
 * The gradient of a mean does not depend on the loss, so each chunk usually goes forward and backward at once. Where it
 * does depend on other rows' losses, backward computes each chunk's logits again. */
#include "vm/passes/chunks.h"

/* Each chunk reads the weight twice, and reads and writes its fp32 gradient. A GPU's 16-bit products hide that from
 * about 2,000 rows on, which is 512 MiB of 128,256 classes. Those in fp32 are slower, and need fewer. */
enum { BYTES_IN_16_BITS = 512 << 20, BYTES_IN_FP32 = 128 << 20 };
enum { MOST_CHUNKS = 256, LARGEST_GRAIN = 128 /* a product's tile */ };

typedef struct head {
    ms_order o;
    const ms_value *logits;
    int64_t rows;         /* logical */
    bool *wide;           /* by value id: the logits, their gradient, or something of their size on the way */
    bool *is_hindered;    /* by a pipeline's cuts, where one stage might have run it in chunks */
    ms_operands *members; /* by place in the order: the operands by rows of each op that touches those; else 0 */
} head;

/* ---- Sizes, on the rank that has most ---- */

static int64_t divide_up(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

static int64_t most_batch_rows(const ms_lowering *l, const ms_value *value) {
    const ms_layout *layout = l->layout;
    int64_t most = 1;
    for (int r = 0; r < ms_batch_ranks(l->mesh); r++)
        if (layout->first_row[r + 1] - layout->first_row[r] > most)
            most = layout->first_row[r + 1] - layout->first_row[r];
    bool is_limited = value->batch_dim >= 0 && layout->micro_batch_size > 0 && layout->micro_batch_size < most;
    return is_limited ? layout->micro_batch_size : most;
}

/* Of the dimensions from <= d < to together. */
static int64_t most_elements(const ms_lowering *l, const ms_value *value, int from, int to) {
    int64_t elements = 1;
    int order[MS_MAX_AXES] = {0};
    ms_nesting_order(value->placement, l->mesh->count, order);
    for (int d = from; d < to; d++) {
        int64_t extent = value->whole[d];
        for (int at = 0; at < l->mesh->count && extent > 0; at++) {
            int axis = order[at];
            ms_placement p = value->placement[axis];
            if (!ms_splits_dim(p, d))
                continue;
            int64_t unit = value->whole[d] / p.parts;
            extent =
                unit * (p.by_rows ? most_batch_rows(l, value) : divide_up(extent / unit, l->mesh->axes[axis].size));
        }
        elements *= extent;
    }
    return elements;
}

static int64_t most_bytes(const ms_lowering *l, const ms_value *value) {
    return most_elements(l, value, 0, value->desc.ndim) * (int64_t)ms_dtype_size(value->desc.dtype);
}

/* How many microbatches a pipeline has between this op's forward and its backward. */
static int most_in_flight(const ms_lowering *l, const ms_op *op) {
    return l->out->pipeline ? ms_frame_count(l->out->pipeline, op->segment / MS_PARTS) : 1;
}

static bool is_product(const ms_op *op) {
    return op->def->flops != NULL;
}

static int64_t bound_of(const head *h) {
    if (h->o.l->logit_bytes)
        return h->o.l->logit_bytes;
    for (int at = 0; at < h->o.ops.count; at++)
        if (h->members[at] && is_product(h->o.ops.at[at]) && ms_is_16_bit(h->o.ops.at[at]->in[0]->desc.dtype))
            return BYTES_IN_16_BITS;
    return BYTES_IN_FP32;
}

static ms_chunking choose_chunks(const head *h) {
    const ms_lowering *l = h->o.l;
    const ms_value *logits = h->logits;
    int64_t rows = most_elements(l, logits, 0, ms_last_row_dim(logits, h->rows) + 1);
    int64_t units = logits->batch_dim >= 0 ? rows / most_batch_rows(l, logits) : rows;
    int64_t most = bound_of(h) / divide_up(most_bytes(l, logits), units), grain = 1;
    while (grain < LARGEST_GRAIN && 16 * grain <= most)
        grain *= 2;
    int64_t count = most >= units ? 1 : divide_up(units, most > grain ? most / grain * grain : grain);
    return (ms_chunking){
        .sample = logits, .rows = h->rows, .count = count < MOST_CHUNKS ? (int)count : MOST_CHUNKS, .grain = grain};
}

/* ---- Finding the ops ---- */

static int64_t logical_elements(const ms_value *value) {
    const ms_desc whole = ms_whole_desc(value);
    return ms_numel(&whole);
}

/* Takes the op in if it touches a wide value. False if it cannot go by rows. */
static bool take_in(head *h, int at, bool *grew) {
    const ms_op *op = h->o.ops.at[at];
    int count = op->n_in + op->n_out, known = 0;
    while (known < count && !(ms_slot_value(op, known) && h->wide[ms_slot_value(op, known)->id]))
        known++;
    if (known == count)
        return true;
    h->members[at] = ms_operands_by_rows(h->o.l, op, known, h->rows);
    for (int i = 0; i < count && h->members[at] && !is_product(op); i++)
        if ((h->members[at] & MS_BIT(i)) && logical_elements(ms_slot_value(op, i)) >= logical_elements(h->logits))
            h->wide[ms_slot_value(op, i)->id] = true;
    *grew = true;
    return h->members[at] != 0;
}

/* False if the logits have to be whole for some op, or are fed or fetched. */
static bool find_members(head *h) {
    h->wide[h->logits->id] = true;
    for (bool grew = true; grew;) {
        grew = false;
        for (int at = 0; at < h->o.ops.count; at++)
            if (!h->members[at] && !take_in(h, at, &grew))
                return false;
    }
    const ms_lowered *out = h->o.l->out;
    for (int i = 0; i < out->n_ports; i++)
        if (h->wide[out->ports[i].value->id]) {
            *h->is_hindered = out->ports[i].kind == MS_PORT_INBOX || out->ports[i].kind == MS_PORT_OUTBOX;
            return false;
        }
    return true;
}

/* ---- Bringing them together ---- */

enum { BEFORE, MEMBER, FOLLOWER, AFTER }; /* turns */

/* The ops from the first member on, with a turn for each. */
typedef struct gathering {
    int begin, end;
    ms_operands *by_rows; /* by place in the order, like `turns` */
    int *turns;
    int segment; /* where the members run */
} gathering;

static bool is_backward(const ms_op *op) {
    return op->source.role & MS_BACKWARD;
}

/* Whether a member makes this value row by row. */
static bool comes_by_rows(const head *h, const gathering *g, const ms_value *value) {
    int at = h->o.made_at[value->id];
    return at >= 0 && (g->by_rows[at] & MS_BIT(value->producer->n_in + ms_output_index(value)));
}

/* An op on a path between two members becomes one. Each must read the others' results row by row. */
static bool admit(const head *h, gathering *g, int at) {
    const ms_op *op = h->o.ops.at[at];
    for (int i = 0; i < op->n_in; i++) {
        int from = op->in[i] ? h->o.made_at[op->in[i]->id] : -1;
        if (from < 0 || !g->by_rows[from])
            continue;
        if (!comes_by_rows(h, g, op->in[i]))
            return false;
        if (!g->by_rows[at])
            g->by_rows[at] = ms_operands_by_rows(h->o.l, op, i, h->rows);
        if (!ms_in_mask(g->by_rows[at], i))
            return false;
    }
    return true;
}

static bool reads_any(const head *h, const ms_op *op, const bool *marked) {
    for (int i = 0; i < op->n_in; i++)
        if (op->in[i] && h->o.made_at[op->in[i]->id] >= 0 && marked[h->o.made_at[op->in[i]->id]])
            return true;
    return false;
}

/* A weight's gradient is not kept for a later part: what leads from it to the accumulator comes along. */
static bool follows_sum(const head *h, const gathering *g, const ms_op *op) {
    int from = op->n_in == 1 ? h->o.made_at[op->in[0]->id] : -1;
    if (from < g->begin || op->segment <= g->segment || op->segment / MS_PARTS != g->segment / MS_PARTS)
        return false;
    return g->turns[from] == FOLLOWER || (g->turns[from] == MEMBER && !comes_by_rows(h, g, op->in[0]));
}

static int segment_for(const gathering *g, int at, const ms_op *op) {
    bool stays =
        (g->turns[at] == BEFORE && op->segment < g->segment) || (g->turns[at] == AFTER && op->segment > g->segment);
    return stays ? op->segment : g->segment;
}

/* A box between stages is only there during its own part. */
static bool can_change_parts(const head *h, const gathering *g) {
    const ms_lowered *out = h->o.l->out;
    for (int at = g->begin; at < g->end; at++) {
        const ms_op *op = h->o.ops.at[at];
        if (op->phase != h->o.ops.at[g->begin]->phase || op->segment / MS_PARTS != g->segment / MS_PARTS)
            return false;
        if (segment_for(g, at, op) == op->segment)
            continue;
        for (const ms_port *port = out->ports; port < out->ports + out->n_ports; port++)
            if ((port->kind == MS_PORT_INBOX && op->n_in && op->in[0] == port->value) ||
                (port->kind == MS_PORT_OUTBOX && port->value->producer == op))
                return false;
    }
    return true;
}

typedef enum direction { FORWARD_OPS = 1, BACKWARD_OPS = 2, BOTH = FORWARD_OPS | BACKWARD_OPS } direction;

/* Works out how those members could run side by side, where the first backward one is. A pipeline then keeps the
 * head's input for backward, and not its logits. */
static bool find_gathering(const head *h, direction taken, gathering *g) {
    const ms_order *o = &h->o;
    ms_builder *b = &o->l->b;
    int count = o->ops.count, pivot = -1;
    bool *needed = MS_BUILD_NEW(b, bool, count), *dependent = MS_BUILD_NEW(b, bool, count);
    *g = (gathering){count, 0, MS_BUILD_NEW(b, ms_operands, count), MS_BUILD_NEW(b, int, count), 0};
    if (b->status != MS_OK)
        return false;
    for (int at = count - 1; at >= 0; at--) {
        if (!h->members[at] || !(taken & (is_backward(o->ops.at[at]) ? BACKWARD_OPS : FORWARD_OPS)))
            continue;
        g->by_rows[at] = h->members[at];
        needed[at] = true;
        g->begin = at;
        g->end = g->end ? g->end : at + 1;
        pivot = is_backward(o->ops.at[at]) ? at : pivot;
    }
    if (!g->end)
        return false;
    pivot = pivot < 0 ? g->begin : pivot;
    g->segment = o->ops.at[pivot]->segment;
    ms_mark_needed(o, g->begin, g->end, needed + g->begin);
    for (int at = g->begin; at < count; at++) {
        dependent[at] = g->by_rows[at] || reads_any(h, o->ops.at[at], dependent);
        if (dependent[at] && needed[at]) {
            g->turns[at] = MEMBER;
            if (!admit(h, g, at))
                return false;
        } else if (follows_sum(h, g, o->ops.at[at])) {
            g->turns[at] = FOLLOWER;
            g->end = at < g->end ? g->end : at + 1;
        } else {
            g->turns[at] = needed[at] || (at < pivot && !dependent[at]) ? BEFORE : AFTER;
        }
    }
    bool can = can_change_parts(h, g);
    *h->is_hindered |= !can && o->l->out->pipeline;
    return can;
}

/* Brings the members together, and notes where they then are. */
static void gather(head *h, const gathering *g, ms_chunking *chunking) {
    ms_operands *by_rows = MS_BUILD_NEW(&h->o.l->b, ms_operands, g->end - g->begin);
    int before = 0, members = 0;
    for (int at = g->begin; by_rows && at < g->end; at++) {
        h->o.ops.at[at]->segment = segment_for(g, at, h->o.ops.at[at]);
        before += g->turns[at] == BEFORE;
        if (g->turns[at] == MEMBER)
            by_rows[members++] = g->by_rows[at];
    }
    ms_sort_ops(&h->o, g->begin, g->end, g->turns + g->begin);
    chunking->by_rows = by_rows;
    chunking->begin = g->begin + before;
    chunking->end = chunking->begin + members;
}

/* ---- One copy of what backward gathers again ---- */

/* Whether both come from one value by the same steps. */
static bool are_twins(const ms_value *a, const ms_value *b) {
    for (; a != b; a = a->producer->in[0], b = b->producer->in[0]) {
        const ms_op *x = a->producer, *y = b->producer;
        if (!x || !y || x->def != y->def || x->n_in != 1 || y->n_in != 1 || x->n_out != 1 || y->n_out != 1 ||
            x->phase != y->phase || a->desc.dtype != b->desc.dtype || !ms_same_attrs(x, y))
            return false;
        for (int axis = 0; axis < MS_MAX_AXES; axis++)
            if (!ms_same_placement(a->placement[axis], b->placement[axis]))
                return false;
    }
    return true;
}

/* Pruning would leave a collective alone. */
static void release(ms_order *o, const ms_value *value) {
    for (; --o->readers[value->id] == 0; value = value->producer->in[0])
        ms_set_op(o, o->made_at[value->id], NULL);
}

/* A sharded weight, or a sequence that tp splits, is gathered for each direction. The later copy serves both. */
static void share_copies(ms_order *o, const ms_chunking *k) {
    for (int at = k->begin; at < k->end; at++)
        for (ms_value **in = o->ops.at[at]->in; in < o->ops.at[at]->in + o->ops.at[at]->n_in; in++)
            for (int other = k->begin; *in && other < k->end; other++)
                for (int i = 0; i < o->ops.at[other]->n_in; i++) {
                    ms_value *twin = o->ops.at[other]->in[i];
                    if (!twin || o->made_at[twin->id] >= k->begin || o->made_at[twin->id] <= o->made_at[(*in)->id] ||
                        !are_twins(*in, twin))
                        continue;
                    o->readers[twin->id]++;
                    release(o, *in);
                    *in = twin;
                }
}

/* ---- Computing the logits again ---- */

static void read_copies(const head *h, ms_op *op, ms_value *const *copies) {
    for (int i = 0; i < op->n_in; i++)
        if (op->in[i] && h->wide[op->in[i]->id] && copies[op->in[i]->id])
            op->in[i] = copies[op->in[i]->id];
}

/* Pushes the ops, with a second copy of the forward wide values that backward reads just before `pivot`. */
static void push_with_copies(head *h, int pivot) {
    const ms_order *o = &h->o;
    ms_builder *b = &o->l->b;
    bool *wanted = MS_BUILD_NEW(b, bool, o->ops.count);
    ms_value **copies = MS_BUILD_NEW(b, ms_value *, b->program->n_values);
    if (!wanted || !copies)
        return;
    for (int at = o->ops.count - 1; at >= 0; at--) {
        const ms_op *op = o->ops.at[at];
        for (int i = 0; i < op->n_in && (wanted[at] || is_backward(op)); i++)
            if (op->in[i] && h->wide[op->in[i]->id] && !is_backward(op->in[i]->producer))
                wanted[o->made_at[op->in[i]->id]] = true;
    }
    ms_push_ops(o, 0, pivot);
    for (int at = 0; at < pivot; at++) {
        ms_op *copy = wanted[at] ? ms_duplicate_op(b, o->ops.at[at]) : NULL;
        if (!copy)
            continue;
        copy->source.role = MS_BACKWARD;
        copy->segment = o->ops.at[pivot]->segment;
        read_copies(h, copy, copies);
        for (int i = 0; i < copy->n_out; i++)
            copies[o->ops.at[at]->out[i]->id] = copy->out[i];
        ms_push_op(b, copy);
    }
    for (int at = pivot; at < o->ops.count; at++)
        if (is_backward(o->ops.at[at]))
            read_copies(h, o->ops.at[at], copies);
    ms_push_ops(o, pivot, o->ops.count);
}

/* Where backward's members begin, if each direction could run in chunks by itself; else -1. */
static int find_parting(const head *h) {
    gathering forward, backward;
    bool scores = false;
    for (int at = 0; at < h->o.ops.count; at++)
        scores |= h->members[at] && is_backward(h->o.ops.at[at]) && (h->o.ops.at[at]->def->flags & MS_OP_SCORES);
    if (!scores || !find_gathering(h, FORWARD_OPS, &forward) || !find_gathering(h, BACKWARD_OPS, &backward))
        return -1;
    bool is_apart = forward.end <= backward.begin &&
                    h->o.ops.at[forward.begin]->phase == h->o.ops.at[backward.begin]->phase &&
                    forward.segment / MS_PARTS == backward.segment / MS_PARTS;
    return is_apart ? backward.begin : -1;
}

/* ---- The pass ---- */

static void push_in_chunks(head *h, const gathering *g, ms_chunking chunking) {
    gather(h, g, &chunking);
    share_copies(&h->o, &chunking);
    ms_push_ops(&h->o, 0, chunking.begin);
    if (chunking.count > 1)
        ms_push_chunks(&h->o, &chunking);
    else
        ms_push_ops(&h->o, chunking.begin, chunking.end);
    ms_push_ops(&h->o, chunking.end, h->o.ops.count);
}

/* Returns whether it only gave backward logits of its own, which leaves forward's still to be cut. */
static bool cut_head(ms_lowering *l, const ms_op *loss) {
    const ms_value *logits = loss->in[0];
    bool is_hindered = false;
    head h = {.logits = logits,
              .is_hindered = &is_hindered,
              .rows = 1,
              .wide = MS_BUILD_NEW(&l->b, bool, l->b.program->n_values),
              .members = MS_BUILD_NEW(&l->b, ms_operands, l->b.program->n_ops)};
    for (int d = 0; d < logits->desc.ndim - 1; d++)
        h.rows *= logits->whole[d];
    if (!h.wide || !h.members || !ms_open_order(l, &h.o))
        return false;
    bool is_there = h.o.made_at[logits->id] >= 0; /* else it went into chunks with an earlier loss */
    if (is_there && h.rows > 1 && find_members(&h) && most_bytes(l, logits) > bound_of(&h) / most_in_flight(l, loss)) {
        ms_chunking chunking = choose_chunks(&h);
        gathering g;
        if (find_gathering(&h, BOTH, &g)) {
            push_in_chunks(&h, &g, chunking);
            return false;
        }
        int parting = chunking.count > 1 ? find_parting(&h) : -1;
        if (parting >= 0) {
            push_with_copies(&h, parting);
            return true;
        }
    }
    if (is_hindered && ms_is_reproducible(l) && most_bytes(l, logits) > bound_of(&h)) {
        ms_builder_fail(&l->b, MS_ELAYOUT,
                        "this pipeline cannot run the head in chunks, as one stage does, so the run "
                        "would not be reproducible; raise logit_bytes, or move the last ms.layer");
        ms_blame(loss, l->b.err);
    }
    ms_push_ops(&h.o, 0, h.o.ops.count);
    return false;
}

/* Outside the loop, a pipeline's ranks meet in collectives from different lists of ops, so none may move. */
static bool may_be_large(const ms_lowering *l, const ms_op *op) {
    if (!(op->def->flags & MS_OP_SCORES) || (l->out->pipeline && op->phase != MS_EACH_MICROBATCH))
        return false;
    return most_bytes(l, op->in[0]) > (l->logit_bytes ? l->logit_bytes : BYTES_IN_FP32) / most_in_flight(l, op);
}

void ms_pass_head(ms_lowering *l) {
    const ms_program *p = l->b.program;
    const ms_op **losses = MS_BUILD_NEW(&l->b, const ms_op *, p->n_ops);
    int count = 0;
    for (int at = 0; losses && at < p->n_ops; at++)
        if (may_be_large(l, p->ops[at]))
            losses[count++] = p->ops[at];
    for (int i = 0; i < count; i++)
        if (cut_head(l, losses[i]))
            cut_head(l, losses[i]);
}
