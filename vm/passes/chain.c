/* Runs element-wise ops of one shape as a chain: one pass over memory, which stores only what other ops read. Each step
 * rounds as its op would have, so results do not depend on what is fused.
 *
 * A group of such ops is open until something outside it reads one of its results. An open group moves down to each op
 * that joins it. A closed one stays where it is, so an op that joins it moves up. */
#include "vm/passes/fusion.h"

#include <stdio.h>
#include <string.h>

typedef struct group {
    int at; /* where it runs. Until the end, one of its members stands for it there */
    bool closed;
    int count;
    ms_op *members[MS_CHAIN_STEPS]; /* in the program's order */
} group;

typedef struct chainer {
    ms_fusion f;
    group **maker;  /* by value id: the group that computes it, if any */
    ms_op **reader; /* likewise: the latest member of any group to read it */
} chainer;

/* A group's operands. */
typedef struct ends {
    ms_value *in[MS_CHAIN_INPUTS], *out[MS_CHAIN_OUTPUTS];
    int n_in, n_out;
} ends;

/* Registers are fp32, so arithmetic on integers is left to its own op. */
static bool is_step(const ms_op *op) {
    if (!op->def->computes || (op->def->flags & MS_OP_VIEW) || op->out[0]->carry)
        return false;
    bool floats = ms_is_float(op->out[0]->desc.dtype), integers = false;
    for (int i = 0; i < op->n_in; i++) {
        floats |= ms_is_float(op->in[i]->desc.dtype);
        integers |= ms_is_integer(op->in[i]->desc.dtype);
    }
    return !ms_is_integer(op->out[0]->desc.dtype) && (floats || !integers);
}

static int index_of(ms_value *const *values, int count, const ms_value *value) {
    while (count > 0 && values[count - 1] != value)
        count--;
    return count - 1;
}

static bool makes(const group *g, const ms_value *value) {
    for (int m = 0; m < g->count; m++)
        if (g->members[m]->out[0] == value)
            return true;
    return false;
}

/* How often the members from `first` on read a value. */
static int reads_of(const group *g, int first, const ms_value *value) {
    int reads = 0;
    for (int m = first; m < g->count; m++)
        for (int i = 0; i < g->members[m]->n_in; i++)
            reads += g->members[m]->in[i] == value;
    return reads;
}

static bool add_once(ms_value **values, int *count, int most, ms_value *value) {
    if (index_of(values, *count, value) >= 0)
        return true;
    if (*count == most)
        return false;
    values[(*count)++] = value;
    return true;
}

/* False if there are more than a chain takes. The last member's result comes first. */
static bool find_ends(const chainer *c, const group *g, ends *e) {
    bool fits = true;
    e->n_in = e->n_out = 0;
    for (int m = 0; m < g->count; m++)
        for (int i = 0; i < g->members[m]->n_in; i++)
            if (!makes(g, g->members[m]->in[i]))
                fits &= add_once(e->in, &e->n_in, MS_CHAIN_INPUTS, g->members[m]->in[i]);
    for (int m = g->count - 1; m >= 0; m--) {
        ms_value *result = g->members[m]->out[0];
        if (m == g->count - 1 || c->f.o.readers[result->id] > reads_of(g, m + 1, result))
            fits &= add_once(e->out, &e->n_out, MS_CHAIN_OUTPUTS, result);
    }
    return fits;
}

/* ---- Forming groups ---- */

static int first_place(const chainer *c, const ms_op *member) {
    return c->f.o.made_at[member->out[0]->id];
}

static int ready_at(const chainer *c, const ms_value *value) {
    return c->maker[value->id] ? c->maker[value->id]->at : c->f.o.made_at[value->id];
}

static group union_of(const chainer *c, const group *a, const group *b) {
    group both = {.closed = a->closed || b->closed};
    const group *early = a->at < b->at ? a : b, *late = early == a ? b : a;
    both.at = early->closed ? early->at : late->at;
    for (int i = 0, j = 0; i < a->count || j < b->count;) {
        bool from_a = j == b->count || (i < a->count && first_place(c, a->members[i]) < first_place(c, b->members[j]));
        both.members[both.count++] = from_a ? a->members[i++] : b->members[j++];
    }
    return both;
}

/* Makes `other` a part of `g`, if the two can run as one. */
static void merge(chainer *c, group *g, const group *other) {
    int early = g->at < other->at ? g->at : other->at, late = g->at + other->at - early;
    if (g == other || g->count + other->count > MS_CHAIN_STEPS || !ms_are_neighbours(&c->f, early, late) ||
        !ms_same_extents(g->members[0]->out[0], other->members[0]->out[0]))
        return;
    group both = union_of(c, g, other);
    ends e;
    if (!find_ends(c, &both, &e))
        return;
    for (int i = 0; i < e.n_in; i++)
        if (ready_at(c, e.in[i]) >= both.at)
            return;
    c->f.o.ops.at[both.at == early ? late : early] = NULL;
    *g = both;
    for (int m = 0; m < g->count; m++)
        c->maker[g->members[m]->out[0]->id] = g;
}

static void close_maker(chainer *c, const ms_value *value, const group *unless) {
    if (value && c->maker[value->id] && c->maker[value->id] != unless)
        c->maker[value->id]->closed = true;
}

