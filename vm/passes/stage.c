/* Keeps this rank's stages of the program, and adds what carries values between them.
 *
 * An op is pinned to the stage of its layer, or it floats: work on feeds alone, or forward work on parameters alone, is
 * repeated by each stage that reads it. Inside the loop, a pinned value is handed from each stage to its neighbour
 * until it reaches its last reader. Outside it, one that another rank needs is broadcast.
 *
 * Where the ranks along the sharing axis all have a value, each sends a share of it, and the receivers gather it. */
#include "vm/passes/passes.h"

enum { NOWHERE = -1 };

typedef struct travel {
    int stage; /* NOWHERE if it floats */
    bool backward;
    int lowest, highest;  /* the stages that read it in the loop */
    bool broadcast;       /* outside the loop, another rank needs it */
    ms_value *everywhere; /* then, its broadcast copy */

    /* For the stage being built. */
    ms_part needed_by; /* the first part that reads it; MS_PARTS if none */
    bool read;         /* by one of its ops, and not only handed on */
    ms_value *here;
    ms_value *share; /* this rank's, if the value came in shares */
} travel;

typedef struct cutter {
    ms_lowering *l;
    const ms_pipeline *pipeline;
    ms_op_list ops;
    travel *values; /* by id, for those that existed at the start */
    int n_values;
    ms_part *parts; /* by op, for the stage being built; MS_PARTS leaves it out */
} cutter;

static travel *travel_of(const cutter *c, const ms_value *value) {
    return &c->values[value->id];
}

static bool in_loop(const ms_value *value) {
    return value->producer && value->producer->phase == MS_EACH_MICROBATCH && !value->carry;
}

static int rank_of(const cutter *c, int stage) {
    return c->pipeline->stage_rank[stage];
}

/* NULL for an input that is absent or floats. */
static travel *pinned_input(const cutter *c, const ms_op *op, int i) {
    if (!op->in[i] || travel_of(c, op->in[i])->stage == NOWHERE)
        return NULL;
    return travel_of(c, op->in[i]);
}

/* An op belongs to backward if it is a gradient's, or reads what backward has made on some stage. */
static bool runs_backward(const cutter *c, const ms_op *op) {
    for (int i = 0; i < op->n_in; i++)
        if (pinned_input(c, op, i) && pinned_input(c, op, i)->backward)
            return true;
    return op->source.role & MS_BACKWARD;
}

/* A sum over the microbatches is kept in one place. */
static bool keeps_sum(const ms_op *op) {
    return op->out[0]->carry || ms_op_is(op, "accumulate");
}

/* Any stage can repeat work on feeds alone, or forward work on parameters alone. */
static bool can_float(const cutter *c, const ms_op *op, bool backward) {
    unsigned from = 0;
    for (int i = 0; i < op->n_in; i++) {
        if (pinned_input(c, op, i))
            return false;
        if (op->in[i])
            from |= op->in[i]->from;
    }
    if (!(from & MS_FROM_PARAMETER))
        return true;
    return !backward && !(from & MS_FROM_BATCH);
}

/* Its layer's stage, unless an input is made further along its own pass. That happens because readers on several
 * stages share one conversion. */
static int stage_for(const cutter *c, const ms_op *op, bool backward) {
    int stage = ms_stage_of_layer(c->pipeline, op->source.layer);
    for (int i = 0; i < op->n_in; i++) {
        const travel *in = pinned_input(c, op, i);
        if (!in || !in_loop(op->in[i]))
            continue;
        if (backward && in->backward && in->stage < stage)
            stage = in->stage;
        if (!backward && in->stage > stage)
            stage = in->stage;
    }
    return stage;
}

/* The pinned inputs of an op have to reach its stage. */
static void request_inputs(cutter *c, const ms_op *op, int stage) {
    for (int i = 0; i < op->n_in; i++) {
        travel *in = pinned_input(c, op, i);
        if (!in)
            continue;
        if (!in_loop(op->in[i]) && rank_of(c, in->stage) != rank_of(c, stage))
            in->broadcast = true;
        if (stage < in->lowest)
            in->lowest = stage;
        if (stage > in->highest)
            in->highest = stage;
    }
}

static void pin(cutter *c, const ms_op *op, bool is_result) {
    bool backward = runs_backward(c, op);
    if (!is_result && !keeps_sum(op) && can_float(c, op, backward))
        return;
    int stage = stage_for(c, op, backward);
    for (int i = 0; i < op->n_out; i++)
        *travel_of(c, op->out[i]) = (travel){.stage = stage, .backward = backward, .lowest = stage, .highest = stage};
    request_inputs(c, op, stage);
}

static bool is_common_result(const ms_port *port) {
    return port->kind == MS_PORT_FETCH || port->kind == MS_PORT_SCORED;
}

