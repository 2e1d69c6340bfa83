/* Time is the index of an op. A buffer is a value and its views, or values that lie side by side; it holds its memory
 * from its first time to its last. */
#include "vm/passes/memory.h"

#include "vm/passes/passes.h"
#include "vm/passes/rows.h"

typedef struct buffer {
    struct buffer *root; /* itself, unless it is a view or lies beside another */
    struct buffer *next_ending;
    const ms_value *value;
    int last;
    int last_launch, waits; /* the last time that is not a wait's, and how many waits read it */
    bool pinned;            /* it outlives its last reader in the list: a port, or something read by every microbatch */
    bool framed;            /* read in another part of its stage */
    bool shared;            /* by values that lie side by side, so it neither takes over nor gives away memory */
    bool placed, given_away;
    size_t bytes;
    ms_location at;
} buffer;

typedef struct hole {
    size_t offset, bytes;
    struct hole *next; /* at a higher offset */
} hole;

typedef struct heap {
    hole *holes;
    size_t top;
} heap;

typedef struct mapper {
    const ms_lowered *lowered;
    const ms_program *p;
    ms_pool pool;
    buffer *buffers;     /* by value id */
    const ms_rows *rows; /* likewise */
    buffer **ending;     /* by time */
    heap arena, *frames; /* by stage */
    size_t in_use;
    bool failed;
} mapper;

static buffer *buffer_of(const mapper *m, const ms_value *value) {
    return value ? m->buffers[value->id].root : NULL;
}

/* The smallest hole that fits, or else the end of the arena. */
static size_t take(mapper *m, heap *in, size_t bytes) {
    hole **best = NULL, **last = NULL;
    m->in_use += bytes;
    for (hole **h = &in->holes; *h; last = h, h = &(*h)->next)
        if ((*h)->bytes >= bytes && (!best || (*h)->bytes < (*best)->bytes))
            best = h;
    if (best) {
        size_t offset = (*best)->offset;
        (*best)->offset += bytes;
        (*best)->bytes -= bytes;
        if ((*best)->bytes == 0)
            *best = (*best)->next;
        return offset;
    }
    if (last && (*last)->offset + (*last)->bytes == in->top) {
        in->top = (*last)->offset;
        *last = NULL;
    }
    m->failed |= __builtin_add_overflow(in->top, bytes, &in->top);
    return in->top - bytes;
}

static void give_back(mapper *m, heap *in, size_t offset, size_t bytes) {
    if (bytes == 0)
        return;
    m->in_use -= bytes;
    hole **next = &in->holes, *h = NULL;
    for (; *next && (*next)->offset < offset; next = &(*next)->next)
        h = *next;
    if (!h || h->offset + h->bytes != offset) {
        h = MS_NEW(&m->pool, hole, 1);
        m->failed |= !h;
        if (!h)
            return;
        *h = (hole){offset, 0, *next};
        *next = h;
    }
    h->bytes += bytes;
    if (h->next && h->next->offset == h->offset + h->bytes) {
        h->bytes += h->next->bytes;
        h->next = h->next->next;
    }
}

static void note_read(mapper *m, const ms_value *value, const ms_op *op, int at, int loop_end) {
    buffer *b = buffer_of(m, value);
    if (!b)
        return;
    const ms_op *producer = b->value->producer;
    bool repeated = op->phase == MS_EACH_MICROBATCH && (!producer || producer->phase != MS_EACH_MICROBATCH);
    int last = repeated ? loop_end : at;
    b->last = last > b->last ? last : b->last;
    b->waits += op->start != NULL;
    b->last_launch = op->start ? b->last_launch : at;
    b->pinned |= repeated;
    b->framed |= producer && producer->phase == op->phase && producer->segment != op->segment;
}

static void find_lifetimes(mapper *m) {
    const ms_program *p = m->p;
    int loop_end = 0;
    for (int at = 0; at < p->n_ops; at++)
        loop_end = p->ops[at]->phase == MS_EACH_MICROBATCH ? at : loop_end;
    for (int i = 0; i < p->n_values; i++) {
        const ms_value *first = m->rows[i].first;
        m->buffers[i] = (buffer){.root = &m->buffers[first ? first->id : i], .value = p->values[i], .shared = first};
    }
    for (int at = 0; at < p->n_ops; at++) {
        const ms_op *op = p->ops[at];
        for (int i = 0; i < ms_operand_total(op); i++)
            note_read(m, ms_operand(op, i), op, at, loop_end);
        for (int i = 0; i < op->n_out; i++) {
            if (op->def->flags & MS_OP_VIEW)
                m->buffers[op->out[i]->id].root = buffer_of(m, op->in[0]);
            else if (op->out[i] && buffer_of(m, op->out[i])->last < at)
                buffer_of(m, op->out[i])->last = at;
        }
    }
    for (int i = 0; i < m->lowered->n_ports; i++) {
        const ms_port *port = &m->lowered->ports[i];
        buffer *b = m->buffers[port->value->id].root;
        if (ms_port_is_result(port) && port->kind != MS_PORT_OUTBOX && (port->kind != MS_PORT_STORE || port->last)) {
            b->last = p->n_ops;
            b->pinned = true;
        }
    }
}

