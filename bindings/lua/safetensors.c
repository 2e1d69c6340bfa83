/* Reading and writing safetensors files. */
#include "vm/files/safetensors.h"

#include "bindings/lua/files.h"

#include <inttypes.h>

#define READER "ms.SafetensorsReader"
#define WRITER "ms.SafetensorsWriter"

ms_lua_slice ms_lua_check_slice(lua_State *L, int index, const char *name, const ms_desc *whole) {
    ms_lua_slice slice = {.dim = -1, .desc = *whole};
    if (lua_isnoneornil(L, index))
        return slice;
    int64_t axis = ms_lua_check_integer(L, index, "read: the axis");
    int64_t first = ms_lua_check_integer(L, index + 1, "read: first");
    int64_t last = ms_lua_check_integer(L, index + 2, "read: last");
    if (axis < 1 || axis > whole->ndim || first < 1 || last < first - 1 || last > whole->dims[axis - 1])
        ms_lua_error(L, "read: '%s' is %s, so it has no slice %" PRId64 " to %" PRId64 " of axis %" PRId64, name,
                     ms_shape_str(whole).text, first, last, axis);
    slice.dim = (int)axis - 1;
    slice.first = first - 1;
    slice.count = slice.desc.dims[slice.dim] = last - first + 1;
    return slice;
}

static ms_safetensors *check_open(lua_State *L, int index, const char *type) {
    ms_safetensors *s = luaL_checkudata(L, index, type);
    if (!s->file.path)
        ms_lua_error(L, "this safetensors file is closed");
    return s;
}

ms_safetensors *ms_lua_check_safetensors_writer(lua_State *L, int index) {
    return check_open(L, index, WRITER);
}

static ms_stored_tensor *check_stored(lua_State *L, const ms_safetensors *s) {
    ms_stored_tensor *t;
    ms_error err;
    ms_lua_try(L, ms_safetensors_find(s, ms_lua_check_string(L, 2, "the tensor's name"), &t, &err), &err);
    return t;
}

static int l_close(lua_State *L) {
    ms_safetensors *s = luaL_testudata(L, 1, READER);
    ms_safetensors_close(s ? s : luaL_checkudata(L, 1, WRITER));
    return 0;
}

static void settle(lua_State *L, ms_safetensors *s, ms_status status, const ms_error *err) {
    if (status != MS_OK) {
        ms_safetensors_close(s);
        ms_lua_raise(L, err);
    }
}

static int l_open(lua_State *L) {
    const char *path = ms_lua_check_path(L, 1, "reading a file");
    ms_safetensors *s = ms_lua_new(L, READER, sizeof *s);
    ms_error err;
    settle(L, s, ms_safetensors_open(path, s, &err), &err);
    return 1;
}

static int l_names(lua_State *L) {
    const ms_safetensors *s = check_open(L, 1, READER);
    lua_createtable(L, s->count, 0);
    for (int i = 0; i < s->count; i++) {
        lua_pushstring(L, s->tensors[i].name);
        lua_rawseti(L, -2, i + 1);
    }
    return 1;
}

/* describe(name): { shape, dtype }, or nil. A dtype that we lack keeps the file's word. */
static int l_describe(lua_State *L) {
    const ms_stored_tensor *t = ms_names_get(&check_open(L, 1, READER)->by_name, luaL_checkstring(L, 2));
    lua_pushnil(L);
    if (t) {
        lua_newtable(L);
        ms_lua_set_desc(L, &t->desc);
        if (t->foreign)
            ms_lua_set_string(L, "dtype", t->foreign);
    }
    return 1;
}

/* metadata(key): the header's text for it, or nil. */
static int l_metadata(lua_State *L) {
    lua_pushstring(L, ms_safetensors_metadata(check_open(L, 1, READER), luaL_checkstring(L, 2)));
    return 1;
}

/* read(name, axis, first, last) */
static int l_read(lua_State *L) {
    const ms_safetensors *s = check_open(L, 1, READER);
    const ms_stored_tensor *t = check_stored(L, s);
    ms_lua_slice slice = ms_lua_check_slice(L, 3, t->name, &t->desc);
    void *data = ms_lua_alloc_tensor(L, &slice.desc)->data;
    ms_error err;
    ms_lua_try(L, ms_safetensors_read(s, t, slice.dim, slice.first, slice.count, data, &err), &err);
    return 1;
}

/* create_safetensors(path, { { name, shape, dtype }, ... }, metadata) */
static int l_create(lua_State *L) {
    const char *path = ms_lua_check_path(L, 1, "writing a file");
    luaL_checktype(L, 2, LUA_TTABLE);
    json_t *metadata = lua_isnoneornil(L, 3) ? NULL : ms_lua_check_json(L, 3);
    int count = (int)lua_rawlen(L, 2);
    ms_stored_tensor *tensors = ms_lua_scratch(L, (size_t)count, sizeof *tensors);
    for (int i = 0; i < count; i++) {
        luaL_argexpected(L, lua_rawgeti(L, 2, i + 1) == LUA_TTABLE, 2, "a list of { name, shape, dtype }");
        lua_getfield(L, -1, "name");
        lua_getfield(L, -2, "dtype");
        lua_getfield(L, -3, "shape");
        tensors[i].name = ms_lua_check_string(L, -3, "a tensor's name");
        tensors[i].desc = ms_lua_check_shape(L, lua_gettop(L), ms_lua_check_dtype(L, -2, "its dtype"), "its shape");
        lua_pop(L, 4);
    }
    ms_safetensors *s = ms_lua_new(L, WRITER, sizeof *s);
    ms_error err;
    settle(L, s, ms_safetensors_create(path, tensors, count, metadata, s, &err), &err);
    return 1;
}

/* write(name, tensor): the next elements of that name. */
static int l_write(lua_State *L) {
    ms_safetensors *s = check_open(L, 1, WRITER);
    ms_stored_tensor *t = check_stored(L, s);
    const ms_tensor *given = ms_lua_check_tensor(L, 3);
    if (given->desc.dtype != t->desc.dtype)
        ms_lua_error(L, "write: '%s' is %s, but the tensor is %s", t->name, ms_dtype_name(t->desc.dtype),
                     ms_dtype_name(given->desc.dtype));
    ms_error err;
    ms_lua_try(L, ms_safetensors_append(s, t, given->data, ms_desc_bytes(&given->desc), &err), &err);
    return 0;
}

static int l_commit(lua_State *L) {
    ms_safetensors *s = check_open(L, 1, WRITER);
    ms_error err;
    settle(L, s, ms_safetensors_commit(s, &err), &err);
    return l_close(L);
}

void ms_lua_open_safetensors(lua_State *L) {
    static const luaL_Reg reader[] = {{"names", l_names}, {"describe", l_describe}, {"metadata", l_metadata},
                                      {"read", l_read},   {"close", l_close},       {NULL, NULL}};
    static const luaL_Reg writer[] = {{"write", l_write}, {"commit", l_commit}, {"close", l_close}, {NULL, NULL}};
    static const luaL_Reg functions[] = {{"open_safetensors", l_open}, {"create_safetensors", l_create}, {NULL, NULL}};
    ms_lua_define(L, READER, reader, l_close);
    ms_lua_define(L, WRITER, writer, l_close);
    luaL_setfuncs(L, functions, 0);
}