/* A result that floats but needs a parameter is taken from one stage, which is sure to hold that. */
static int pin_results(ms_lowering *l) {
    int first = l->b.program->n_ops;
    l->b.phase = MS_AFTER;
    for (int i = 0; i < l->out->n_ports; i++) {
        ms_port *port = &l->out->ports[i];
        if (!is_common_result(port) || port->value->from != MS_FROM_PARAMETER)
            continue;
        l->b.source = port->source;
        ms_value *copy = ms_emit_as(&l->b, "assign", MS_IN(port->value), NULL, port->value);
        port->value = copy ? copy : port->value;
    }
    return first;
}

/* What stands for a value from outside the loop on this rank. */
static ms_value *outside(const cutter *c, ms_value *value) {
    return value && travel_of(c, value)->everywhere ? travel_of(c, value)->everywhere : value;
}

static void broadcast(cutter *c, ms_value *value) {
    ms_builder *b = &c->l->b;
    travel *t = travel_of(c, value);
    if (!t->broadcast)
        return;
    int root = rank_of(c, t->stage);
    b->source = value->producer->source;
    ms_value *own = root == c->pipeline->rank ? value : ms_emit_as(b, "fill_constant", MS_NO_INPUTS, NULL, value);
    t->everywhere =
        ms_emit_as(b, "broadcast", MS_IN(own), MS_ATTRS(MS_INT("ring_id", MS_RING_PP), MS_INT("root", root)), value);
}

static void keep_phase(cutter *c, ms_phase phase) {
    c->l->b.phase = phase;
    c->l->b.segment = 0;
    for (int at = 0; at < c->ops.count; at++) {
        ms_op *op = c->ops.at[at];
        int stage = travel_of(c, op->out[0])->stage;
        if (phase == MS_AFTER && op->out[0]->carry)
            broadcast(c, op->out[0]);
        if (op->phase != phase)
            continue;
        for (int i = 0; i < op->n_in; i++)
            op->in[i] = outside(c, op->in[i]);
        if (stage == NOWHERE || rank_of(c, stage) == c->pipeline->rank)
            ms_push_op(&c->l->b, op);
        for (int i = 0; i < op->n_out; i++)
            broadcast(c, op->out[i]);
    }
}

/* Whether a value crosses the cut after stage `cut`, towards the later stages or back. */
static bool crosses(const cutter *c, int id, int cut, bool back) {
    const travel *t = &c->values[id];
    if (t->stage == NOWHERE)
        return false;
    bool spans = back ? t->lowest <= cut && cut < t->stage : t->stage <= cut && cut < t->highest;
    return spans && in_loop(c->l->b.program->values[id]);
}

static bool splits_backward(const ms_pipeline *pipeline, int stage) {
    for (int i = 0; i < pipeline->n_actions; i++)
        if (pipeline->actions[i].stage == stage && pipeline->actions[i].kind == MS_RUN_BACKWARD_INPUT)
            return true;
    return false;
}

/* The first part of `stage` that needs an op, or MS_PARTS. `rest` takes the backward ops that nothing waits for. */
static ms_part part_for(const cutter *c, const ms_op *op, int stage, ms_part rest) {
    const travel *t = travel_of(c, op->out[0]);
    if (op->phase != MS_EACH_MICROBATCH || (t->stage != stage && t->stage != NOWHERE))
        return MS_PARTS;
    ms_part part = MS_PARTS;
    if (t->stage == stage)
        part = t->backward ? rest : MS_PART_FORWARD;
    for (int i = 0; i < op->n_out; i++)
        if (travel_of(c, op->out[i])->needed_by < part)
            part = travel_of(c, op->out[i])->needed_by;
    return part;
}

/* Sorts the loop's ops into the parts of one stage. The input gradient is whatever the stage before is waiting for. */
static void find_parts(cutter *c, int stage) {
    ms_part rest = splits_backward(c->pipeline, stage) ? MS_PART_WEIGHT : MS_PART_INPUT;
    for (int id = 0; id < c->n_values; id++) {
        travel *t = &c->values[id];
        t->needed_by = crosses(c, id, stage - 1, true) ? MS_PART_INPUT : MS_PARTS;
        t->read = false;
        t->here = t->share = NULL;
    }
    for (int at = c->ops.count - 1; at >= 0; at--) {
        const ms_op *op = c->ops.at[at];
        ms_part part = c->parts[at] = part_for(c, op, stage, rest);
        for (int i = 0; i < op->n_in && part != MS_PARTS; i++) {
            if (!op->in[i])
                continue;
            travel *in = travel_of(c, op->in[i]);
            in->read = true;
            if (part < in->needed_by)
                in->needed_by = part;
        }
    }
}

static bool is_split_along(const ms_value *value, int dim) {
    for (int axis = 0; axis < MS_COUNT(value->placement); axis++)
        if (ms_splits_dim(value->placement[axis], dim))
            return true;
    return false;
}

