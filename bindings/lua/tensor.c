/* The tensor userdata. Lua's tensors are on the host and never change, so views and constants may share memory.
 * A host program's buffer is the exception to both: on a GPU, it is downloaded if anything but a run reads it. */
#include "bindings/lua/binding.h"

#include <inttypes.h>
#include <string.h>

#define TENSOR "ms.Tensor"

ms_tensor *ms_lua_peek_tensor(lua_State *L, int index) {
    ms_tensor **slot = (ms_tensor **)luaL_testudata(L, index, TENSOR);
    if (!slot)
        return NULL;
    if (!*slot)
        ms_lua_error(L, "this tensor has been freed");
    ms_error err;
    ms_lua_try(L, ms_tensor_check_loan(*slot, &err), &err);
    return *slot;
}

ms_tensor *ms_lua_test_tensor(lua_State *L, int index) {
    ms_tensor *tensor = ms_lua_peek_tensor(L, index);
    ms_error err;
    if (tensor)
        ms_lua_try(L, ms_tensor_on_host(tensor, ms_lua_context(L)->host, &tensor, &err), &err);
    return tensor;
}

ms_tensor *ms_lua_check_tensor(lua_State *L, int index) {
    ms_tensor *tensor = ms_lua_test_tensor(L, index);
    if (!tensor)
        ms_lua_error(L, "expected a tensor, not %s", ms_lua_describe(L, index).text);
    return tensor;
}

/* For a use that reads no element. */
static ms_tensor *check_in_place(lua_State *L, int index) {
    ms_tensor *tensor = ms_lua_peek_tensor(L, index);
    return tensor ? tensor : ms_lua_check_tensor(L, index);
}

static ms_tensor *check_feed(lua_State *L, int index) {
    ms_tensor *tensor = check_in_place(L, index);
    return !tensor->device->is_host && tensor->device == ms_lua_context(L)->device ? tensor
                                                                                   : ms_lua_check_tensor(L, index);
}

ms_tensor **ms_lua_new_tensor(lua_State *L) {
    return (ms_tensor **)ms_lua_new(L, TENSOR, sizeof(ms_tensor *));
}

void ms_lua_count_tensor(lua_State *L, const ms_tensor *filled) {
    if (filled && !filled->base)
        ms_lua_count_bytes(L, ms_desc_bytes(&filled->desc));
}

ms_tensor *ms_lua_alloc_tensor(lua_State *L, const ms_desc *desc) {
    ms_tensor **slot = ms_lua_new_tensor(L);
    ms_error err;
    ms_lua_try(L, ms_desc_check(desc, &err), &err);
    ms_lua_try(L, ms_tensor_new(ms_lua_context(L)->host, desc, slot, &err), &err);
    ms_lua_count_tensor(L, *slot);
    return *slot;
}

static ms_tensor **check_list(lua_State *L, int index, ms_tensor *(*check)(lua_State *, int), int *count) {
    luaL_checktype(L, index, LUA_TTABLE);
    *count = (int)lua_rawlen(L, index);
    ms_tensor **tensors = (ms_tensor **)ms_lua_scratch(L, (size_t)*count, sizeof(ms_tensor *));
    for (int i = 0; i < *count; i++) {
        lua_rawgeti(L, index, i + 1);
        tensors[i] = lua_toboolean(L, -1) ? check(L, -1) : NULL;
        lua_pop(L, 1);
    }
    return tensors;
}

ms_tensor **ms_lua_check_tensors(lua_State *L, int index, int *count) {
    return check_list(L, index, ms_lua_check_tensor, count);
}

ms_tensor **ms_lua_check_feeds(lua_State *L, int index, int *count) {
    return check_list(L, index, check_feed, count);
}

ms_tensor **ms_lua_new_tensors(lua_State *L, int count) {
    ms_tensor **results = (ms_tensor **)ms_lua_scratch(L, (size_t)count, sizeof(ms_tensor *));
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        ms_lua_new_tensor(L);
        lua_rawseti(L, -2, i + 1);
    }
    return results;
}

