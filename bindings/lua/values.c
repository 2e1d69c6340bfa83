/* Making userdata, and reading checked values from the stack. */
#include "bindings/lua/binding.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

void ms_lua_define(lua_State *L, const char *type, const luaL_Reg *methods, lua_CFunction release) {
    luaL_newmetatable(L, type);
    if (methods) {
        lua_newtable(L);
        luaL_setfuncs(L, methods, 0);
        lua_setfield(L, -2, "__index");
    }
    if (release) {
        lua_pushcfunction(L, release);
        lua_setfield(L, -2, "__gc");
        lua_pushcfunction(L, release);
        lua_setfield(L, -2, "__close");
    }
    lua_pop(L, 1);
}

void ms_lua_export_type(lua_State *L, const char *type, const char *field, const luaL_Reg *metamethods) {
    luaL_getmetatable(L, type);
    luaL_setfuncs(L, metamethods, 0);
    lua_setfield(L, -2, field);
}

void *ms_lua_new(lua_State *L, const char *type, size_t bytes) {
    void *memory = memset(lua_newuserdatauv(L, bytes, 1), 0, bytes);
    luaL_setmetatable(L, type);
    return memory;
}

void *ms_lua_check_open(lua_State *L, int index, const char *type, const char *what) {
    void *resource = *(void **)luaL_checkudata(L, index, type);
    if (!resource)
        ms_lua_error(L, "this %s is closed", what);
    return resource;
}

void *ms_lua_scratch(lua_State *L, size_t count, size_t item_bytes) {
    size_t bytes;
    if (__builtin_mul_overflow(count, item_bytes, &bytes))
        ms_lua_raise(L, &(ms_error){MS_ENOMEM, "out of memory"});
    return memset(lua_newuserdatauv(L, bytes, 0), 0, bytes);
}

void ms_lua_count_bytes(lua_State *L, size_t bytes) {
    size_t kilobytes = bytes / 1024;
    if (kilobytes > 0 && lua_gc(L, LUA_GCISRUNNING) == 1)
        lua_gc(L, LUA_GCSTEP, kilobytes > INT_MAX ? INT_MAX : (int)kilobytes);
}

ms_text ms_lua_describe(lua_State *L, int index) {
    ms_text out;
    const ms_tensor *tensor = ms_lua_peek_tensor(L, index);
    int type = lua_type(L, index);
    if (tensor) {
        snprintf(out.text, sizeof out.text, "a tensor %.180s", ms_desc_str(&tensor->desc).text);
    } else if (type == LUA_TNONE || type == LUA_TNIL) {
        snprintf(out.text, sizeof out.text, "nil");
    } else if (type == LUA_TSTRING) {
        snprintf(out.text, sizeof out.text, "the string '%.60s'", lua_tostring(L, index));
    } else if (type == LUA_TNUMBER || type == LUA_TBOOLEAN) {
        snprintf(out.text, sizeof out.text, "%s", luaL_tolstring(L, index, NULL));
        lua_pop(L, 1);
    } else if (luaL_getmetafield(L, index, "__name") != LUA_TNIL) {
        const char *name = lua_type(L, -1) == LUA_TSTRING ? lua_tostring(L, -1) : "object";
        snprintf(out.text, sizeof out.text, "%s %.60s", strncmp(name, "ms.", 3) == 0 ? "an" : "a", name);
        lua_pop(L, 1);
    } else {
        snprintf(out.text, sizeof out.text, "a %s", luaL_typename(L, index));
    }
    return out;
}

void ms_lua_wrong_value(lua_State *L, int index, const char *what, const char *wanted) {
    ms_lua_error(L, "%s must be %s, not %s", what, wanted, ms_lua_describe(L, index).text);
}

bool ms_lua_test_integer(lua_State *L, int index, int64_t *out) {
    int whole = 0;
    if (lua_type(L, index) == LUA_TNUMBER)
        *out = lua_tointegerx(L, index, &whole);
    return whole;
}

int64_t ms_lua_check_integer(lua_State *L, int index, const char *what) {
    int64_t value = 0;
    if (!ms_lua_test_integer(L, index, &value))
        ms_lua_wrong_value(L, index, what, "an integer");
    return value;
}

int ms_lua_check_int(lua_State *L, int index, const char *what) {
    int64_t value = ms_lua_check_integer(L, index, what);
    if (value < INT_MIN || value > INT_MAX)
        ms_lua_wrong_value(L, index, what, "a 32-bit integer");
    return (int)value;
}

double ms_lua_check_number(lua_State *L, int index, const char *what) {
    if (lua_type(L, index) != LUA_TNUMBER)
        ms_lua_wrong_value(L, index, what, "a number");
    return lua_tonumber(L, index);
}

const char *ms_lua_check_string(lua_State *L, int index, const char *what) {
    if (lua_type(L, index) != LUA_TSTRING)
        ms_lua_wrong_value(L, index, what, "a string");
    const char *text = lua_tostring(L, index);
    if (strlen(text) != lua_rawlen(L, index))
        ms_lua_error(L, "%s must not contain a zero byte", what);
    return text;
}