/* How a value is placed on the sharing axis while it crosses a cut. One that is replicated is split along the free
 * dimension that makes the largest share the smallest. Of equal ones the first is best, since it needs no packing. */
static ms_placement in_transit(const cutter *c, const ms_value *value, int cut) {
    ms_placement best = value->placement[c->pipeline->sharing_axis];
    if (best.kind != MS_REPLICATED || rank_of(c, cut) == rank_of(c, cut + 1))
        return best;
    double smallest = 1;
    for (int dim = 0; dim < value->desc.ndim; dim++) {
        int64_t extent = value->desc.dims[dim];
        if (extent == 0 || is_split_along(value, dim))
            continue;
        double largest_share = (double)ms_first_unit(extent, c->pipeline->sharers, 1) / (double)extent;
        if (largest_share < smallest) {
            smallest = largest_share;
            best = (ms_placement){.kind = MS_SPLIT, .dim = dim, .parts = extent};
        }
    }
    return best;
}

static bool travels_in_shares(const cutter *c, const ms_value *value, int cut) {
    return in_transit(c, value, cut).kind != value->placement[c->pipeline->sharing_axis].kind;
}

/* Emits `type` of x, whose result is `value` as it crosses the cut. */
static ms_value *emit_in_transit(cutter *c, const char *type, ms_value *x, const ms_value *value, int cut) {
    ms_value *out = ms_emit_as(&c->l->b, type, MS_IN(x), NULL, value);
    if (out)
        out->placement[c->pipeline->sharing_axis] = in_transit(c, value, cut);
    return out;
}

/* Shares that only pass through a stage are not gathered there. */
static bool needs_whole(const cutter *c, const ms_value *value, int stage, bool back) {
    int next_cut = back ? stage - 1 : stage;
    return travel_of(c, value)->read ||
           (crosses(c, value->id, next_cut, back) && !travels_in_shares(c, value, next_cut));
}

static void receive(cutter *c, int stage, bool back) {
    ms_lowering *l = c->l;
    int cut = back ? stage : stage - 1;
    for (int id = 0; id < c->n_values && l->b.status == MS_OK; id++) {
        if (!crosses(c, id, cut, back))
            continue;
        const ms_value *value = l->b.program->values[id];
        if (value->tally) /* its counts are on the other stage */
            ms_builder_fail(&l->b, MS_ELAYOUT,
                            "a pipeline stage would end inside a mixture of experts; put ms.layer around all of it");
        ms_value *arrived = ms_new_value(l->b.program, &value->desc);
        if (!arrived)
            ms_builder_fail(&l->b, MS_ENOMEM, "out of memory");
        l->b.source = value->producer->source;
        ms_add_port(l, MS_PORT_INBOX, ms_crossing(cut, back), NULL, arrived);
        travel *t = &c->values[id];
        t->here = emit_in_transit(c, "assign", arrived, value, cut);
        if (!travels_in_shares(c, value, cut))
            continue;
        t->share = t->here;
        if (needs_whole(c, value, stage, back))
            t->here = ms_emit_as(&l->b, "place", MS_IN(t->share), NULL, value);
    }
}

static void dispatch(cutter *c, int stage, bool back) {
    ms_lowering *l = c->l;
    int cut = back ? stage - 1 : stage;
    for (int id = 0; id < c->n_values && l->b.status == MS_OK; id++) {
        if (!crosses(c, id, cut, back))
            continue;
        const ms_value *value = l->b.program->values[id];
        const travel *t = &c->values[id];
        l->b.source = t->here->producer->source;
        ms_value *leaving;
        if (!travels_in_shares(c, value, cut))
            leaving = emit_in_transit(c, "assign", t->here, value, cut);
        else if (t->share)
            leaving = emit_in_transit(c, "assign", t->share, value, cut);
        else
            leaving = emit_in_transit(c, "place", t->here, value, cut);
        ms_add_port(l, MS_PORT_OUTBOX, ms_crossing(cut, back), NULL, leaving);
    }
}

/* The original stays as it is, since later stages read the list again; but a pinned op's copy takes over its outputs,
 * which ports and the ops after the loop refer to. */
static void keep_op(cutter *c, const ms_op *op) {
    ms_builder *b = &c->l->b;
    ms_op *copy = ms_duplicate_op(b, op);
    if (!copy)
        return;
    copy->segment = b->segment;
    for (int i = 0; i < op->n_in; i++)
        copy->in[i] = op->in[i] && in_loop(op->in[i]) ? travel_of(c, op->in[i])->here : outside(c, op->in[i]);
    for (int i = 0; i < op->n_out; i++) {
        if (travel_of(c, op->out[i])->stage != NOWHERE)
            ms_set_output(copy, i, op->out[i]);
        travel_of(c, op->out[i])->here = copy->out[i];
    }
    ms_push_op(b, copy);
}

