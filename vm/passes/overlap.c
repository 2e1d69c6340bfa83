/* Runs collectives beside arithmetic. Each becomes a start, as early as its kind allows, and a wait, as late. Nothing
 * leaves its phase or segment, or passes an op with an effect.
 *
 * All members of a group must start its collectives in one order. The ranks of a stage have the same list of ops, and
 * this pass reads only that list and logical shapes. Ranks of different stages share collectives only outside the loop,
 * and there the order is left as it is. */
#include "vm/passes/passes.h"

#include <math.h>

/* Its inputs are the outputs and inputs of its start, which therefore keep their memory. Only this pass makes one. */
static const ms_op_def wait_def = {
    .name = "wait", .inputs = {{.name = "buffers", .list = true}}, .flags = MS_OP_EFFECT | MS_OP_INTERNAL};

/* What a collective carries. Each kind has a budget of bytes in flight. */
typedef enum cargo {
    ACTIVATION, /* keeps its order, and hides behind the ops next to it */
    WEIGHT,     /* is stored, so it can start a layer ahead */
    GRADIENT,   /* is only added to a sum, so that can happen a layer later */
    CARGOS
} cargo;

typedef struct node {
    ms_op *op;
    cargo cargo;
    bool follows;   /* it is on the way from a gradient's collective to the sum, and moves with that one's wait */
    int not_before; /* a weight: where its previous copy is no longer read */

    /* A collective. */
    bool started, done;
    double charge;         /* to its budget */
    int launches;          /* how many came before its start */
    struct node *next;     /* in flight with the same cargo */
    struct node *deferred; /* the op that follows its wait. That op has the next one, and so on */
} node;

typedef struct use {
    int readers;
    node *reader;           /* the last one */
    int made_at;            /* its producer's place among the nodes, from 1 */
    int last_read;          /* likewise, and through views too */
    const ms_value *own;    /* a stored variable: the result of its latest collective */
    const node *counted_in; /* the visit to a layer whose bytes include it */
    const ms_op *feeds;     /* the collective being hoisted, if that depends on it */
    node *pending;          /* the collective whose wait it needs */
} use;

typedef struct queue {
    node *oldest, *newest;
    double bytes, budget;
} queue;

typedef struct scheduler {
    ms_lowering *l;
    node *nodes;
    use *uses; /* by value id */
    queue queues[CARGOS];
    int launches;
} scheduler;

static bool communicates(const ms_op *op) {
    return op->def->flags & MS_OP_COMMUNICATES;
}

/* Products and their like, which take long enough to hide a collective. */
static bool is_heavy(const ms_op *op) {
    return op->def->flops != NULL;
}

static const ms_value *under_views(const ms_value *value) {
    while (value->producer && (value->producer->def->flags & MS_OP_VIEW))
        value = value->producer->in[0];
    return value;
}

static use *use_of(const scheduler *s, const ms_value *value) {
    return &s->uses[value->id];
}

static double logical_bytes(const ms_op *op) {
    double total = 0;
    for (int i = 0; i < op->n_out; i++) {
        const ms_desc whole = ms_whole_desc(op->out[i]);
        total += (double)ms_desc_bytes(&whole);
    }
    return total;
}

/* ---- Telling the kinds apart ---- */

static void note_places(scheduler *s, int begin, int end) {
    for (int at = begin; at < end; at++)
        for (int i = 0; i < s->nodes[at].op->n_out; i++)
            if (s->nodes[at].op->out[i])
                use_of(s, s->nodes[at].op->out[i])->made_at = at + 1;
}

static void note_readers(scheduler *s, int count) {
    for (node *n = s->nodes; n < s->nodes + count; n++)
        for (int i = 0; i < ms_operand_total(n->op); i++)
            if (ms_operand(n->op, i)) {
                use_of(s, ms_operand(n->op, i))->readers++;
                use_of(s, ms_operand(n->op, i))->reader = n;
            }
}

