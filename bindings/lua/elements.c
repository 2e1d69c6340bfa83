/* Moves elements between tensors and Lua's tables and strings. */
#include "bindings/lua/binding.h"
#include "kernels/formulas/convert.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

/* Leaves `tensor`, which is on top of the stack, there, or pushes its copy in another dtype. */
static ms_tensor *cast_top(lua_State *L, ms_tensor *tensor, ms_dtype dtype) {
    if (tensor->desc.dtype == dtype)
        return tensor;
    ms_tensor **copy = ms_lua_new_tensor(L);
    ms_error err;
    ms_lua_try(L, ms_tensor_cast(tensor, dtype, copy, &err), &err);
    ms_lua_count_tensor(L, *copy);
    return *copy;
}

/* The dtype in which C reads and writes elements of `dtype`. */
static ms_dtype plain_dtype(ms_dtype dtype) {
    return ms_is_float(dtype) ? MS_F32 : dtype;
}

typedef struct filler {
    ms_tensor *tensor;
    int64_t next, path[MS_MAX_DIMS];
} filler;

static _Noreturn void refuse_element(lua_State *L, const filler *f, int depth, const char *wanted) {
    char where[32 * MS_MAX_DIMS] = "data";
    for (int d = 0; d < depth; d++)
        snprintf(where + strlen(where), sizeof where - strlen(where), "[%" PRId64 "]", f->path[d]);
    if (lua_istable(L, -1))
        ms_lua_error(
            L, "tensor: %s has %llu elements, but the first elements imply the shape %s; make the lists equally long",
            where, lua_rawlen(L, -1), ms_shape_str(&f->tensor->desc).text);
    ms_lua_error(L, "tensor: %s must be %s, not %s", where, wanted, ms_lua_describe(L, -1).text);
}

static void store_element(lua_State *L, filler *f) {
    void *data = f->tensor->data;
    int depth = f->tensor->desc.ndim, type = lua_type(L, -1);
    int64_t whole;
    switch (f->tensor->desc.dtype) {
    case MS_BOOL:
        if (type != LUA_TBOOLEAN && type != LUA_TNUMBER)
            refuse_element(L, f, depth, "a boolean");
        ((uint8_t *)data)[f->next++] = type == LUA_TBOOLEAN ? lua_toboolean(L, -1) : lua_tonumber(L, -1) != 0;
        break;
    case MS_I64:
        if (!ms_lua_test_integer(L, -1, &whole))
            refuse_element(L, f, depth, "an integer");
        ((int64_t *)data)[f->next++] = whole;
        break;
    case MS_I32:
        if (!ms_lua_test_integer(L, -1, &whole) || whole < INT32_MIN || whole > INT32_MAX)
            refuse_element(L, f, depth, "a 32-bit integer");
        ((int32_t *)data)[f->next++] = (int32_t)whole;
        break;
    default:
        if (type != LUA_TNUMBER)
            refuse_element(L, f, depth, "a number");
        ((float *)data)[f->next++] = (float)lua_tonumber(L, -1);
    }
}

static void fill(lua_State *L, filler *f, int depth) {
    const ms_desc *desc = &f->tensor->desc;
    if (depth == desc->ndim) {
        store_element(L, f);
        return;
    }
    if (!lua_istable(L, -1) || (int64_t)lua_rawlen(L, -1) != desc->dims[depth])
        refuse_element(L, f, depth, "a table");
    for (int64_t i = 1; i <= desc->dims[depth]; i++) {
        f->path[depth] = i;
        lua_rawgeti(L, -1, i);
        fill(L, f, depth + 1);
        lua_pop(L, 1);
    }
}

/* Follows the first elements down. The dtype is bool if they end in a boolean. */
static ms_desc measure(lua_State *L, int index) {
    ms_desc desc = {.dtype = MS_F32};
    int top = lua_gettop(L);
    for (lua_pushvalue(L, index); lua_istable(L, -1); lua_rawgeti(L, -1, 1)) {
        if (desc.ndim == MS_MAX_DIMS)
            ms_lua_error(L, "tensor: the tables are nested more than %d deep, which is the limit", MS_MAX_DIMS);
        desc.dims[desc.ndim] = (int64_t)lua_rawlen(L, -1);
        lua_pushnil(L);
        if (desc.dims[desc.ndim++] == 0 && lua_next(L, -2))
            ms_lua_error(L, "tensor: the data must be lists that start at 1, but one has the key %s",
                         luaL_tolstring(L, -2, NULL));
        lua_settop(L, top + desc.ndim);
    }
    if (lua_isboolean(L, -1))
        desc.dtype = MS_BOOL;
    lua_settop(L, top);
    return desc;
}

