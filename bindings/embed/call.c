/* Calls from C to Lua and from Lua to C. */
#include "bindings/embed/interp.h"
#include "bindings/lua/binding.h"

enum { MOST_VALUES = 1 << 16 };

static const char results_key = 0; /* its address names, in the registry, the results of the last ms_call */

static void push_any(lua_State *L, const ms_any *value) {
    ms_error err;
    switch (value->kind) {
    case MS_NIL: lua_pushnil(L); return;
    case MS_BOOLEAN: lua_pushboolean(L, value->boolean); return;
    case MS_INTEGER: lua_pushinteger(L, value->integer); return;
    case MS_NUMBER: lua_pushnumber(L, value->number); return;
    case MS_TEXT: lua_pushlstring(L, value->text, value->length); return;
    case MS_TENSOR: {
        ms_lua_try(L, ms_interp_check_tensor(ms_interp_of(L), value->tensor, &err), &err);
        ms_tensor **slot = ms_lua_new_tensor(L);
        *slot = ms_tensor_retain(value->tensor);
        ms_lua_count_tensor(L, *slot);
        return;
    }
    }
    ms_lua_error(L, "the host gave a value of kind %d, which is not an ms_kind", (int)value->kind);
}

/* `what` and `place` are for the message, as in "result 2". */
static ms_any to_any(lua_State *L, int index, const char *name, const char *what, int place) {
    ms_any value = {.kind = MS_TEXT};
    ms_tensor *tensor = ms_lua_peek_tensor(L, index);
    switch (lua_type(L, index)) {
    case LUA_TNIL: return (ms_any){0};
    case LUA_TBOOLEAN: return ms_any_boolean(lua_toboolean(L, index));
    case LUA_TNUMBER:
        return lua_isinteger(L, index) ? ms_any_integer(lua_tointeger(L, index))
                                       : ms_any_number(lua_tonumber(L, index));
    case LUA_TSTRING: value.text = lua_tolstring(L, index, &value.length); return value;
    default:
        if (!tensor)
            ms_lua_error(L, "%s: %s %d is %s, but C takes only nil, booleans, numbers, strings and tensors", name, what,
                         place, ms_lua_describe(L, index).text);
        return ms_any_tensor(tensor);
    }
}

/* Follows "a.b.c" or "a.b:c" from the globals. Pushes what holds the last part, and returns that part. */
static const char *push_holder(lua_State *L, const char *name, bool make_tables) {
    const char *part = name;
    lua_pushglobaltable(L);
    for (size_t length; length = strcspn(part, ".:"), part[length]; part += length + 1) {
        const char *key = lua_pushlstring(L, part, length);
        if (lua_getfield(L, -2, key) == LUA_TNIL && make_tables) {
            lua_newtable(L);
            lua_replace(L, -2);
            lua_pushvalue(L, -1);
            lua_setfield(L, -4, key);
        }
        if (!lua_istable(L, -1) && !lua_isuserdata(L, -1))
            ms_lua_error(L, "%s: '%s' is %s, not a table", name, key, ms_lua_describe(L, -1).text);
        lua_replace(L, -3);
        lua_pop(L, 1);
    }
    return part;
}

/* Names between commas, within a longer text. */
typedef struct names {
    const char *next;
    int count;
} names;

#define NAME_ENDS " ,{}->"

/* Reads "a, b" at *at, and the spaces around it. False if a name is missing. */
static bool read_names(const char **at, names *out) {
    *out = (names){*at, 0};
    for (;; ++*at) {
        *at += strspn(*at, " ");
        size_t length = strcspn(*at, NAME_ENDS);
        if (length == 0)
            return false;
        out->count++;
        *at += length + strspn(*at + length, " ");
        if (**at != ',')
            return true;
    }
}

static const char *push_next_name(lua_State *L, names *list) {
    const char *name = list->next + strspn(list->next, " ,");
    list->next = name + strcspn(name, NAME_ENDS);
    return lua_pushlstring(L, name, (size_t)(list->next - name));
}

