#include "vm/files/pickle.h"

#include "vm/files/file.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The names are Python's. */
enum {
    MARK = 0x28,
    EMPTY_TUPLE = 0x29,
    STOP = 0x2e,
    POP = 0x30,
    POP_MARK = 0x31,
    BINBYTES = 0x42,
    SHORT_BINBYTES = 0x43,
    BINFLOAT = 0x47,
    BININT = 0x4a,
    BININT1 = 0x4b,
    BININT2 = 0x4d,
    NONE = 0x4e,
    BINPERSID = 0x51,
    REDUCE = 0x52,
    BINSTRING = 0x54,
    SHORT_BINSTRING = 0x55,
    BINUNICODE = 0x58,
    EMPTY_LIST = 0x5d,
    APPEND = 0x61,
    BUILD = 0x62,
    GLOBAL = 0x63,
    APPENDS = 0x65,
    BINGET = 0x68,
    LONG_BINGET = 0x6a,
    BINPUT = 0x71,
    LONG_BINPUT = 0x72,
    SETITEM = 0x73,
    TUPLE = 0x74,
    SETITEMS = 0x75,
    EMPTY_DICT = 0x7d,
    PROTO = 0x80,
    NEWOBJ = 0x81,
    TUPLE1 = 0x85,
    TUPLE2 = 0x86,
    TUPLE3 = 0x87,
    NEWTRUE = 0x88,
    NEWFALSE = 0x89,
    LONG1 = 0x8a,
    LONG4 = 0x8b,
    SHORT_BINUNICODE = 0x8c,
    EMPTY_SET = 0x8f,
    ADDITEMS = 0x90,
    FROZENSET = 0x91,
    NEWOBJ_EX = 0x92,
    STACK_GLOBAL = 0x93,
    MEMOIZE = 0x94,
    FRAME = 0x95,
    BYTEARRAY8 = 0x96
};

enum { MAX_GLOBAL = 512 };

typedef ms_pickle_value value;

/* A list that also shrinks. */
typedef struct pile {
    value **items;
    int count, most;
} pile;

typedef struct machine {
    ms_pickle_input *input;
    void *source;
    ms_pool *pool;
    ms_pickle *pickle;
    ms_error *err;
    pile stack; /* NULL is a mark */
    pile memo;
    int64_t bytes_read, pushes;
    int max_values;
} machine;

/* The operand that follows an instruction is a little-endian integer of this many bytes. */
static const uint8_t OPERAND_BYTES[256] = {
    [PROTO] = 1,       [FRAME] = 8,           [BININT] = 4,     [BININT1] = 1,
    [BININT2] = 2,     [BINFLOAT] = 8,        [LONG1] = 1,      [LONG4] = 4,
    [BINSTRING] = 4,   [SHORT_BINSTRING] = 1, [BINUNICODE] = 4, [SHORT_BINUNICODE] = 1,
    [BINBYTES] = 4,    [SHORT_BINBYTES] = 1,  [BYTEARRAY8] = 8, [BINGET] = 1,
    [LONG_BINGET] = 4, [BINPUT] = 1,          [LONG_BINPUT] = 4};

#define malformed(m, what)                                                                                             \
    ms_fail((m)->err, MS_EIO, "the pickle is damaged at byte %" PRId64 ": %s", (m)->bytes_read, what)

static ms_status check_room(machine *m, uint64_t bytes) {
    if (bytes > (uint64_t)(MS_PICKLE_MAX_BYTES - m->bytes_read))
        return ms_fail(m->err, MS_EIO, "the pickle is larger than %s, which is the limit",
                       ms_bytes_str(MS_PICKLE_MAX_BYTES).text);
    return MS_OK;
}

static ms_status take(machine *m, void *to, size_t bytes) {
    MS_TRY(check_room(m, bytes));
    m->bytes_read += (int64_t)bytes;
    return bytes ? m->input(m->source, to, bytes, m->err) : MS_OK;
}

