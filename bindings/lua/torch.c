/* Files of torch.save, for stdlib/formats/torch.lua. */
#include "vm/files/torch.h"
#include "bindings/lua/binding.h"

#include <string.h>

#define TORCH "ms.TorchFile"

static ms_torch *check_file(lua_State *L, int index) {
    ms_torch *file = *(ms_torch **)luaL_checkudata(L, index, TORCH);
    if (!file)
        ms_lua_error(L, "this file has been closed");
    return file;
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
    ms_lua_push_integers(L, entry->view.dims, entry->view.ndim);
    lua_setfield(L, -2, "shape");
    ms_lua_push_integers(L, entry->view.strides, entry->view.ndim);
    lua_setfield(L, -2, "strides");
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
    case MS_PICKLE_LIST: lua_pushfstring(L, "<list of %d>", value->count); break;
    default: lua_pushliteral(L, "<bytes>");
    }
}

/* torch_open(path) gives the file, its tensors' views by name, and its other values by name. */
static int l_open(lua_State *L) {
    ms_lua_need_files(L, "reading a PyTorch file");
    const char *path = ms_lua_check_string(L, 1, "the path");
    lua_settop(L, 1);
    ms_torch **slot = (ms_torch **)ms_lua_new(L, TORCH, sizeof(ms_torch *));
    ms_error err;
    ms_lua_try(L, ms_torch_open(path, slot, &err), &err);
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

/* torch_read(views, axis, shape, dtype) joins the views along the axis, straight into the one tensor that it makes. */
static int l_read(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTABLE);
    int64_t axis = ms_lua_check_integer(L, 2, "the axis") - 1, filled = 0, strides[MS_MAX_DIMS] = {0};
    ms_desc desc = ms_lua_check_shape(L, 3, ms_lua_check_dtype(L, 4, "the dtype"), "the shape");
    luaL_argcheck(L, axis >= 0 && axis < desc.ndim, 2, "no such axis");
    ms_tensor *tensor = ms_lua_alloc_tensor(L, &desc);
    size_t element = ms_dtype_size(desc.dtype);
    ms_dense_strides(&desc, strides);
    for (lua_Integer i = 1; lua_geti(L, 1, i) != LUA_TNIL; i++) {
        ms_torch *file;
        ms_torch_view view = check_view(L, &file);
        for (int d = 0; d < desc.ndim; d++) {
            bool fits = d == axis ? view.dims[d] <= desc.dims[d] - filled : view.dims[d] == desc.dims[d];
            luaL_argcheck(L, fits && view.ndim == desc.ndim, 1, "a view does not fit the shape");
        }
        char *to = (char *)tensor->data + (size_t)(filled * strides[axis]) * element;
        ms_error err;
        ms_lua_try(L, ms_torch_read(file, &view, element, to, strides, &err), &err);
        filled += view.dims[axis];
        lua_pop(L, 1);
    }
    luaL_argcheck(L, filled == desc.dims[axis], 1, "the views do not fill the shape");
    lua_pop(L, 1);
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
    static const luaL_Reg functions[] = {{"torch_open", l_open}, {"torch_read", l_read}, {NULL, NULL}};
    ms_lua_define(L, TORCH, methods, l_close);
    luaL_setfuncs(L, functions, 0);
}