ms_dtype ms_lua_check_dtype(lua_State *L, int index, const char *what) {
    ms_dtype dtype;
    ms_error err;
    if (ms_dtype_parse(ms_lua_check_string(L, index, what), &dtype, &err) != MS_OK) {
        ms_wrap(&err, "%s", what);
        ms_lua_raise(L, &err);
    }
    return dtype;
}

ms_desc ms_lua_check_shape(lua_State *L, int index, ms_dtype dtype, const char *what) {
    if (!lua_istable(L, index))
        ms_lua_wrong_value(L, index, what, "a list of sizes such as { 2, 3 }");
    if (lua_rawlen(L, index) > MS_MAX_DIMS)
        ms_lua_error(L, "%s has %llu dimensions; the limit is %d", what, lua_rawlen(L, index), MS_MAX_DIMS);
    ms_desc desc = {.dtype = dtype, .ndim = (int)lua_rawlen(L, index)};
    for (int d = 0; d < desc.ndim; d++) {
        lua_rawgeti(L, index, d + 1);
        if (!ms_lua_test_integer(L, -1, &desc.dims[d]))
            ms_lua_error(L, "%s must hold integers, but its element %d is %s", what, d + 1,
                         ms_lua_describe(L, -1).text);
        lua_pop(L, 1);
    }
    ms_error err;
    if (ms_desc_check(&desc, &err) != MS_OK) {
        ms_wrap(&err, "%s", what);
        ms_lua_raise(L, &err);
    }
    return desc;
}

int *ms_lua_check_ints(lua_State *L, int index, const char *each, int *count) {
    index = lua_absindex(L, index);
    luaL_checktype(L, index, LUA_TTABLE);
    *count = (int)lua_rawlen(L, index);
    int *values = ms_lua_scratch(L, (size_t)*count, sizeof *values);
    for (int i = 0; i < *count; i++) {
        lua_rawgeti(L, index, i + 1);
        values[i] = ms_lua_check_int(L, -1, each);
        lua_pop(L, 1);
    }
    return values;
}

void ms_lua_push_integers(lua_State *L, const int64_t *values, int count) {
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        lua_pushinteger(L, values[i]);
        lua_rawseti(L, -2, i + 1);
    }
}

void ms_lua_push_shape(lua_State *L, const ms_desc *desc) {
    ms_lua_push_integers(L, desc->dims, desc->ndim);
}

void ms_lua_append(lua_State *L) {
    lua_rawseti(L, -2, (lua_Integer)lua_rawlen(L, -2) + 1);
}

void ms_lua_set_integer(lua_State *L, const char *key, int64_t value) {
    lua_pushinteger(L, value);
    lua_setfield(L, -2, key);
}

void ms_lua_set_integers(lua_State *L, const char *key, const int64_t *values, int count) {
    ms_lua_push_integers(L, values, count);
    lua_setfield(L, -2, key);
}

void ms_lua_set_strings(lua_State *L, const char *key, const char *const *values, int count) {
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        lua_pushstring(L, values[i]);
        lua_rawseti(L, -2, i + 1);
    }
    lua_setfield(L, -2, key);
}

void ms_lua_set_number(lua_State *L, const char *key, double value) {
    lua_pushnumber(L, value);
    lua_setfield(L, -2, key);
}

void ms_lua_set_boolean(lua_State *L, const char *key, bool value) {
    lua_pushboolean(L, value);
    lua_setfield(L, -2, key);
}

void ms_lua_set_string(lua_State *L, const char *key, const char *value) {
    lua_pushstring(L, value);
    lua_setfield(L, -2, key);
}

void ms_lua_set_desc(lua_State *L, const ms_desc *desc) {
    ms_lua_set_string(L, "dtype", ms_dtype_name(desc->dtype));
    ms_lua_set_integers(L, "shape", desc->dims, desc->ndim);
}

bool ms_lua_get_boolean(lua_State *L, int table, const char *key) {
    lua_getfield(L, table, key);
    bool value = lua_toboolean(L, -1);
    lua_pop(L, 1);
    return value;
}

int64_t ms_lua_get_integer(lua_State *L, int table, const char *key, int64_t fallback) {
    int64_t value = lua_getfield(L, table, key) == LUA_TNIL ? fallback : ms_lua_check_integer(L, -1, key);
    lua_pop(L, 1);
    return value;
}

double ms_lua_get_number(lua_State *L, int table, const char *key, double fallback) {
    double value = lua_getfield(L, table, key) == LUA_TNIL ? fallback : ms_lua_check_number(L, -1, key);
    lua_pop(L, 1);
    return value;
}

ms_dtype ms_lua_get_dtype(lua_State *L, int table, const char *key) {
    lua_getfield(L, table, key);
    ms_dtype dtype = ms_lua_check_dtype(L, -1, key);
    lua_pop(L, 1);
    return dtype;
}

int ms_lua_get_choice(lua_State *L, int table, const char *key, const char *const choices[]) {
    lua_getfield(L, table, key);
    int choice = luaL_checkoption(L, -1, choices[0], choices);
    lua_pop(L, 1);
    return choice;
}