static void keep_stage(cutter *c, int stage) {
    ms_builder *b = &c->l->b;
    find_parts(c, stage);
    b->phase = MS_EACH_MICROBATCH;
    for (ms_part part = MS_PART_FORWARD; part < MS_PARTS; part++) {
        b->segment = ms_segment_of(stage, part);
        if (part != MS_PART_WEIGHT)
            receive(c, stage, part == MS_PART_INPUT);
        for (int at = 0; at < c->ops.count && b->status == MS_OK; at++)
            if (c->parts[at] == part)
                keep_op(c, c->ops.at[at]);
        if (part != MS_PART_WEIGHT)
            dispatch(c, stage, part == MS_PART_INPUT);
    }
}

/* Removes the ports that `unwanted` picks. */
static void drop_ports(ms_lowered *out, bool (*unwanted)(const ms_port *, const void *), const void *context) {
    int kept = 0;
    for (int i = 0; i < out->n_ports; i++)
        if (!unwanted(&out->ports[i], context))
            out->ports[kept++] = out->ports[i];
    out->n_ports = kept;
}

static bool is_kept_elsewhere(const ms_port *port, const void *context) {
    const cutter *c = context;
    if (port->kind != MS_PORT_GRADIENT && port->kind != MS_PORT_STORE)
        return false;
    int stage = travel_of(c, port->value)->stage;
    return stage != NOWHERE && rank_of(c, stage) != c->pipeline->rank;
}

static bool is_unread_parameter(const ms_port *port, const void *readers) {
    return port->kind == MS_PORT_LOAD && !((const int *)readers)[port->value->id];
}

void ms_pass_stage(ms_lowering *l) {
    int first_result = pin_results(l);
    cutter c = {.l = l, .pipeline = l->layout->pipeline, .n_values = l->b.program->n_values};
    c.ops = ms_take_ops(l->b.program);
    c.values = MS_BUILD_NEW(&l->b, travel, c.n_values);
    c.parts = MS_BUILD_NEW(&l->b, ms_part, c.ops.count);
    if (!c.values || !c.parts)
        return;
    for (int id = 0; id < c.n_values; id++)
        c.values[id].stage = NOWHERE;
    for (int at = 0; at < c.ops.count; at++)
        pin(&c, c.ops.at[at], at >= first_result);
    for (int i = 0; i < l->out->n_ports; i++) {
        travel *t = travel_of(&c, l->out->ports[i].value);
        if (is_common_result(&l->out->ports[i]) && t->stage != NOWHERE)
            t->broadcast = true;
    }
    drop_ports(l->out, is_kept_elsewhere, &c);

    keep_phase(&c, MS_BEFORE);
    for (int stage = 0; stage < c.pipeline->n_stages; stage++)
        if (rank_of(&c, stage) == c.pipeline->rank)
            keep_stage(&c, stage);
    keep_phase(&c, MS_AFTER);
    for (int i = 0; i < l->out->n_ports; i++)
        if (is_common_result(&l->out->ports[i]))
            l->out->ports[i].value = outside(&c, l->out->ports[i].value);

    ms_pass_prune(l, NULL);
    const int *readers = ms_count_readers(l);
    if (readers)
        drop_ports(l->out, is_unread_parameter, readers);
}

void ms_pass_pack_boxes(ms_lowering *l) {
    ms_lowered *out = l->out;
    const ms_program *p = l->b.program;
    int crossings = ms_crossing(l->layout->pipeline->n_stages, false);
    size_t *received = MS_BUILD_NEW(&l->b, size_t, crossings), *sent = MS_BUILD_NEW(&l->b, size_t, crossings);
    const ms_value **unpacked = MS_BUILD_NEW(&l->b, const ms_value *, p->n_values);
    if (!received || !sent || !unpacked)
        return;
    for (int at = 0; at < p->n_ops; at++)
        if (ms_op_is(p->ops[at], "assign"))
            unpacked[p->ops[at]->in[0]->id] = p->ops[at]->out[0];
    for (int i = 0; i < out->n_ports; i++) {
        ms_port *port = &out->ports[i];
        if (port->kind != MS_PORT_INBOX && port->kind != MS_PORT_OUTBOX)
            continue;
        if (port->kind == MS_PORT_INBOX) { /* it has the slice of the microbatch that its reader has */
            int id = port->value->id;
            *port->value = *unpacked[id];
            port->value->id = id;
            port->value->producer = NULL;
        }
        size_t *used = &(port->kind == MS_PORT_INBOX ? received : sent)[port->index];
        port->offset = *used;
        *used += ms_aligned(ms_desc_bytes(&port->value->desc));
    }
    for (int i = 0; i < crossings; i++)
        sent[i] = sent[i] ? sent[i] : received[i];
    out->box_bytes = sent;
}