/* The one light op that reads this one's only result, if there is such a pair. */
static node *follower_of(const scheduler *s, const ms_op *op) {
    const use *u = op->n_out == 1 && op->out[0] && !op->out[0]->carry ? use_of(s, op->out[0]) : NULL;
    if (!u || u->readers != 1)
        return NULL;
    const ms_op *reader = u->reader->op;
    return ms_run_together(reader, op) && !is_heavy(reader) && !ms_is_barrier(reader) ? u->reader : NULL;
}

static bool ends_in_a_sum(const scheduler *s, const ms_op *op) {
    for (const node *next; (next = follower_of(s, op));)
        op = next->op;
    return op->n_out == 1 && op->out[0] && op->out[0]->carry == MS_CARRY_SUM && (op->source.role & MS_BACKWARD);
}

static bool reads_only_stored(const ms_op *op) {
    for (int i = 0; i < op->n_in; i++)
        if (op->in[i]->producer || !op->in[i]->var || !op->in[i]->var->persistable)
            return false;
    return op->n_in > 0;
}

static void classify(scheduler *s, node *n) {
    const ms_op *op = n->op;
    bool may_cross_stages = s->l->out->pipeline && op->phase != MS_EACH_MICROBATCH;
    if (!op->def->finish || may_cross_stages)
        return;
    if (reads_only_stored(op)) {
        n->cargo = WEIGHT;
    } else if (ends_in_a_sum(s, op)) {
        n->cargo = GRADIENT;
        for (node *next = follower_of(s, op); next; next = follower_of(s, next->op))
            next->follows = true;
    }
}

/* ---- Budgets ---- */

static bool is_charged(const node *n, cargo kind) {
    return communicates(n->op) && n->cargo == kind && !n->follows;
}

/* That of the largest layer. One more is in use, which makes two. Backward's copy of a weight does not count again. */
static double layer_bytes(scheduler *s, int count, cargo kind) {
    double most = 0, bytes = 0;
    const node *first = NULL; /* of this visit to a layer */
    for (const node *n = s->nodes; n < s->nodes + count; n++) {
        if (!is_charged(n, kind) || !n->op->source.in_layer)
            continue;
        if (!first || first->op->source.layer != n->op->source.layer) {
            first = n;
            bytes = 0;
        }
        use *input = use_of(s, n->op->in[0]);
        bytes += input->counted_in == first ? 0 : logical_bytes(n->op);
        input->counted_in = first;
        most = fmax(most, bytes);
    }
    return most;
}

static void set_budget(scheduler *s, int count, cargo kind) {
    double layer = kind == ACTIVATION ? 0 : layer_bytes(s, count, kind), largest = 0;
    for (node *n = s->nodes; n < s->nodes + count; n++) {
        if (!is_charged(n, kind))
            continue;
        n->charge = logical_bytes(n->op);
        largest = fmax(largest, n->charge);
        if (layer > 0 && !n->op->source.in_layer) /* an embedding may be larger than any layer, and must overlap too */
            n->charge = fmin(n->charge, layer / 2);
    }
    if (kind == ACTIVATION) /* a split sequence has a gather and a scatter under way at once */
        s->queues[kind].budget = 2 * largest;
    else
        s->queues[kind].budget = layer > 0 ? layer : largest;
}

/* ---- Hoisting an activation's collective ---- */

/* Where the ops begin that the collective at `at` may pass: at its layer's first term of the sum that it reads or,
 * if its input is older than `floor`, at the last heavy op. */
static int window_of(const scheduler *s, int floor, int at) {
    const ms_op *op = s->nodes[at].op;
    int first = at;
    for (const ms_value *term = op->n_in ? op->in[0] : NULL; term;
         term = ms_addend(term->producer, ms_output_index(term))) {
        term = under_views(term);
        if (use_of(s, term)->made_at <= floor || (first < at && term->producer->source.layer != op->source.layer))
            break;
        first = use_of(s, term)->made_at - 1;
    }
    for (int heavy = at - 1; first == at && heavy >= floor; heavy--)
        if (is_heavy(s->nodes[heavy].op))
            first = heavy;
    return first;
}

static void mark_operands(scheduler *s, const ms_op *op, const ms_op *collective) {
    for (int i = 0; i < ms_operand_total(op); i++)
        if (ms_operand(op, i))
            use_of(s, ms_operand(op, i))->feeds = collective;
}