static ms_status take_integer(machine *m, size_t bytes, uint64_t *out) {
    uint8_t raw[8];
    MS_TRY(take(m, raw, bytes));
    for (*out = 0; bytes > 0; bytes--)
        *out = *out << 8 | raw[bytes - 1];
    return MS_OK;
}

static ms_status add(machine *m, pile *p, value *v) {
    if (p->count == p->most && !MS_PUSH(m->pool, p->items, p->most, NULL))
        return ms_no_memory(m->err);
    p->items[p->count++] = v;
    return MS_OK;
}

static ms_status push(machine *m, value *v) {
    if (++m->pushes > m->max_values)
        return ms_fail(m->err, MS_EIO, "the pickle has more than %d values, which is the limit", m->max_values);
    return add(m, &m->stack, v);
}

static ms_status push_new(machine *m, value v) {
    value *copy = ms_pool_copy(m->pool, &v, sizeof v);
    return copy ? push(m, copy) : ms_no_memory(m->err);
}

static ms_status peek(machine *m, value **out) {
    *out = m->stack.count > 0 ? m->stack.items[m->stack.count - 1] : NULL;
    return *out ? MS_OK : malformed(m, "an instruction lacks a value");
}

static ms_status pop(machine *m, value **out) {
    MS_TRY(peek(m, out));
    m->stack.count--;
    return MS_OK;
}

enum { TO_MARK = -1 };

/* Pops `count` values, or all down to a mark and that too. They stay valid until the next push. */
static ms_status pop_run(machine *m, int count, pile *run) {
    value *v;
    *run = (pile){0};
    while (count == TO_MARK ? m->stack.count == 0 || m->stack.items[m->stack.count - 1] : run->count < count) {
        MS_TRY(pop(m, &v));
        run->count++;
    }
    run->items = m->stack.items + m->stack.count;
    m->stack.count -= count == TO_MARK;
    return MS_OK;
}

static ms_status extend(machine *m, value *v, const pile *run) {
    for (int i = 0; i < run->count; i++)
        if (!MS_PUSH(m->pool, v->items, v->count, run->items[i]))
            return ms_no_memory(m->err);
    return MS_OK;
}

static ms_status make_list(machine *m, int count) {
    pile run;
    value list = {.kind = MS_PICKLE_LIST};
    MS_TRY(pop_run(m, count, &run));
    MS_TRY(extend(m, &list, &run));
    return push_new(m, list);
}

/* Gives a list or a dict more items. An object keeps those of a dict only. */
static ms_status fill(machine *m, ms_pickle_kind kind, int count) {
    pile run;
    value *target;
    MS_TRY(pop_run(m, count, &run));
    MS_TRY(peek(m, &target));
    if ((target->kind != kind && target->kind != MS_PICKLE_OBJECT) || (kind == MS_PICKLE_DICT && run.count % 2))
        return malformed(m, "items do not fit the value that they are added to");
    return target->kind == kind || kind == MS_PICKLE_DICT ? extend(m, target, &run) : MS_OK;
}

static ms_status read_string(machine *m, ms_pickle_kind kind, uint64_t bytes) {
    MS_TRY(check_room(m, bytes));
    char *text = ms_pool_alloc(m->pool, bytes + 1);
    if (!text)
        return ms_no_memory(m->err);
    MS_TRY(take(m, text, bytes));
    return push_new(m, (value){.kind = kind, .text = text});
}

static ms_status read_long(machine *m, uint64_t bytes) {
    if (bytes > 8)
        return read_string(m, MS_PICKLE_OPAQUE, bytes);
    uint64_t bits, sign = bytes ? (uint64_t)1 << (8 * bytes - 1) : 0;
    MS_TRY(take_integer(m, bytes, &bits));
    return push_new(m, (value){.kind = MS_PICKLE_INTEGER, .integer = (int64_t)((bits ^ sign) - sign)});
}

