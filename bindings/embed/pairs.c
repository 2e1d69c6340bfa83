/* A `pairs` with one order in every process. Lua's own depends on a random seed and on a table's history, so ranks
 * that walk equal tables would match up different values in their collectives. */
#include "bindings/embed/interp.h"

#include <lauxlib.h>
#include <stdlib.h>

enum { NUMBER, STRING, BOOLEAN, OTHER };

typedef struct key {
    long double number; /* holds any integer or float. For OTHER it is the place in Lua's own order */
    const char *text;
    size_t length;
    int kind, index; /* in the list of keys, which keeps `text` alive */
} key;

typedef struct walk {
    int count, done;
    key keys[];
} walk;

static key read_key(lua_State *L, int at, int index) {
    key k = {.kind = OTHER, .number = index, .index = index};
    if (lua_type(L, at) == LUA_TSTRING) {
        k.kind = STRING;
        k.text = lua_tolstring(L, at, &k.length);
    } else if (lua_type(L, at) == LUA_TNUMBER) {
        k.kind = NUMBER;
        k.number = lua_isinteger(L, at) ? (long double)lua_tointeger(L, at) : (long double)lua_tonumber(L, at);
    } else if (lua_isboolean(L, at)) {
        k.kind = BOOLEAN;
        k.number = lua_toboolean(L, at);
    }
    return k;
}

static int compare(const void *first, const void *second) {
    const key *a = first, *b = second;
    if (a->kind != b->kind)
        return a->kind - b->kind;
    if (a->kind != STRING)
        return (a->number > b->number) - (a->number < b->number);
    int order = memcmp(a->text, b->text, a->length < b->length ? a->length : b->length);
    return order != 0 ? order : (a->length > b->length) - (a->length < b->length);
}

/* Counts the keys of the table at 1. A list, and any table with one key, is in order as it is. */
static int count_keys(lua_State *L, bool *in_order) {
    int count = 0;
    key last = {0};
    *in_order = true;
    for (lua_pushnil(L); lua_next(L, 1); lua_pop(L, 1)) {
        key k = read_key(L, -2, ++count);
        *in_order = *in_order && (count == 1 || compare(&last, &k) < 0);
        last = k;
    }
    return count;
}

#define KEYS lua_upvalueindex(1)

static bool is_given_key(lua_State *L, const key *k) {
    lua_rawgeti(L, KEYS, k->index);
    bool equal = lua_rawequal(L, -1, 2);
    lua_pop(L, 1);
    return equal;
}

/* Called as `next` is. Its upvalues are the list of keys and their walk. A field that has been cleared is left out. */
static int l_step(lua_State *L) {
    walk *w = lua_touserdata(L, lua_upvalueindex(2));
    luaL_checktype(L, 1, LUA_TTABLE);
    if (lua_isnoneornil(L, 2)) {
        w->done = 0;
    } else if (w->done == 0 || !is_given_key(L, &w->keys[w->done - 1])) {
        int at = 0;
        while (at < w->count && !is_given_key(L, &w->keys[at]))
            at++;
        if (at == w->count)
            return luaL_error(L, "invalid key to 'next'");
        w->done = at + 1;
    }
    while (w->done < w->count) {
        lua_rawgeti(L, KEYS, w->keys[w->done++].index);
        lua_pushvalue(L, -1);
        if (lua_rawget(L, 1) != LUA_TNIL)
            return 2;
        lua_pop(L, 2);
    }
    lua_pushnil(L);
    return 1;
}

static void push_step(lua_State *L, int expected) {
    lua_createtable(L, expected, 0);
    int list = lua_gettop(L), count = 0; /* counted again, since allocating may have run finalizers */
    for (lua_pushnil(L); lua_next(L, 1); lua_rawseti(L, list, ++count))
        lua_copy(L, -2, -1);
    walk *w = lua_newuserdatauv(L, sizeof *w + (size_t)count * sizeof(key), 0);
    *w = (walk){.count = count};
    for (int i = 0; i < count; i++) {
        lua_rawgeti(L, list, i + 1);
        w->keys[i] = read_key(L, -1, i + 1);
        lua_pop(L, 1);
    }
    qsort(w->keys, (size_t)count, sizeof(key), compare);
    lua_pushcclosure(L, l_step, 2);
}

static int three_results(lua_State *L, int status, lua_KContext context) {
    (void)L, (void)status, (void)context;
    return 3;
}

/* The upvalue is `next`. */
static int l_pairs(lua_State *L) {
    luaL_checkany(L, 1);
    if (luaL_getmetafield(L, 1, "__pairs") != LUA_TNIL) {
        lua_pushvalue(L, 1);
        lua_callk(L, 1, 3, 0, three_results);
        return 3;
    }
    bool in_order = true;
    int count = lua_istable(L, 1) ? count_keys(L, &in_order) : 0;
    if (in_order)
        lua_pushvalue(L, lua_upvalueindex(1));
    else
        push_step(L, count);
    lua_pushvalue(L, 1);
    lua_pushnil(L);
    return 3;
}

void ms_interp_order_pairs(lua_State *L) {
    lua_getglobal(L, "next");
    lua_pushcclosure(L, l_pairs, 1);
    lua_setglobal(L, "pairs");
}
