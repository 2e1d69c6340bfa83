/* Files of torch.save, for stdlib/formats/torch.lua. */
#include "vm/files/torch.h"
#include "bindings/lua/files.h"
#include "vm/files/torch_index.h"

#include <string.h>

#define TORCH "ms.TorchFile"
#define INDEX "ms.TorchIndex"

enum { SHORT_LIST = 8 };

static ms_torch *check_file(lua_State *L, int index) {
    return ms_lua_check_open(L, index, TORCH, "PyTorch file");
}

static int l_close(lua_State *L) {
    ms_torch **slot = (ms_torch **)luaL_checkudata(L, 1, TORCH);
    ms_torch_close(*slot);
    *slot = NULL;
    return 0;
}

static void push_view(lua_State *L, int file, const ms_torch_entry *entry) {
    lua_createtable(L, 0, 6);
    lua_pushvalue(L, file);
    lua_setfield(L, -2, "file");
    ms_lua_set_string(L, "dtype", entry->dtype);
    ms_lua_set_integer(L, "storage", entry->view.storage);
    ms_lua_set_integer(L, "offset", entry->view.offset);
    ms_lua_set_integers(L, "shape", entry->view.dims, entry->view.ndim);
    ms_lua_set_integers(L, "strides", entry->view.strides, entry->view.ndim);
}

static void push_setting(lua_State *L, const ms_pickle_value *value);

/* A few numbers or words are spelled out, as in "[1, 2]". */
static void push_list(lua_State *L, const ms_pickle_value *list) {
    bool plain = list->count <= SHORT_LIST;
    for (int i = 0; plain && i < list->count; i++) {
        const ms_pickle_value *item = list->items[i];
        plain = item->kind == MS_PICKLE_INTEGER || item->kind == MS_PICKLE_FLOAT ||
                (item->kind == MS_PICKLE_TEXT && strnlen(item->text, 64) < 64);
    }
    if (!plain) {
        lua_pushfstring(L, "<list of %d>", list->count);
        return;
    }
    lua_pushliteral(L, "[");
    for (int i = 0; i < list->count; i++) {
        lua_pushstring(L, i ? ", " : "");
        push_setting(L, list->items[i]);
        lua_concat(L, 3);
    }
    lua_pushliteral(L, "]");
    lua_concat(L, 2);
}

/* What Lua has no value for becomes a description. Long text is cut, since many entries may share it. */
static void push_setting(lua_State *L, const ms_pickle_value *value) {
    switch (value->kind) {
    case MS_PICKLE_NONE: lua_pushnil(L); break;
    case MS_PICKLE_BOOL: lua_pushboolean(L, value->integer != 0); break;
    case MS_PICKLE_INTEGER: lua_pushinteger(L, value->integer); break;
    case MS_PICKLE_FLOAT: lua_pushnumber(L, value->number); break;
    case MS_PICKLE_TEXT:
    case MS_PICKLE_GLOBAL: lua_pushlstring(L, value->text, strnlen(value->text, MS_TORCH_MAX_NAME)); break;
    case MS_PICKLE_OBJECT: lua_pushfstring(L, "<%s>", value->text); break;
    case MS_PICKLE_LIST: push_list(L, value); break;
    default: lua_pushliteral(L, "<bytes>");
    }
}

/* torch_open(path, start?, bytes?) gives the file, its tensors' views by name, and its other values by name. */
static int l_open(lua_State *L) {
    const char *path = ms_lua_check_path(L, 1, "reading a PyTorch file");
    int64_t start = luaL_optinteger(L, 2, 0), bytes = luaL_optinteger(L, 3, 0);
    lua_settop(L, 1);
    ms_torch **slot = (ms_torch **)ms_lua_new(L, TORCH, sizeof(ms_torch *));
    ms_error err;
    ms_lua_try(L, ms_torch_open(path, start, bytes, slot, &err), &err);
    lua_newtable(L);
    lua_newtable(L);
    int count;
    const ms_torch_entry *entries = ms_torch_entries(*slot, &count);
    for (int i = 0; i < count; i++) {
        if (entries[i].dtype)
            push_view(L, 2, &entries[i]);
        else
            push_setting(L, entries[i].value);
        lua_setfield(L, entries[i].dtype ? 3 : 4, entries[i].name);
    }
    return 3;
}

static int l_close_index(lua_State *L) {
    ms_torch_index *index = luaL_checkudata(L, 1, INDEX);
    ms_pool_free(&index->pool);
    *index = (ms_torch_index){0};
    return 0;
}