static ms_status push_float(machine *m, uint64_t swapped) {
    value v = {.kind = MS_PICKLE_FLOAT};
    uint64_t bits = __builtin_bswap64(swapped);
    memcpy(&v.number, &bits, sizeof bits);
    return push_new(m, v);
}

static ms_status push_global(machine *m, const char *name) {
    const char *text = ms_pool_string(m->pool, name);
    return text ? push_new(m, (value){.kind = MS_PICKLE_GLOBAL, .text = text}) : ms_no_memory(m->err);
}

/* Two lines: the module and the name. */
static ms_status read_global(machine *m) {
    char name[MAX_GLOBAL];
    for (int i = 0, lines = 0; i < MAX_GLOBAL; i++) {
        MS_TRY(take(m, &name[i], 1));
        if (name[i] == '\n')
            name[i] = ++lines == 1 ? '.' : '\0';
        if (lines == 2)
            return push_global(m, name);
    }
    return malformed(m, "a class name does not end");
}

static ms_status join_global(machine *m) {
    pile parts;
    char name[MAX_GLOBAL];
    MS_TRY(pop_run(m, 2, &parts));
    if (parts.items[0]->kind != MS_PICKLE_TEXT || parts.items[1]->kind != MS_PICKLE_TEXT)
        return malformed(m, "a class name is not text");
    snprintf(name, sizeof name, "%.200s.%.200s", parts.items[0]->text, parts.items[1]->text);
    return push_global(m, name);
}

/* The class, the arguments and perhaps keywords, which are dropped. */
static ms_status make_object(machine *m, int count) {
    pile parts;
    MS_TRY(pop_run(m, count, &parts));
    if (parts.items[1]->kind != MS_PICKLE_LIST)
        return malformed(m, "an object's arguments are not a tuple");
    const char *class = parts.items[0]->kind == MS_PICKLE_GLOBAL ? parts.items[0]->text : "";
    return push_new(m, (value){.kind = MS_PICKLE_OBJECT, .text = class, .arguments = parts.items[1]});
}

static ms_status set_state(machine *m) {
    value *state, *object;
    MS_TRY(pop(m, &state));
    MS_TRY(peek(m, &object));
    object->state = state;
    return MS_OK;
}

static ms_status make_persistent(machine *m) {
    value *id, *made;
    MS_TRY(pop(m, &id));
    MS_TRY(push_new(m, (value){.kind = MS_PICKLE_PERSISTENT, .arguments = id}));
    MS_TRY(peek(m, &made));
    return MS_PUSH(m->pool, m->pickle->persistent, m->pickle->persistent_count, made) ? MS_OK : ms_no_memory(m->err);
}

/* Python numbers values in order, from 0 or 1, so the memo never outgrows them. */
static ms_status remember(machine *m, uint64_t index) {
    if (index > (uint64_t)m->pushes)
        return malformed(m, "a value is remembered out of order");
    while ((uint64_t)m->memo.count <= index)
        MS_TRY(add(m, &m->memo, NULL));
    return peek(m, &m->memo.items[index]);
}

static ms_status recall(machine *m, uint64_t index) {
    if (index >= (uint64_t)m->memo.count || !m->memo.items[index])
        return malformed(m, "it refers to a value that it has not made");
    return push(m, m->memo.items[index]);
}