/* tensor(data, dtype) */
static int l_tensor(lua_State *L) {
    lua_settop(L, 2);
    luaL_checkstack(L, 2 * MS_MAX_DIMS + LUA_MINSTACK, "reading nested tables");
    ms_tensor *given = ms_lua_test_tensor(L, 1);
    ms_desc desc = given ? given->desc : measure(L, 1);
    bool wide = lua_type(L, 2) == LUA_TSTRING && strcmp(lua_tostring(L, 2), "float64") == 0;
    ms_dtype dtype = wide ? MS_F32 : lua_isnil(L, 2) ? desc.dtype : ms_lua_check_dtype(L, 2, "tensor: the dtype");
    if (given && given->desc.dtype == dtype && ms_tenure_of(given) == MS_LENT) { /* the host may change that one */
        ms_error err;
        ms_lua_try(L, ms_tensor_copy(ms_lua_alloc_tensor(L, &desc), given, &err), &err);
        return 1;
    }
    if (given) {
        lua_settop(L, 1);
        cast_top(L, given, dtype);
        return 1;
    }
    desc.dtype = plain_dtype(dtype);
    filler f = {.tensor = ms_lua_alloc_tensor(L, &desc)};
    lua_pushvalue(L, 1);
    fill(L, &f, 0);
    lua_pop(L, 1);
    cast_top(L, f.tensor, dtype);
    return 1;
}

static void push_elements(lua_State *L, const ms_tensor *tensor, int depth, int64_t *next) {
    const ms_desc *desc = &tensor->desc;
    if (depth < desc->ndim) {
        if (desc->dims[depth] > INT_MAX)
            ms_lua_error(L, "totable: %s is too large for a table; take some rows first", ms_shape_str(desc).text);
        lua_createtable(L, (int)desc->dims[depth], 0);
        for (int64_t i = 1; i <= desc->dims[depth]; i++) {
            push_elements(L, tensor, depth + 1, next);
            lua_rawseti(L, -2, i);
        }
        return;
    }
    int64_t at = (*next)++;
    switch (desc->dtype) {
    case MS_BOOL: lua_pushboolean(L, ((const uint8_t *)tensor->data)[at]); break;
    case MS_I64: lua_pushinteger(L, ((const int64_t *)tensor->data)[at]); break;
    case MS_I32: lua_pushinteger(L, ((const int32_t *)tensor->data)[at]); break;
    default: lua_pushnumber(L, ((const float *)tensor->data)[at]);
    }
}

static int push_from(lua_State *L, ms_tensor *tensor, int depth) {
    int64_t next = 0;
    lua_settop(L, 1);
    push_elements(L, cast_top(L, tensor, plain_dtype(tensor->desc.dtype)), depth, &next);
    return 1;
}

static int l_totable(lua_State *L) {
    return push_from(L, ms_lua_check_tensor(L, 1), 0);
}

static int l_item(lua_State *L) {
    ms_tensor *tensor = ms_lua_check_tensor(L, 1);
    if (ms_numel(&tensor->desc) != 1)
        ms_lua_error(L, "item: the tensor must have one element, but its shape is %s; use :totable()",
                     ms_shape_str(&tensor->desc).text);
    return push_from(L, tensor, tensor->desc.ndim);
}

static int l_bytes(lua_State *L) {
    const ms_tensor *tensor = ms_lua_check_tensor(L, 1);
    lua_pushlstring(L, tensor->data, ms_desc_bytes(&tensor->desc));
    return 1;
}

/* Strings may be unaligned, hence the memcpy. */
#define WIDEN(name, stored_type, wide_type)                                                                            \
    static void name(void *to, const char *from, int64_t count) {                                                      \
        for (int64_t i = 0; i < count; i++) {                                                                          \
            stored_type value;                                                                                         \
            memcpy(&value, from + (size_t)i * sizeof value, sizeof value);                                             \
            ((wide_type *)to)[i] = (wide_type)value;                                                                   \
        }                                                                                                              \
    }
WIDEN(read_uint8, uint8_t, int64_t)
WIDEN(read_int8, int8_t, int64_t) /* NOLINT(bugprone-signed-char-misuse,cert-str34-c): the sign is wanted */
WIDEN(read_uint16, uint16_t, int64_t)
WIDEN(read_int16, int16_t, int64_t)
WIDEN(read_uint32, uint32_t, int64_t)
WIDEN(read_float64, double, float)
WIDEN(read_bool, uint8_t, bool)