void ms_lua_fill_tensors(lua_State *L, ms_tensor *const *results, int count) {
    for (int i = 0; i < count; i++) {
        lua_rawgeti(L, -1, i + 1);
        *(ms_tensor **)lua_touserdata(L, -1) = results[i];
        lua_pop(L, 1);
    }
    for (int i = 0; i < count; i++)
        ms_lua_count_tensor(L, results[i]);
}

static int l_release(lua_State *L) {
    ms_tensor **slot = (ms_tensor **)luaL_checkudata(L, 1, TENSOR);
    ms_tensor_release(*slot);
    *slot = NULL;
    return 0;
}

/* Rows [first, first + count) of `tensor`, from 0. With `drop`, the one row loses its first dimension. */
static int push_rows(lua_State *L, ms_tensor *tensor, int64_t first, int64_t count, bool drop) {
    ms_desc desc = tensor->desc;
    size_t row_bytes = (size_t)ms_span(&desc, 1, desc.ndim) * ms_dtype_size(desc.dtype);
    desc.dims[0] = count;
    if (drop) {
        desc.ndim--;
        memmove(desc.dims, desc.dims + 1, sizeof *desc.dims * (size_t)desc.ndim);
        desc.dims[desc.ndim] = 0;
    }
    ms_error err;
    ms_lua_try(L, ms_tensor_view(tensor, (size_t)first * row_bytes, &desc, ms_lua_new_tensor(L), &err), &err);
    return 1;
}

static int64_t row_count(lua_State *L, const ms_tensor *tensor) {
    if (tensor->desc.ndim == 0)
        ms_lua_error(L, "a scalar has no rows; :item() gives its value");
    return tensor->desc.dims[0];
}

/* rows(tensor, first, last) */
static int l_rows(lua_State *L) {
    ms_tensor *tensor = check_in_place(L, 1);
    int64_t rows = row_count(L, tensor), first = ms_lua_check_integer(L, 2, "rows: first");
    int64_t last = lua_isnoneornil(L, 3) ? -1 : ms_lua_check_integer(L, 3, "rows: last");
    int64_t from = first < 0 ? rows + first + 1 : first, to = last < 0 ? rows + last + 1 : last;
    if (from < 1 || to > rows || to < from - 1)
        ms_lua_error(L, "rows: %" PRId64 " to %" PRId64 " is not a range of rows of %s; rows count from 1", first, last,
                     ms_shape_str(&tensor->desc).text);
    return push_rows(L, tensor, from - 1, to - from + 1, false);
}

static int push_row(lua_State *L, ms_tensor *tensor) {
    int64_t rows = row_count(L, tensor), given = ms_lua_check_integer(L, 2, "a tensor's index");
    int64_t row = given < 0 ? rows + given + 1 : given;
    if (row < 1 || row > rows)
        ms_lua_error(L, "there is no row %" PRId64 " in %s; rows count from 1", given,
                     ms_shape_str(&tensor->desc).text);
    return push_rows(L, tensor, row - 1, 1, true);
}

static int l_index(lua_State *L) {
    ms_tensor *tensor = check_in_place(L, 1);
    if (lua_type(L, 2) != LUA_TSTRING)
        return push_row(L, tensor);
    const char *key = lua_tostring(L, 2);
    if (strcmp(key, "shape") == 0)
        ms_lua_push_shape(L, &tensor->desc);
    else if (strcmp(key, "dtype") == 0)
        lua_pushstring(L, ms_dtype_name(tensor->desc.dtype));
    else if (strcmp(key, "ndim") == 0)
        lua_pushinteger(L, tensor->desc.ndim);
    else if (luaL_getmetafield(L, 1, "methods") != LUA_TNIL)
        lua_getfield(L, -1, key);
    else
        lua_pushnil(L);
    return 1;
}

void ms_lua_open_tensor(lua_State *L) {
    /* No __close: a tensor may have other users. */
    static const luaL_Reg metamethods[] = {{"__index", l_index}, {"__gc", l_release}, {NULL, NULL}};
    static const luaL_Reg functions[] = {{"rows", l_rows}, {NULL, NULL}};
    ms_lua_define(L, TENSOR, NULL, NULL);
    ms_lua_export_type(L, TENSOR, "Tensor", metamethods);
    luaL_setfuncs(L, functions, 0);
}