static void find_size(buffer *b, const ms_rows *rows) {
    ms_desc desc = b->value->desc;
    if (rows->pitch)
        b->at.pitch = desc.dims[desc.ndim - 1] = rows->pitch;
    b->bytes = ms_aligned(ms_desc_bytes(&desc));
}

/* Whether output `index` can be written over `old`, given that this op is the last to read it. */
static bool can_overwrite(const mapper *m, const ms_op *op, int index, const buffer *old) {
    const ms_value *out = op->out[index];
    bool read = false;
    for (int i = 0; i < op->n_in; i++) {
        const ms_value *in = op->in[i];
        if (buffer_of(m, in) != old)
            continue;
        read = true;
        if (index != 0 || !ms_in_mask(op->def->overwrites, i) || !ms_same_shape(&in->desc, &out->desc) ||
            ms_dtype_size(in->desc.dtype) != ms_dtype_size(out->desc.dtype) || in->batch_dim != out->batch_dim)
            return false;
    }
    for (int i = 0; i < op->n_out; i++)
        if (buffer_of(m, ms_addend(op, i)) == old && (i != index || read))
            return false;
    return !old->shared && !buffer_of(m, out)->shared && old->at.pitch == buffer_of(m, out)->at.pitch;
}

static void place_outside(buffer *b, ms_home home, int index) {
    b->at = (ms_location){.home = home, .index = index};
    b->placed = true;
}

/* A version of a persistable variable goes straight to the scope if the one there is no longer needed. Otherwise it is
 * made in the arena, and the executor copies the last version out. */
static void place_in_scope(mapper *m, const ms_op *op, int at, int index, const ms_port *store, buffer **occupants) {
    const ms_var *var = store->var;
    buffer *b = buffer_of(m, op->out[index]), *old = occupants[var->id];
    bool vacant = !old || old->last < at || ms_is_barrier(op) || (old->last == at && can_overwrite(m, op, index, old));
    if (vacant && !b->placed && b->value == op->out[index] && !b->value->carry &&
        (store->last || ms_same_desc(&b->value->desc, &var->desc))) {
        place_outside(b, MS_IN_SCOPE, var->id);
        occupants[var->id] = b;
    }
}

static void place_ports(mapper *m) {
    const ms_program *p = m->p;
    buffer **occupants = MS_NEW(&m->pool, buffer *, p->n_vars);
    const ms_port **stores = MS_NEW(&m->pool, const ms_port *, p->n_values);
    m->failed |= !occupants || !stores;
    for (int i = 0; i < m->lowered->n_ports && !m->failed; i++) {
        const ms_port *port = &m->lowered->ports[i];
        buffer *b = m->buffers[port->value->id].root;
        if (port->kind == MS_PORT_LOAD)
            place_outside(occupants[port->var->id] = b, MS_IN_SCOPE, port->var->id);
        else if (port->kind == MS_PORT_GRADIENT)
            place_outside(b, MS_IN_GRADIENT, port->index);
        else if (port->kind == MS_PORT_LOSS_SCALE)
            place_outside(b, MS_IN_LOSS_SCALE, 0);
        else if (port->kind == MS_PORT_STORE)
            stores[port->value->id] = port;
        else if (port->kind == MS_PORT_INBOX || port->kind == MS_PORT_OUTBOX) {
            place_outside(b, port->kind == MS_PORT_INBOX ? MS_IN_INBOX : MS_IN_OUTBOX, 0);
            b->at.offset = port->offset;
        }
    }
    for (int at = 0; at < p->n_ops && !m->failed; at++)
        for (int i = 0; i < p->ops[at]->n_out; i++)
            if (p->ops[at]->out[i] && stores[p->ops[at]->out[i]->id])
                place_in_scope(m, p->ops[at], at, i, stores[p->ops[at]->out[i]->id], occupants);
}

static heap *heap_of(mapper *m, const buffer *b) {
    return b->at.home == MS_IN_FRAME ? &m->frames[b->at.index] : &m->arena;
}

/* `donor`, if given, is a buffer that ends now and whose memory this one takes over. */
static void place_in_arena(mapper *m, buffer *b, buffer *donor) {
    if (b->placed)
        return;
    b->placed = true;
    if (donor) {
        b->at = donor->at;
        donor->given_away = true;
    } else {
        b->at.home = b->framed ? MS_IN_FRAME : MS_IN_ARENA;
        b->at.index = b->framed ? b->value->producer->segment / MS_PARTS : 0;
        b->at.offset = take(m, heap_of(m, b), b->bytes);
    }
    b->next_ending = m->ending[b->last];
    m->ending[b->last] = b;
}

/* A started collective may work in place on an input that only its own wait reads afterwards. */
static bool is_last_reader(const buffer *b, const ms_op *op, int at) {
    return b->last == at || (op->wait && b->last_launch == at && b->waits == 1);
}