static ms_status step(machine *m, uint8_t code, uint64_t operand) {
    pile dropped;
    switch (code) {
    case PROTO:
    case FRAME: return MS_OK;
    case MARK: return push(m, NULL);
    case POP: return pop_run(m, 1, &dropped);
    case POP_MARK: return pop_run(m, TO_MARK, &dropped);
    case NONE: return push_new(m, (value){.kind = MS_PICKLE_NONE});
    case NEWTRUE:
    case NEWFALSE: return push_new(m, (value){.kind = MS_PICKLE_BOOL, .integer = code == NEWTRUE});
    case BININT:
    case BININT1:
    case BININT2: return push_new(m, (value){.kind = MS_PICKLE_INTEGER, .integer = (int32_t)operand});
    case LONG1:
    case LONG4: return read_long(m, operand);
    case BINFLOAT: return push_float(m, operand);
    case BINSTRING:
    case SHORT_BINSTRING:
    case BINUNICODE:
    case SHORT_BINUNICODE: return read_string(m, MS_PICKLE_TEXT, operand);
    case BINBYTES:
    case SHORT_BINBYTES:
    case BYTEARRAY8: return read_string(m, MS_PICKLE_OPAQUE, operand);
    case EMPTY_TUPLE:
    case EMPTY_LIST:
    case EMPTY_SET: return push_new(m, (value){.kind = MS_PICKLE_LIST});
    case EMPTY_DICT: return push_new(m, (value){.kind = MS_PICKLE_DICT});
    case TUPLE1:
    case TUPLE2:
    case TUPLE3: return make_list(m, code - TUPLE1 + 1);
    case TUPLE:
    case FROZENSET: return make_list(m, TO_MARK);
    case APPEND: return fill(m, MS_PICKLE_LIST, 1);
    case APPENDS:
    case ADDITEMS: return fill(m, MS_PICKLE_LIST, TO_MARK);
    case SETITEM: return fill(m, MS_PICKLE_DICT, 2);
    case SETITEMS: return fill(m, MS_PICKLE_DICT, TO_MARK);
    case BINPUT:
    case LONG_BINPUT: return remember(m, operand);
    case MEMOIZE: return remember(m, (uint64_t)m->memo.count);
    case BINGET:
    case LONG_BINGET: return recall(m, operand);
    case GLOBAL: return read_global(m);
    case STACK_GLOBAL: return join_global(m);
    case REDUCE:
    case NEWOBJ: return make_object(m, 2);
    case NEWOBJ_EX: return make_object(m, 3);
    case BUILD: return set_state(m);
    case BINPERSID: return make_persistent(m);
    default:
        return ms_fail(m->err, MS_EIO,
                       "the pickle has the unknown instruction 0x%02x at byte %" PRId64
                       "; protocols 2 to 5 can be read",
                       code, m->bytes_read - 1);
    }
}

static ms_status read_all(int max_values, ms_pickle_input *input, void *source, ms_pool *pool, ms_pickle *out,
                          ms_error *err) {
    machine m = {.input = input, .source = source, .pool = pool, .pickle = out, .err = err, .max_values = max_values};
    *out = (ms_pickle){0};
    for (;;) {
        uint8_t code;
        uint64_t operand;
        MS_TRY(take(&m, &code, 1));
        if (code == STOP)
            return pop(&m, &out->root);
        MS_TRY(take_integer(&m, OPERAND_BYTES[code], &operand));
        MS_TRY(step(&m, code, operand));
    }
}

ms_status ms_unpickle(ms_pickle_input *input, void *source, ms_pool *pool, ms_pickle *out, ms_error *err) {
    return read_all(MS_PICKLE_MAX_VALUES, input, source, pool, out, err);
}

typedef struct span {
    const char *next;
    size_t bytes;
} span;

static ms_status read_span(void *source, void *to, size_t bytes, ms_error *err) {
    span *left = source;
    if (bytes > left->bytes)
        return ms_fail(err, MS_EIO, "the file ends too early; it may be a partial copy");
    memcpy(to, left->next, bytes);
    *left = (span){left->next + bytes, left->bytes - bytes};
    return MS_OK;
}

ms_status ms_unpickle_file(const char *path, int max_values, ms_pool *pool, ms_pickle *out, ms_error *err) {
    char *data;
    size_t bytes;
    MS_TRY(ms_read_file(path, MS_PICKLE_MAX_BYTES, &data, &bytes, err));
    ms_status status = read_all(max_values, read_span, &(span){data, bytes}, pool, out, err);
    free(data);
    return status == MS_OK ? MS_OK : ms_wrap(err, "'%s'", path);
}