static bool leads_to(const scheduler *s, const ms_op *op, const ms_op *collective) {
    for (int i = 0; i < op->n_out; i++)
        if (op->out[i] && use_of(s, op->out[i])->feeds == collective)
            return true;
    return op == collective;
}

/* Puts what the collective does not depend on, such as weight gradients, after it. Gives its new place. */
static int hoist(scheduler *s, int first, int at, node *aside) {
    const ms_op *collective = s->nodes[at].op;
    for (int i = at; i >= first; i--)
        if (leads_to(s, s->nodes[i].op, collective))
            mark_operands(s, s->nodes[i].op, collective);
    int kept = first, passed = 0;
    for (int i = first; i <= at; i++)
        if (leads_to(s, s->nodes[i].op, collective))
            s->nodes[kept++] = s->nodes[i];
        else
            aside[passed++] = s->nodes[i];
    for (int i = 0; i < passed; i++)
        s->nodes[kept + i] = aside[i];
    note_places(s, first, at + 1);
    return kept - 1;
}

static void hoist_activations(scheduler *s, int begin, int end, node *aside) {
    for (int at = begin, floor = begin; at < end; at++)
        if (is_charged(&s->nodes[at], ACTIVATION))
            floor = hoist(s, window_of(s, floor, at), at, aside) + 1;
}

/* ---- Laying out starts and waits ---- */

static void set_pending(scheduler *s, const ms_op *op, node *collective) {
    for (int i = 0; i < op->n_out; i++)
        if (op->out[i])
            use_of(s, op->out[i])->pending = collective;
}

static void push_wait(scheduler *s, ms_op *start) {
    ms_builder *b = &s->l->b;
    ms_op *wait = MS_BUILD_NEW(b, ms_op, 1);
    ms_value **buffers = MS_BUILD_NEW(b, ms_value *, start->n_out + start->n_in);
    if (!wait || !buffers)
        return;
    *wait = (ms_op){.def = &wait_def,
                    .in = buffers,
                    .source = start->source,
                    .phase = start->phase,
                    .segment = start->segment,
                    .start = start};
    for (int i = 0; i < start->n_out; i++)
        buffers[wait->n_in++] = start->out[i];
    for (int i = 0; i < start->n_in; i++)
        buffers[wait->n_in++] = start->in[i];
    start->wait = wait;
    ms_push_op(b, wait);
}

static void emit(scheduler *s, node *n);

/* A collective with nothing to overlap stays a blocking one. */
static void settle(scheduler *s, node *n) {
    n->done = true;
    s->queues[n->cargo].bytes -= n->charge;
    if (n->op->def->finish && s->launches > n->launches)
        push_wait(s, n->op);
    set_pending(s, n->op, NULL);
    for (node *later = n->deferred, *next; later; later = next) {
        next = later->deferred;
        later->deferred = NULL;
        set_pending(s, later->op, NULL);
        emit(s, later);
    }
}

/* False if nothing is in flight. */
static bool settle_oldest(scheduler *s, queue *q) {
    while (q->oldest && q->oldest->done)
        q->oldest = q->oldest->next;
    if (!q->oldest)
        return false;
    settle(s, q->oldest);
    return true;
}

static bool fits(const scheduler *s, const node *n) {
    const queue *q = &s->queues[n->cargo];
    return q->bytes + n->charge <= q->budget;
}

static void start(scheduler *s, node *n) {
    queue *q = &s->queues[n->cargo];
    while (!fits(s, n) && settle_oldest(s, q))
        continue;
    *(q->oldest ? &q->newest->next : &q->oldest) = n;
    q->newest = n;
    q->bytes += n->charge;
    n->started = true;
    n->launches = s->launches;
    set_pending(s, n->op, n);
    ms_push_op(&s->l->b, n->op);
    if (!n->op->def->finish)
        settle(s, n);
}

static node *awaited_by(const scheduler *s, const ms_op *op) {
    for (int i = 0; i < ms_operand_total(op); i++)
        if (ms_operand(op, i) && use_of(s, ms_operand(op, i))->pending)
            return use_of(s, ms_operand(op, i))->pending;
    return NULL;
}

