/* The scope userdata. Each one holds a reference of its own, so closing one leaves the other holders' alone. */
#include "bindings/lua/binding.h"
#include "vm/base/hash.h"
#include "vm/run/shard.h"

#define SCOPE "ms.Scope"

static ms_scope **new_slot(lua_State *L) {
    return (ms_scope **)ms_lua_new(L, SCOPE, sizeof(ms_scope *));
}

ms_scope *ms_lua_check_scope(lua_State *L, int index) {
    ms_scope **slot = (ms_scope **)luaL_testudata(L, index, SCOPE);
    if (!slot)
        ms_lua_wrong_value(L, index, "the scope", "an ms.Scope");
    if (!*slot)
        ms_lua_error(L, "this scope is closed, and its values are gone");
    return *slot;
}

static int l_close(lua_State *L) {
    ms_scope **slot = (ms_scope **)luaL_checkudata(L, 1, SCOPE);
    ms_scope_release(*slot);
    *slot = NULL;
    return 0;
}

static int l_equal(lua_State *L) {
    ms_scope **a = (ms_scope **)luaL_testudata(L, 1, SCOPE), **b = (ms_scope **)luaL_testudata(L, 2, SCOPE);
    lua_pushboolean(L, a && b && *a && *a == *b);
    return 1;
}

/* new_scope(parent) */
static int l_new(lua_State *L) {
    ms_scope *parent = lua_isnoneornil(L, 1) ? NULL : ms_lua_check_scope(L, 1);
    ms_error err;
    ms_lua_try(L, ms_scope_new(parent, new_slot(L), &err), &err);
    return 1;
}

static int l_share(lua_State *L) {
    ms_scope *scope = ms_lua_check_scope(L, 1);
    ms_scope **slot = new_slot(L);
    *slot = ms_scope_retain(scope);
    return 1;
}

static int l_names(lua_State *L) {
    const ms_scope *scope = ms_lua_check_scope(L, 1);
    lua_newtable(L);
    for (int i = 0; i < ms_scope_count(scope); i++) {
        lua_pushstring(L, ms_scope_at(scope, i)->name);
        lua_rawseti(L, -2, i + 1);
    }
    return 1;
}

static const char *check_name(lua_State *L) {
    return ms_lua_check_string(L, 2, "a variable's name");
}

static int l_declare(lua_State *L) {
    ms_entry *entry;
    ms_error err;
    ms_lua_try(L, ms_scope_entry(ms_lua_check_scope(L, 1), check_name(L), &entry, &err), &err);
    return 0;
}

/* Whether the entry's slice is the one that this rank holds on the present mesh and device. */
static bool is_current(lua_State *L, const ms_entry *entry) {
    ms_context *ctx = ms_lua_context(L);
    ms_desc slice;
    if (ms_shard_desc(ctx, &entry->whole, &entry->splits, &slice, NULL, &(ms_error){0}) != MS_OK)
        return false; /* its ring has gone */
    slice = ms_holds(ctx, entry->holders) ? slice : MS_DESC(slice.dtype, 0);
    return entry->tensor->device == ctx->device && ms_same_shape(&slice, &entry->tensor->desc);
}

/* scope_entry(scope, name): nil, or { shape, dtype, splits, holders, current }, which is empty until it holds a tensor.
 * `splits` has { axis, parts, ring_id } by the name of the mesh's axis. */
static int l_entry(lua_State *L) {
    const ms_entry *entry = ms_scope_find(ms_lua_check_scope(L, 1), check_name(L));
    if (!entry)
        return 0;
    lua_newtable(L);
    if (!entry->tensor)
        return 1;
    ms_lua_set_desc(L, &entry->whole);
    ms_lua_set_boolean(L, "current", is_current(L, entry));
    if (entry->holders)
        ms_lua_set_integer(L, "holders", (int64_t)entry->holders);
    lua_newtable(L);
    for (const ms_split *split = entry->splits.at; split < entry->splits.at + entry->splits.count; split++) {
        lua_newtable(L);
        ms_lua_set_integer(L, "axis", split->dim + 1);
        ms_lua_set_integer(L, "parts", split->parts);
        ms_lua_set_integer(L, "ring_id", split->ring_id);
        lua_setfield(L, -2, split->axis);
    }
    lua_setfield(L, -2, "splits");
    return 1;
}

/* scope_sets(scope, name): how often a script has replaced the variable's values. */
static int l_sets(lua_State *L) {
    const ms_entry *entry = ms_scope_find(ms_lua_check_scope(L, 1), check_name(L));
    lua_pushinteger(L, entry ? entry->sets : 0);
    return 1;
}

static ms_entry *check_entry(lua_State *L) {
    ms_entry *entry = ms_scope_find(ms_lua_check_scope(L, 1), check_name(L));
    if (!entry)
        ms_lua_error(L, "the scope has no variable '%s'", check_name(L));
    if (entry->tensor && (entry->splits.count || entry->holders) && !is_current(L, entry))
        ms_lua_error(L, "'%s' was split over the mesh of an earlier ms.init, which is gone", entry->name);
    return entry;
}

