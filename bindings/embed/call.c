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

typedef struct call {
    const char *function;
    const ms_any *args;
    int n_args;
    ms_any *results;
    int n_results;
} call;

static int call_lua(lua_State *L) {
    const call *c = lua_touserdata(L, 1);
    luaL_checkstack(L, c->n_args + c->n_results + LUA_MINSTACK, "too many values for a call");
    const char *last = push_holder(L, c->function, false);
    if (lua_getfield(L, -1, last) != LUA_TFUNCTION && luaL_getmetafield(L, -1, "__call") == LUA_TNIL)
        ms_lua_error(L, "'%s' is %s, not a function; a script must define it first, and not as a local", c->function,
                     ms_lua_describe(L, -1).text);
    lua_settop(L, 3); /* data, holder, function */
    bool is_method = last > c->function && last[-1] == ':';
    if (is_method)
        lua_pushvalue(L, 2);
    for (int i = 0; i < c->n_args; i++)
        push_any(L, &c->args[i]);
    lua_call(L, c->n_args + is_method, c->n_results);

    lua_createtable(L, c->n_results, 0);
    for (int i = 0; i < c->n_results; i++) {
        to_any(L, 3 + i, c->function, "result", i + 1); /* so that none is written if any is refused */
        lua_pushvalue(L, 3 + i);
        lua_rawseti(L, -2, i + 1);
    }
    lua_rawsetp(L, LUA_REGISTRYINDEX, &results_key);
    for (int i = 0; i < c->n_results; i++)
        c->results[i] = to_any(L, 3 + i, c->function, "result", i + 1);
    return 0;
}

ms_status ms_call(ms_interp *interp, const char *function, const ms_any *args, int n_args, ms_any *results,
                  int n_results, ms_error *err) {
    if (n_args < 0 || n_results < 0 || n_args > MOST_VALUES || n_results > MOST_VALUES)
        return ms_fail(err, MS_EINVAL, "%s: a call has 0 to %d arguments and results, not %d and %d", function,
                       MOST_VALUES, n_args, n_results);
    return ms_interp_protect(interp, call_lua, &(call){function, args, n_args, results, n_results}, err);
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
        ms_lua_error(L, "a C function's name is like 'residual' or 'solver.residual', not '%s'", given->name);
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
        return ms_fail(err, MS_EINVAL, "ms_return is for a function given to ms_register, while Lua is calling it");
    return ms_interp_push(interp, interp->caller, push_result, &value, 1, err);
}