/* Whether the op's operands are there. If not, it has been put off until they are. */
static bool await_operands(scheduler *s, node *n) {
    for (node *awaited; (awaited = awaited_by(s, n->op)); settle(s, awaited))
        if (n->follows && awaited->cargo == GRADIENT) {
            node **end = &awaited->deferred;
            while (*end)
                end = &(*end)->deferred;
            *end = n;
            set_pending(s, n->op, awaited);
            return false;
        }
    return true;
}

static void emit(scheduler *s, node *n) {
    if (n->started || !await_operands(s, n))
        return;
    if (communicates(n->op)) {
        start(s, n);
        return;
    }
    s->launches += !(n->op->def->flags & MS_OP_VIEW);
    ms_push_op(&s->l->b, n->op);
}

/* So that no rank holds two copies of one weight. */
static void order_copies(scheduler *s, int begin, int end) {
    for (int at = begin; at < end; at++) {
        node *n = &s->nodes[at];
        for (int i = 0; i < ms_operand_total(n->op); i++)
            if (ms_operand(n->op, i))
                use_of(s, under_views(ms_operand(n->op, i)))->last_read = at + 1;
        if (n->cargo != WEIGHT)
            continue;
        use *stored = use_of(s, n->op->in[0]);
        n->not_before = stored->own ? use_of(s, stored->own)->last_read : 0;
        stored->own = n->op->out[0];
    }
}

/* Starts the weights from `next` on, in their order, as far as the budget goes. Gives the first that is left. */
static int prefetch(scheduler *s, int at, int next, int end) {
    for (; next < end; next++) {
        node *n = &s->nodes[next];
        if (n->cargo != WEIGHT || n->started)
            continue;
        if (at < n->not_before || !fits(s, n))
            break;
        start(s, n);
    }
    return next;
}

static void schedule(scheduler *s, int begin, int end) {
    order_copies(s, begin, end);
    for (int at = begin, next_weight = begin; at < end; at++) {
        node *n = &s->nodes[at];
        if (!await_operands(s, n))
            continue;
        next_weight = prefetch(s, at, next_weight, end);
        emit(s, n);
    }
    for (bool any = true; any;) {
        any = false;
        for (cargo kind = 0; kind < CARGOS; kind++)
            any |= settle_oldest(s, &s->queues[kind]);
    }
}

/* The end of the ops from `begin` on that may be reordered among themselves. */
static int stretch_end(const scheduler *s, int begin, int count) {
    const ms_op *first = s->nodes[begin].op;
    int end = begin + 1;
    while (end < count && !ms_is_barrier(first) && !ms_is_barrier(s->nodes[end].op) &&
           ms_run_together(first, s->nodes[end].op))
        end++;
    return end;
}

static void reorder(scheduler *s, ms_op_list ops, node *aside) {
    for (int at = 0; at < ops.count; at++)
        s->nodes[at].op = ops.at[at];
    note_places(s, 0, ops.count);
    note_readers(s, ops.count);
    for (int at = 0; at < ops.count; at++)
        classify(s, &s->nodes[at]);
    for (cargo kind = 0; kind < CARGOS; kind++)
        set_budget(s, ops.count, kind);
    for (int begin = 0, end; begin < ops.count; begin = end) {
        end = stretch_end(s, begin, ops.count);
        hoist_activations(s, begin, end, aside);
        schedule(s, begin, end);
    }
}

void ms_pass_overlap(ms_lowering *l) {
    ms_program *p = l->b.program;
    ms_pool pool = {0};
    scheduler s = {.l = l, .nodes = MS_NEW(&pool, node, p->n_ops), .uses = MS_NEW(&pool, use, p->n_values)};
    node *aside = MS_NEW(&pool, node, p->n_ops);
    if (!s.nodes || !s.uses || !aside)
        ms_builder_fail(&l->b, MS_ENOMEM, "out of memory");
    else if (l->b.status == MS_OK)
        reorder(&s, ms_take_ops(p), aside);
    ms_pool_free(&pool);
}
