/* Keeps this rank's stages of the program, and adds what carries values between them.
 *
 * An op is pinned to the stage of its layer, or it floats: work on feeds alone, or forward work on parameters alone, is
 * repeated by each stage that reads it. Inside the loop, a pinned value is handed from each stage to its neighbour
 * until it reaches its last reader. Outside it, one that another rank needs is broadcast. */
#include "vm/passes/passes.h"

enum { NOWHERE = -1 };

typedef struct travel {
    int stage; /* NOWHERE if it floats */
    bool backward;
    int lowest, highest;  /* the stages that read it in the loop */
    bool shared;          /* outside the loop, another rank needs it */
    ms_value *everywhere; /* then, its broadcast copy */

    /* For the stage being built. */
    ms_part needed_by; /* the first part that reads it; MS_PARTS if none */
    ms_value *here;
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

/* A conversion is shared by readers on several stages, so an op may have to follow its input to another. */
static void pin(cutter *c, const ms_op *op, bool must) {
    int stage = ms_stage_of_layer(c->pipeline, op->source.layer);
    bool backward = op->source.role & MS_BACKWARD, pinned = must || op->out[0]->carry || ms_op_is(op, "accumulate");
    unsigned from = 0;
    for (int i = 0; i < op->n_in; i++)
        if (op->in[i]) {
            from |= op->in[i]->from;
            pinned |= travel_of(c, op->in[i])->stage != NOWHERE;
            backward |= travel_of(c, op->in[i])->stage != NOWHERE && travel_of(c, op->in[i])->backward;
        }
    pinned |= (from & MS_FROM_PARAMETER) && (backward || (from & MS_FROM_BATCH));
    for (int i = 0; i < op->n_in; i++) {
        const travel *in = op->in[i] && in_loop(op->in[i]) ? travel_of(c, op->in[i]) : NULL;
        if (in && in->stage != NOWHERE && (backward ? in->backward && in->stage < stage : in->stage > stage))
            stage = in->stage;
    }
    for (int i = 0; i < op->n_out; i++)
        *travel_of(c, op->out[i]) =
            (travel){.stage = pinned ? stage : NOWHERE, .backward = backward, .lowest = stage, .highest = stage};
    for (int i = 0; i < op->n_in && pinned; i++) {
        travel *in = op->in[i] ? travel_of(c, op->in[i]) : NULL;
        if (!in || in->stage == NOWHERE)
            continue;
        in->shared |= !in_loop(op->in[i]) && rank_of(c, in->stage) != rank_of(c, stage);
        in->lowest = stage < in->lowest ? stage : in->lowest;
        in->highest = stage > in->highest ? stage : in->highest;
    }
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

static void share(cutter *c, ms_value *value) {
    ms_builder *b = &c->l->b;
    travel *t = travel_of(c, value);
    if (!t->shared)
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
            share(c, op->out[0]);
        if (op->phase != phase)
            continue;
        for (int i = 0; i < op->n_in; i++)
            op->in[i] = outside(c, op->in[i]);
        if (stage == NOWHERE || rank_of(c, stage) == c->pipeline->rank)
            ms_push_op(&c->l->b, op);
        for (int i = 0; i < op->n_out; i++)
            share(c, op->out[i]);
    }
}

/* Whether a value crosses the cut after stage `cut`, towards the later stages or back. */
static bool crosses(const cutter *c, int id, int cut, bool back) {
    const travel *t = &c->values[id];
    if (t->stage == NOWHERE || !in_loop(c->l->b.program->values[id]))
        return false;
    return back ? t->lowest <= cut && cut < t->stage : t->stage <= cut && cut < t->highest;
}

static bool splits_backward(const ms_pipeline *pipeline, int stage) {
    for (int i = 0; i < pipeline->n_actions; i++)
        if (pipeline->actions[i].stage == stage && pipeline->actions[i].kind == MS_RUN_BACKWARD_INPUT)
            return true;
    return false;
}

/* Sorts the loop's ops into the parts of one stage. The input gradient is whatever the stage before is waiting for. */
static void find_parts(cutter *c, int stage) {
    ms_part rest = splits_backward(c->pipeline, stage) ? MS_PART_WEIGHT : MS_PART_INPUT;
    for (int id = 0; id < c->n_values; id++) {
        c->values[id].needed_by = crosses(c, id, stage - 1, true) ? MS_PART_INPUT : MS_PARTS;
        c->values[id].here = NULL;
    }
    for (int at = c->ops.count - 1; at >= 0; at--) {
        const ms_op *op = c->ops.at[at];
        const travel *t = travel_of(c, op->out[0]);
        ms_part part = t->stage != stage ? MS_PARTS : t->backward ? rest : MS_PART_FORWARD;
        for (int i = 0; i < op->n_out && (t->stage == stage || t->stage == NOWHERE); i++)
            part = travel_of(c, op->out[i])->needed_by < part ? travel_of(c, op->out[i])->needed_by : part;
        c->parts[at] = op->phase == MS_EACH_MICROBATCH ? part : MS_PARTS;
        for (int i = 0; i < op->n_in && c->parts[at] != MS_PARTS; i++)
            if (op->in[i] && part < travel_of(c, op->in[i])->needed_by)
                travel_of(c, op->in[i])->needed_by = part;
    }
}

static void receive(cutter *c, int stage, bool back) {
    ms_lowering *l = c->l;
    int cut = back ? stage : stage - 1;
    for (int id = 0; id < c->n_values && l->b.status == MS_OK; id++) {
        if (!crosses(c, id, cut, back))
            continue;
        const ms_value *value = l->b.program->values[id];
        ms_value *arrived = ms_new_value(l->b.program, &value->desc);
        if (!arrived)
            ms_builder_fail(&l->b, MS_ENOMEM, "out of memory");
        l->b.source = value->producer->source;
        ms_add_port(l, MS_PORT_INBOX, ms_crossing(cut, back), NULL, arrived);
        c->values[id].here = ms_emit_as(&l->b, "assign", MS_IN(arrived), NULL, value);
    }
}

static void dispatch(cutter *c, int stage, bool back) {
    ms_lowering *l = c->l;
    int cut = back ? stage - 1 : stage;
    for (int id = 0; id < c->n_values && l->b.status == MS_OK; id++)
        if (crosses(c, id, cut, back)) {
            ms_value *here = c->values[id].here;
            l->b.source = here->producer->source;
            ms_add_port(l, MS_PORT_OUTBOX, ms_crossing(cut, back), NULL,
                        ms_emit_as(&l->b, "assign", MS_IN(here), NULL, here));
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
        if (travel_of(c, op->out[i])->stage != NOWHERE) {
            copy->out[i] = op->out[i];
            copy->out[i]->producer = copy;
        }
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
    int stage =
        port->kind == MS_PORT_GRADIENT || port->kind == MS_PORT_STORE ? travel_of(c, port->value)->stage : NOWHERE;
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
    for (int i = 0; i < l->out->n_ports; i++)
        if (is_common_result(&l->out->ports[i]))
            travel_of(&c, l->out->ports[i].value)->shared = travel_of(&c, l->out->ports[i].value)->stage != NOWHERE;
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