static void push_item(lua_State *L, const ms_torch_index_item *item) {
    lua_createtable(L, 0, 4);
    ms_lua_set_string(L, "dtype", item->dtype);
    ms_lua_set_integers(L, "shape", item->shape.items, item->shape.count);
    if (item->unflattened.count > 0)
        ms_lua_set_integers(L, "unflattened", item->unflattened.items, item->unflattened.count);
    lua_createtable(L, item->chunk_count, 0);
    for (int i = 0; i < item->chunk_count; i++) {
        const ms_torch_chunk *chunk = &item->chunks[i];
        lua_createtable(L, 0, 5);
        ms_lua_set_integers(L, "at", chunk->at.items, chunk->at.count);
        ms_lua_set_integers(L, "shape", chunk->shape.items, chunk->shape.count);
        ms_lua_set_string(L, "file", chunk->file);
        ms_lua_set_integer(L, "start", chunk->start);
        ms_lua_set_integer(L, "bytes", chunk->bytes);
        lua_seti(L, -2, i + 1);
    }
    lua_setfield(L, -2, "chunks");
}

/* torch_index(path) gives the items of a distributed checkpoint by name. */
static int l_index(lua_State *L) {
    const char *path = ms_lua_check_path(L, 1, "reading a PyTorch file");
    ms_torch_index *index = ms_lua_new(L, INDEX, sizeof *index);
    lua_toclose(L, -1);
    ms_error err;
    ms_lua_try(L, ms_torch_read_index(path, index, &err), &err);
    lua_createtable(L, 0, index->count);
    for (int i = 0; i < index->count; i++) {
        push_item(L, &index->items[i]);
        lua_setfield(L, -2, index->items[i].name);
    }
    return 1;
}

/* The view on top of the stack. */
static ms_torch_view check_view(lua_State *L, ms_torch **file) {
    int table = lua_gettop(L);
    luaL_checktype(L, table, LUA_TTABLE);
    ms_torch_view view = {.storage = (int)ms_lua_get_integer(L, table, "storage", -1),
                          .offset = ms_lua_get_integer(L, table, "offset", 0)};
    lua_getfield(L, table, "shape");
    ms_desc shape = ms_lua_check_shape(L, table + 1, MS_F32, "a view's shape");
    view.ndim = shape.ndim;
    lua_getfield(L, table, "strides");
    for (int d = 0; d < shape.ndim; d++) {
        lua_geti(L, table + 2, d + 1);
        view.dims[d] = shape.dims[d];
        view.strides[d] = ms_lua_check_integer(L, -1, "a view's stride");
        lua_pop(L, 1);
    }
    lua_getfield(L, table, "file");
    *file = check_file(L, -1);
    lua_settop(L, table);
    return view;
}

/* torch_read(tensor?, view, at, shape, dtype) copies a view into a tensor, from the indices `at`, which count from 0.
 * It returns the tensor, which it makes if there is none yet. The caller must come to fill all of it. */
static int l_read(lua_State *L) {
    lua_settop(L, 5);
    if (lua_isnil(L, 1)) {
        ms_desc desc = ms_lua_check_shape(L, 4, ms_lua_check_dtype(L, 5, "the dtype"), "the shape");
        ms_lua_alloc_tensor(L, &desc);
        lua_replace(L, 1);
    }
    ms_tensor *tensor = ms_lua_check_tensor(L, 1);
    luaL_checktype(L, 3, LUA_TTABLE);
    lua_pushvalue(L, 2);
    ms_torch *file;
    ms_torch_view view = check_view(L, &file);
    int64_t skipped = 0, strides[MS_MAX_DIMS] = {0};
    ms_dense_strides(&tensor->desc, strides);
    luaL_argcheck(L, view.ndim == tensor->desc.ndim, 2, "the view does not fit the shape");
    for (int d = 0; d < view.ndim; d++) {
        lua_geti(L, 3, d + 1);
        int64_t at = ms_lua_check_integer(L, -1, "an index");
        luaL_argcheck(L, at >= 0 && at <= tensor->desc.dims[d] - view.dims[d], 2, "the view does not fit the shape");
        skipped += at * strides[d];
        lua_pop(L, 1);
    }
    size_t element = ms_dtype_size(tensor->desc.dtype);
    char *to = (char *)tensor->data + (size_t)skipped * element;
    ms_error err;
    ms_lua_try(L, ms_torch_read(file, &view, element, to, strides, &err), &err);
    lua_settop(L, 1);
    return 1;
}

static int l_verify(lua_State *L) {
    bool checked;
    ms_error err;
    ms_lua_try(L, ms_torch_verify(check_file(L, 1), &checked, &ms_lua_context(L)->interrupt, &err), &err);
    lua_pushboolean(L, checked);
    return 1;
}

void ms_lua_open_torch(lua_State *L) {
    static const luaL_Reg methods[] = {{"close", l_close}, {"verify", l_verify}, {NULL, NULL}};
    static const luaL_Reg functions[] = {
        {"torch_open", l_open}, {"torch_index", l_index}, {"torch_read", l_read}, {NULL, NULL}};
    ms_lua_define(L, INDEX, NULL, l_close_index);
    ms_lua_define(L, TORCH, methods, l_close);
    luaL_setfuncs(L, functions, 0);
}