/* The group that makes an input, or else one that reads it at full size and so can share that read. */
static const group *partner_for(const chainer *c, const ms_op *op, const ms_value *input, bool by_reading) {
    if (!by_reading)
        return c->maker[input->id];
    const ms_op *reader = ms_same_extents(input, op->out[0]) ? c->reader[input->id] : NULL;
    return reader ? c->maker[reader->out[0]->id] : NULL;
}

/* Open groups go first: they can always come down to the op, which then need not wait for them. */
static void place_step(chainer *c, ms_op *op, int at) {
    enum { OPEN_MAKERS, CLOSED_MAKERS, READERS, ROUNDS };
    group *g = c->maker[op->out[0]->id] = MS_FUSION_NEW(&c->f, group, 1);
    if (!g)
        return;
    *g = (group){.at = at, .count = 1, .members = {op}};
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < op->n_in; i++) {
            const group *other = partner_for(c, op, op->in[i], round == READERS);
            if (other && (round != OPEN_MAKERS || !other->closed))
                merge(c, g, other);
        }
        for (int i = 0; i < op->n_in; i++)
            close_maker(c, op->in[i], g);
    }
    for (int i = 0; i < op->n_in; i++)
        c->reader[op->in[i]->id] = op;
}

static void form_groups(chainer *c) {
    for (int at = 0; at < c->f.o.ops.count; at++) {
        ms_op *op = c->f.o.ops.at[at];
        if (is_step(op)) {
            place_step(c, op, at);
            continue;
        }
        c->f.last_barrier = ms_is_barrier(op) ? at : c->f.last_barrier;
        for (int i = 0; i < ms_operand_total(op); i++)
            close_maker(c, ms_operand(op, i), NULL);
    }
}

/* ---- Writing a group's chain ---- */

static float parameter(const ms_op *op, int index) {
    return index < ms_attr_count(op->def) ? (float)op->attrs[index].f : 0;
}

/* A result takes the first register whose value no later step reads. */
static void write_steps(const group *g, const ends *e, ms_chain *chain) {
    ms_value *held[MS_CHAIN_INPUTS + MS_CHAIN_STEPS] = {0};
    for (int i = 0; i < e->n_in; i++)
        held[i] = e->in[i];
    *chain = (ms_chain){.inputs = e->n_in, .outputs = e->n_out, .registers = e->n_in, .count = g->count};
    for (int m = 0; m < g->count; m++) {
        const ms_op *op = g->members[m];
        ms_chain_step *s = &chain->steps[m];
        *s = (ms_chain_step){.fn = (uint8_t)op->def->computes(op),
                             .dtype = (uint8_t)op->out[0]->desc.dtype,
                             .output = (int8_t)index_of(e->out, e->n_out, op->out[0]),
                             .a = parameter(op, 0),
                             .b = parameter(op, 1)};
        for (int i = 0; i < MS_COUNT(s->from); i++)
            s->from[i] = (uint8_t)index_of(held, chain->registers, op->in[i < op->n_in ? i : 0]);
        while (s->to < chain->registers && reads_of(g, m + 1, held[s->to]) > 0)
            s->to++;
        chain->registers += s->to == chain->registers;
        held[s->to] = op->out[0];
    }
}

/* For the listing: the names of its steps. */
static void name_steps(ms_builder *b, const group *g, ms_op *op) {
    char names[MS_CHAIN_STEPS * 16] = "";
    for (int m = 0; m < g->count; m++) {
        size_t used = strlen(names);
        snprintf(names + used, sizeof names - used, "%s%s", m ? " " : "", g->members[m]->def->name);
    }
    b->status = ms_resolve_attrs(b->program, op->def, MS_ATTRS(MS_STRING("steps", names)), &op->attrs, b->err);
}

static void write_chain(chainer *c, const ms_op_def *def, const group *g) {
    ends e;
    find_ends(c, g, &e);
    ms_chain *chain = MS_BUILD_NEW(&c->f.o.l->b, ms_chain, 1);
    ms_op *op = ms_new_fused_op(&c->f, def, e.n_in, e.n_out, g->members[g->count - 1]);
    if (!op)
        return;
    for (int i = 0; i < e.n_in; i++)
        op->in[i] = e.in[i];
    for (int i = 0; i < e.n_out; i++)
        ms_set_output(op, i, e.out[i]);
    write_steps(g, &e, chain);
    op->chain = chain;
    name_steps(&c->f.o.l->b, g, op);
    c->f.o.ops.at[g->at] = op;
}

void ms_pass_chain(ms_lowering *l) {
    chainer c;
    const ms_op_def *def = NULL;
    if (l->b.status == MS_OK)
        l->b.status = ms_find_op(l->b.program->registry, "chain", &def, l->b.err);
    if (!ms_begin_fusion(l, &c.f))
        return;
    c.maker = MS_FUSION_NEW(&c.f, group *, l->b.program->n_values);
    c.reader = MS_FUSION_NEW(&c.f, ms_op *, l->b.program->n_values);
    if (c.maker && c.reader)
        form_groups(&c);
    for (int at = 0; c.maker && at < c.f.o.ops.count && l->b.status == MS_OK; at++) {
        const ms_op *op = c.f.o.ops.at[at];
        const group *g = op && op->n_out ? c.maker[op->out[0]->id] : NULL;
        if (g && g->count > 1)
            write_chain(&c, def, g);
    }
    ms_end_fusion(&c.f);
}