static buffer *find_donor(const mapper *m, const ms_op *op, int at, int index) {
    for (int i = -1; i < op->n_in; i++) {
        buffer *old = buffer_of(m, i < 0 ? ms_addend(op, index) : op->in[i]);
        bool lasts = old && (old->at.home == MS_IN_FRAME ||
                             (old->at.home == MS_IN_ARENA && !buffer_of(m, op->out[index])->framed));
        if (lasts && is_last_reader(old, op, at) && !old->pinned && !old->given_away &&
            can_overwrite(m, op, index, old))
            return old;
    }
    return NULL;
}

static size_t workspace_bytes(const ms_op *op) {
    return op->def->workspace ? ms_aligned(op->def->workspace(op)) : 0;
}

/* A started collective keeps its workspace until its wait, which shares it. */
static size_t place_workspace(mapper *m, int at, const size_t *workspaces) {
    const ms_op *op = m->p->ops[at];
    if (!op->start)
        return workspace_bytes(op) ? take(m, &m->arena, workspace_bytes(op)) : 0;
    while (m->p->ops[at] != op->start)
        at--;
    return workspaces[at];
}

static void fill_arena(mapper *m, size_t *workspaces, size_t *in_use) {
    const ms_program *p = m->p;
    for (int i = 0; i < m->lowered->n_ports; i++)
        if (m->lowered->ports[i].kind == MS_PORT_FEED)
            place_in_arena(m, buffer_of(m, m->lowered->ports[i].value), NULL);
    for (int at = 0; at < p->n_ops; at++) /* what the loop carries is live during all of it */
        if (p->ops[at]->n_out && p->ops[at]->out[0] && p->ops[at]->out[0]->carry)
            place_in_arena(m, buffer_of(m, p->ops[at]->out[0]), NULL);
    for (int at = 0; at < p->n_ops; at++) {
        const ms_op *op = p->ops[at];
        for (int i = 0; i < op->n_out; i++)
            if (op->out[i] && !buffer_of(m, op->out[i])->placed)
                place_in_arena(m, buffer_of(m, op->out[i]), find_donor(m, op, at, i));
        workspaces[at] = place_workspace(m, at, workspaces);
        in_use[at] = m->in_use;
        if (!op->wait)
            give_back(m, &m->arena, workspaces[at], workspace_bytes(op->start ? op->start : op));
        for (const buffer *b = m->ending[at]; b; b = b->next_ending)
            if (!b->given_away)
                give_back(m, heap_of(m, b), b->at.offset, b->bytes);
    }
}

static size_t append(mapper *m, size_t bytes, int count) {
    size_t start = m->arena.top;
    m->failed |= __builtin_mul_overflow(bytes, count, &bytes) || __builtin_add_overflow(start, bytes, &m->arena.top);
    return start;
}

/* As many frames and boxes as the schedule has in use at once. */
static void add_slots(mapper *m, const ms_pipeline *pipeline, ms_memory_map *map) {
    for (int s = 0; s < pipeline->n_stages; s++)
        map->frames[s] = (ms_slots){append(m, m->frames[s].top, ms_frame_count(pipeline, s)), m->frames[s].top};
    for (int i = 0; i < ms_crossing(pipeline->n_stages, false); i++)
        if (m->lowered->box_bytes[i] > map->boxes.bytes)
            map->boxes.bytes = m->lowered->box_bytes[i];
    map->boxes.start = append(m, map->boxes.bytes, ms_box_count(pipeline));
}

ms_status ms_map_memory(const ms_lowered *lowered, ms_memory_map *out, ms_error *err) {
    ms_program *p = lowered->program;
    mapper m = {.lowered = lowered, .p = p, .arena.top = MS_ALIGNMENT};
    int stages = lowered->pipeline ? lowered->pipeline->n_stages : 0;
    ms_memory_map map = {.values = MS_NEW(&p->pool, ms_location, p->n_values),
                         .workspaces = MS_NEW(&p->pool, size_t, p->n_ops),
                         .in_use = MS_NEW(&p->pool, size_t, p->n_ops),
                         .frames = MS_NEW(&p->pool, ms_slots, stages)};
    m.frames = MS_NEW(&m.pool, heap, stages);
    m.buffers = MS_NEW(&m.pool, buffer, p->n_values);
    m.ending = MS_NEW(&m.pool, buffer *, p->n_ops + 1);
    m.rows = ms_lay_out_rows(lowered, &m.pool);
    m.failed =
        !m.rows || !map.frames || !m.frames || !map.values || !map.workspaces || !map.in_use || !m.buffers || !m.ending;
    if (!m.failed) {
        find_lifetimes(&m);
        for (int i = 0; i < p->n_values; i++)
            find_size(&m.buffers[i], &m.rows[i]);
        place_ports(&m);
        fill_arena(&m, map.workspaces, map.in_use);
        for (int i = 0; i < p->n_values; i++) {
            map.values[i] = m.buffers[i].root->at;
            map.values[i].offset += (size_t)m.rows[i].column * ms_dtype_size(p->values[i]->desc.dtype);
        }
        if (lowered->pipeline)
            add_slots(&m, lowered->pipeline, &map);
        map.bytes = m.arena.top;
        *out = map;
    }
    ms_pool_free(&m.pool);
    return m.failed ? ms_no_memory(err) : MS_OK;
}