typedef struct call {
    const char *text; /* "function{keys} -> fields" */
    const ms_any *args;
    int n_args;
    ms_any *results;
    int n_results;
    size_t name_length;
    names keys, fields;
} call;

static bool read_call(call *c) {
    const char *arrow = strstr(c->text, "->"), *at = c->text + strcspn(c->text, "{");
    if (arrow && arrow < at)
        at = arrow;
    c->name_length = (size_t)(at - c->text);
    while (*at && c->name_length > 0 && c->text[c->name_length - 1] == ' ')
        c->name_length--;
    if (*at == '{') {
        at++;
        if (!read_names(&at, &c->keys) || *at != '}')
            return false;
        at += 1 + strspn(at + 1, " ");
    }
    if (at == arrow) {
        at += 2;
        if (!read_names(&at, &c->fields))
            return false;
    }
    return !*at;
}

/* Returns how many values it has pushed. */
static int push_arguments(lua_State *L, call *c) {
    int packed = c->keys.count;
    if (packed > 0)
        lua_createtable(L, 0, packed);
    for (int i = 0; i < packed; i++) {
        push_next_name(L, &c->keys);
        push_any(L, &c->args[i]);
        lua_rawset(L, -3);
    }
    for (int i = packed; i < c->n_args; i++)
        push_any(L, &c->args[i]);
    return c->n_args - packed + (packed > 0);
}

static _Noreturn void lacks_field(lua_State *L, int table, const char *function, const char *field) {
    const char *known[64];
    int count = 0;
    for (lua_pushnil(L); lua_next(L, table); lua_pop(L, 1))
        if (lua_type(L, -2) == LUA_TSTRING && count < MS_COUNT(known))
            known[count++] = lua_tostring(L, -2);
    ms_lua_error(L, "%s has run, but its result has no field '%s'%s", function, field,
                 ms_suggest(field, known, count).text);
}

/* Replaces the table on top with its fields. A nil is an error, or a misspelt loss would be read as 0. */
static void spread_fields(lua_State *L, const char *function, names *fields) {
    int table = lua_gettop(L);
    if (!lua_istable(L, table))
        ms_lua_error(L, "%s has run, but its result is %s, not a table with fields", function,
                     ms_lua_describe(L, table).text);
    for (int i = 0; i < fields->count; i++) {
        const char *field = push_next_name(L, fields);
        if (lua_getfield(L, table, field) == LUA_TNIL)
            lacks_field(L, table, function, field);
        lua_remove(L, -2);
    }
    lua_remove(L, table);
}

static int call_lua(lua_State *L) {
    enum { DATA = 1, NAME, HOLDER, FUNCTION, RESULTS = FUNCTION };
    call *c = lua_touserdata(L, DATA);
    luaL_checkstack(L, c->n_args + c->n_results + LUA_MINSTACK, "too many values for a call");
    const char *name = lua_pushlstring(L, c->text, c->name_length), *last = push_holder(L, name, false);
    if (lua_getfield(L, HOLDER, last) != LUA_TFUNCTION && luaL_getmetafield(L, FUNCTION, "__call") == LUA_TNIL)
        ms_lua_error(L, "'%s' is %s, not a function; a script must define it first, and not as a local", name,
                     ms_lua_describe(L, FUNCTION).text);
    lua_settop(L, FUNCTION);
    bool is_method = last > name && last[-1] == ':';
    if (is_method)
        lua_pushvalue(L, HOLDER);
    lua_call(L, is_method + push_arguments(L, c), c->fields.count > 0 ? 1 : c->n_results);
    if (c->fields.count > 0)
        spread_fields(L, name, &c->fields);
    else if (c->n_results == 1 && lua_istable(L, RESULTS))
        ms_lua_error(L, "%s: result 1 is a table; name the field to take, as in \"%s -> loss\"", c->text, c->text);

    lua_createtable(L, c->n_results, 0);
    for (int i = 0; i < c->n_results; i++) {
        to_any(L, RESULTS + i, c->text, "result", i + 1); /* so that none is written if any is refused */
        lua_pushvalue(L, RESULTS + i);
        lua_rawseti(L, -2, i + 1);
    }
    lua_rawsetp(L, LUA_REGISTRYINDEX, &results_key);
    for (int i = 0; i < c->n_results; i++)
        c->results[i] = to_any(L, RESULTS + i, c->text, "result", i + 1);
    return 0;
}