/* The smallest of the mesh's rings that has all who hold a part of the entry. */
static int readers_of(const ms_entry *entry) {
    if (ms_is_split_beyond_tp(&entry->splits))
        return MS_RING_WORLD;
    return entry->holders ? MS_RING_MODEL : MS_RING_TP;
}

/* scope_read(scope, name): a host copy of the whole tensor. */
static int l_read(lua_State *L) {
    const ms_entry *entry = check_entry(L);
    if (!entry->tensor)
        ms_lua_error(L, "'%s' holds no tensor; run the program that writes it, or call set_tensor", entry->name);
    if (entry->splits.count || entry->holders)
        ms_lua_handshake(L, readers_of(entry), ms_hash_string(0, entry->name),
                         lua_pushfstring(L, "reading '%s'", entry->name),
                         "every rank must read a split parameter, at the same point");
    ms_tensor **slot = ms_lua_new_tensor(L);
    ms_error err;
    ms_context *ctx = ms_lua_context(L);
    if (ms_holds(ctx, entry->holders))
        ms_lua_try(L, ms_shard_gather(ctx, entry->tensor, &entry->whole, &entry->splits, slot, &err), &err);
    ms_lua_try(L, ms_shard_spread(ctx, entry->holders, &entry->whole, slot, &err), &err);
    ms_lua_count_tensor(L, *slot);
    return 1;
}

/* scope_write(scope, name, tensor): in place, since the storage may be a view of an optimizer's buffer. */
static int l_write(lua_State *L) {
    ms_entry *entry = check_entry(L);
    const ms_tensor *whole = ms_lua_check_tensor(L, 3);
    ms_context *ctx = ms_lua_context(L);
    ms_error err;
    if (entry->state)
        ms_lua_error(L, "'%s' holds the internal state of an op, and cannot be set", entry->name);
    if (!entry->tensor) {
        ms_tensor *copy;
        ms_lua_try(L, ms_tensor_clone(whole, ctx->device, &copy, &err), &err);
        ms_entry_bind(entry, copy);
        ms_tensor_release(copy);
        entry->whole = whole->desc;
        entry->splits = (ms_splits){0};
    } else if (ms_same_shape(&whole->desc, &entry->whole)) {
        if (ms_holds(ctx, entry->holders))
            ms_lua_try(L, ms_shard_fill(ctx, entry->tensor, whole, &entry->splits, &err), &err);
    } else {
        ms_lua_error(L, "'%s' has the shape %s, but the tensor given has %s", entry->name,
                     ms_shape_str(&entry->whole).text, ms_shape_str(&whole->desc).text);
    }
    entry->version++;
    entry->sets++;
    return 0;
}

/* scope_swap(scope, name, other): exchanges the tensors of two entries that are alike. */
static int l_swap(lua_State *L) {
    ms_entry *entry = check_entry(L), *other = ms_scope_find(ms_lua_check_scope(L, 1), luaL_checkstring(L, 3));
    luaL_argcheck(L, other, 3, "no such variable");
    ms_tensor *tensor = entry->tensor;
    entry->tensor = other->tensor;
    other->tensor = tensor;
    return 0;
}

/* scope_alias(scope, name, other_scope, other_name): an entry there for the same memory. It is a view, which no job
 * moves. */
static int l_alias(lua_State *L) {
    const ms_entry *entry = check_entry(L);
    luaL_argcheck(L, entry->tensor, 2, "no such tensor");
    ms_entry *alias;
    ms_tensor *view;
    ms_error err;
    ms_lua_try(L, ms_scope_entry(ms_lua_check_scope(L, 3), luaL_checkstring(L, 4), &alias, &err), &err);
    ms_lua_try(L, ms_tensor_view(entry->tensor, 0, &entry->tensor->desc, &view, &err), &err);
    ms_entry_bind(alias, view);
    ms_tensor_release(view);
    alias->whole = entry->whole;
    alias->splits = entry->splits;
    alias->holders = entry->holders;
    return 0;
}

void ms_lua_open_scope(lua_State *L) {
    static const luaL_Reg methods[] = {{"close", l_close}, {"names", l_names}, {NULL, NULL}};
    static const luaL_Reg metamethods[] = {{"__eq", l_equal}, {NULL, NULL}};
    static const luaL_Reg functions[] = {{"new_scope", l_new},         {"share_scope", l_share},
                                         {"scope_declare", l_declare}, {"scope_entry", l_entry},
                                         {"scope_read", l_read},       {"scope_write", l_write},
                                         {"scope_swap", l_swap},       {"scope_sets", l_sets},
                                         {"scope_alias", l_alias},     {NULL, NULL}};
    ms_lua_define(L, SCOPE, methods, l_close);
    ms_lua_export_type(L, SCOPE, "Scope", metamethods);
    luaL_setfuncs(L, functions, 0);
}