/* Not by way of float32, which has too few digits. Like a cast, it truncates and saturates, and NaN gives 0. */
static void read_float64_whole(void *to, const char *from, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        double value;
        memcpy(&value, from + (size_t)i * sizeof value, sizeof value);
        ((int64_t *)to)[i] = ms_saturate_i64(value);
    }
}

/* How elements lie in a string. Without `read` they are copied as they are. */
typedef struct storage {
    const char *name;
    size_t bytes;
    ms_dtype dtype;
    void (*read)(void *to, const char *from, int64_t count);
} storage;

static storage check_storage(lua_State *L, int index) {
    static const storage known[] = {
        {"float32", 4, MS_F32, NULL},     {"bfloat16", 2, MS_BF16, NULL},     {"float16", 2, MS_F16, NULL},
        {"int64", 8, MS_I64, NULL},       {"int32", 4, MS_I32, NULL},         {"bool", 1, MS_BOOL, read_bool},
        {"uint8", 1, MS_I64, read_uint8}, {"int8", 1, MS_I64, read_int8},     {"uint16", 2, MS_I64, read_uint16},
        {"int16", 2, MS_I64, read_int16}, {"uint32", 4, MS_I64, read_uint32}, {"float64", 8, MS_F32, read_float64}};
    const char *name = ms_lua_check_string(L, index, "from_bytes: the stored type"), *names[MS_COUNT(known)];
    for (int i = 0; i < MS_COUNT(known); i++) {
        names[i] = known[i].name;
        if (strcmp(name, names[i]) == 0)
            return known[i];
    }
    ms_lua_error(L, "from_bytes: unknown stored type '%s'%s", name, ms_suggest(name, names, MS_COUNT(known)).text);
}

/* from_bytes(bytes, shape, stored, dtype) */
static int l_from_bytes(lua_State *L) {
    lua_settop(L, 4);
    if (lua_type(L, 1) != LUA_TSTRING)
        ms_lua_wrong_value(L, 1, "from_bytes: the data", "a string");
    size_t length;
    const char *bytes = lua_tolstring(L, 1, &length);
    storage stored = check_storage(L, 3);
    ms_dtype dtype = lua_isnil(L, 4) ? stored.dtype : ms_lua_check_dtype(L, 4, "from_bytes: the dtype");
    if (stored.read == read_float64 && ms_is_integer(dtype))
        stored = (storage){stored.name, stored.bytes, MS_I64, read_float64_whole};
    ms_desc desc = lua_isnil(L, 2) ? MS_DESC(stored.dtype, (int64_t)(length / stored.bytes))
                                   : ms_lua_check_shape(L, 2, stored.dtype, "from_bytes: the shape");
    size_t needed = (size_t)ms_numel(&desc) * stored.bytes;
    if (needed != length)
        ms_lua_error(L, "from_bytes: %s%s takes %zu bytes, but the string has %zu", stored.name,
                     ms_shape_str(&desc).text, needed, length);
    ms_tensor *tensor = ms_lua_alloc_tensor(L, &desc);
    if (stored.read)
        stored.read(tensor->data, bytes, ms_numel(&desc));
    else
        memcpy(tensor->data, bytes, length);
    cast_top(L, tensor, dtype);
    return 1;
}

/* A list of each dtype's { name, bytes, is_float }. */
static void push_dtypes(lua_State *L) {
    lua_createtable(L, MS_DTYPE_COUNT, 0);
    for (ms_dtype dtype = 0; dtype < MS_DTYPE_COUNT; dtype++) {
        lua_createtable(L, 0, 3);
        ms_lua_set_string(L, "name", ms_dtype_name(dtype));
        ms_lua_set_integer(L, "bytes", (int64_t)ms_dtype_size(dtype));
        ms_lua_set_boolean(L, "is_float", ms_is_float(dtype));
        lua_rawseti(L, -2, dtype + 1);
    }
}

void ms_lua_open_elements(lua_State *L) {
    static const luaL_Reg functions[] = {{"tensor", l_tensor}, {"totable", l_totable},       {"item", l_item},
                                         {"bytes", l_bytes},   {"from_bytes", l_from_bytes}, {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
    push_dtypes(L);
    lua_setfield(L, -2, "dtypes");
}