ms_status ms_call(ms_interp *interp, const char *function, const ms_any *args, int n_args, ms_any *results,
                  int n_results, ms_error *err) {
    if (n_args < 0 || n_results < 0 || n_args > MOST_VALUES || n_results > MOST_VALUES)
        return ms_fail(err, MS_EINVAL, "%s: a call has 0 to %d arguments and results, not %d and %d", function,
                       MOST_VALUES, n_args, n_results);
    call c = {.text = function, .args = args, .n_args = n_args, .results = results, .n_results = n_results};
    if (!read_call(&c))
        return ms_fail(err, MS_EINVAL, "a call must look like 'train', or 'trainer:step{x, y} -> loss, lr', not '%s'",
                       function);
    if (c.keys.count > n_args)
        return ms_fail(err, MS_EINVAL, "%s: it names %d arguments, but has %d", function, c.keys.count, n_args);
    if (c.fields.count > 0 && c.fields.count != n_results)
        return ms_fail(err, MS_EINVAL, "%s: it names %d fields, but has room for %d", function, c.fields.count,
                       n_results);
    return ms_interp_protect(interp, call_lua, &c, err);
}

typedef struct callback {
    ms_callback *function;
    void *user;
    const char *name;
} callback;

/* The upvalues are the callback and its name. */
static int l_call_host(lua_State *L) {
    const callback *c = lua_touserdata(L, lua_upvalueindex(1));
    ms_interp *interp = ms_interp_of(L);
    int n_args = lua_gettop(L);
    ms_any *args = ms_lua_scratch(L, (size_t)n_args, sizeof *args);
    for (int i = 0; i < n_args; i++)
        args[i] = to_any(L, i + 1, c->name, "argument", i + 1);

    ms_error err;
    ms_error_set(&err, MS_OK, "it failed");
    lua_State *outer = interp->caller;
    interp->caller = L;
    ms_thread_env_swap(interp->host);
    ms_status status = c->function(interp, c->user, args, n_args, &err);
    ms_thread_env_swap(interp->host);
    interp->caller = outer;
    interp->turn++;
    if (status == MS_OK)
        return lua_gettop(L) - n_args - 1;
    lua_settop(L, 0);
    err.code = status;
    ms_wrap(&err, "%s", c->name);
    ms_lua_raise(L, &err);
}

static int register_callback(lua_State *L) {
    const callback *given = lua_touserdata(L, 1);
    if (!*given->name || strchr(given->name, ':'))
        ms_lua_error(L, "a C function's name must look like 'residual' or 'solver.residual', not '%s'", given->name);
    const char *last = push_holder(L, given->name, true);
    callback *own = ms_lua_scratch(L, 1, sizeof *own);
    *own = (callback){given->function, given->user, lua_pushstring(L, given->name)};
    lua_pushcclosure(L, l_call_host, 2);
    lua_setfield(L, -2, last);
    return 0;
}

ms_status ms_register(ms_interp *interp, const char *name, ms_callback *function, void *user, ms_error *err) {
    return ms_interp_protect(interp, register_callback, &(callback){function, user, name}, err);
}

static int push_result(lua_State *L) {
    push_any(L, lua_touserdata(L, 1));
    return 1;
}

ms_status ms_return(ms_interp *interp, ms_any value, ms_error *err) {
    if (!interp->caller)
        return ms_fail(err, MS_EINVAL,
                       "ms_return can only be called from a function given to ms_register, while Lua is calling it");
    return ms_interp_push(interp, interp->caller, push_result, &value, 1, err);
}
