/* Attributes, from and to Lua. Axes count from 1 there, and from 0 here. */
#include "bindings/lua/graph.h"

#include <stdio.h>
#include <string.h>

static int64_t check_axis(lua_State *L, int index, const char *what) {
    if (lua_istable(L, index))
        ms_lua_error(L, "%s must be an integer, not a table; give it before any options, as -1 for the last", what);
    int64_t axis = ms_lua_check_integer(L, index, what);
    if (axis == 0)
        ms_lua_error(L, "%s is 0, but dimensions count from 1 (and from -1 at the end)", what);
    return axis > 0 ? axis - 1 : axis;
}

/* From the value on top of the stack. The array is kept in the table at `keeper`. */
static void read_list(lua_State *L, ms_attr_type type, int keeper, const char *what, ms_attr *out) {
    bool single = type == MS_ATTR_AXES && lua_type(L, -1) == LUA_TNUMBER;
    if (!single && !lua_istable(L, -1))
        ms_lua_wrong_value(L, -1, what, "a list of integers");
    out->count = single ? 1 : (int)lua_rawlen(L, -1);
    if (!single)
        for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1))
            if (!lua_isinteger(L, -2) || lua_tointeger(L, -2) < 1 || lua_tointeger(L, -2) > out->count)
                ms_lua_error(L, "%s must be a list of integers, but it has the key '%s'; options go in their own table",
                             what, luaL_tolstring(L, -2, NULL));
    int64_t *values = ms_lua_scratch(L, (size_t)out->count, sizeof *values);
    lua_setfield(L, keeper, out->name);
    for (int i = 0; i < out->count; i++) {
        if (single)
            lua_pushvalue(L, -1);
        else
            lua_rawgeti(L, -1, i + 1);
        if (!ms_lua_test_integer(L, -1, &values[i]))
            ms_lua_error(L, "%s must hold integers, but its element %d is %s", what, i + 1,
                         ms_lua_describe(L, -1).text);
        if (type == MS_ATTR_AXES)
            values[i] = check_axis(L, -1, what);
        lua_pop(L, 1);
    }
    out->ints = values;
}

/* A mesh group stands for its ring. */
static int64_t read_integer(lua_State *L, const char *name, const char *what) {
    if (strcmp(name, "ring_id") != 0 || !lua_istable(L, -1))
        return ms_lua_check_integer(L, -1, what);
    if (lua_getfield(L, -1, "ring_id") == LUA_TNIL)
        ms_lua_wrong_value(L, -2, what, "an integer or a group such as mesh.dp");
    int64_t ring = ms_lua_check_integer(L, -1, what);
    lua_pop(L, 1);
    return ring;
}

static ms_attr read_attr(lua_State *L, const char *title, const ms_attr_def *def, int keeper) {
    ms_text label;
    snprintf(label.text, sizeof label.text, "%s: %s", title, def->name);
    const char *what = label.text;
    ms_attr attr = {.name = def->name, .given = true};
    switch (def->type) {
    case MS_ATTR_UNUSED: break;
    case MS_ATTR_INT: attr.i = read_integer(L, def->name, what); break;
    case MS_ATTR_FLOAT: attr.f = ms_lua_check_number(L, -1, what); break;
    case MS_ATTR_STRING: attr.s = ms_lua_check_string(L, -1, what); break;
    case MS_ATTR_DTYPE: attr.i = ms_lua_check_dtype(L, -1, what); break;
    case MS_ATTR_AXIS: attr.i = check_axis(L, -1, what); break;
    case MS_ATTR_INTS:
    case MS_ATTR_AXES: read_list(L, def->type, keeper, what, &attr); break;
    case MS_ATTR_BOOL:
        if (!lua_isboolean(L, -1))
            ms_lua_wrong_value(L, -1, what, "true or false");
        attr.i = lua_toboolean(L, -1);
        break;
    case MS_ATTR_CHOICE:
        if (!ms_lua_test_integer(L, -1, &attr.i))
            attr.s = ms_lua_check_string(L, -1, what);
        break;
    case MS_ATTR_TENSOR:
        attr.tensor = ms_lua_test_tensor(L, -1);
        if (!attr.tensor)
            ms_lua_wrong_value(L, -1, what, "a tensor");
        break;
    }
    return attr;
}

const ms_attr *ms_lua_check_attrs(lua_State *L, int index, const ms_op_def *def, const char *title) {
    if (lua_isnil(L, index)) {
        lua_pushnil(L);
        return NULL;
    }
    if (!lua_istable(L, index))
        ms_lua_error(L, "%s: the attributes must be a table, not %s", title, ms_lua_describe(L, index).text);
    lua_newtable(L);
    int keeper = lua_gettop(L), count = 0;
    ms_attr *attrs = ms_lua_scratch(L, MS_MAX_ATTRS + 1, sizeof *attrs);
    lua_rawseti(L, keeper, 1);
    for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1)) {
        if (lua_type(L, -2) != LUA_TSTRING)
            ms_lua_error(L, "%s: the name of an attribute must be a string, not %s", title,
                         ms_lua_describe(L, -2).text);
        if (count == MS_MAX_ATTRS)
            ms_lua_error(L, "%s: more than %d attributes", title, MS_MAX_ATTRS);
        int found;
        ms_error err;
        ms_lua_try(L, ms_find_attr(def, lua_tostring(L, -2), &found, &err), &err);
        attrs[count++] = read_attr(L, title, &def->attrs[found], keeper);
    }
    return attrs;
}

void ms_lua_push_attr(lua_State *L, const ms_attr_def *def, const ms_attr *attr) {
    switch (def->type) {
    case MS_ATTR_UNUSED: lua_pushnil(L); break;
    case MS_ATTR_INT: lua_pushinteger(L, attr->i); break;
    case MS_ATTR_FLOAT: lua_pushnumber(L, attr->f); break;
    case MS_ATTR_BOOL: lua_pushboolean(L, attr->i != 0); break;
    case MS_ATTR_STRING: lua_pushstring(L, attr->s); break;
    case MS_ATTR_CHOICE: lua_pushstring(L, def->choices[attr->i]); break;
    case MS_ATTR_DTYPE: lua_pushstring(L, ms_dtype_name((ms_dtype)attr->i)); break;
    case MS_ATTR_AXIS: lua_pushinteger(L, attr->i + (attr->i >= 0)); break;
    case MS_ATTR_INTS: ms_lua_push_integers(L, attr->ints, attr->count); break;
    case MS_ATTR_AXES:
        lua_createtable(L, attr->count, 0);
        for (int i = 0; i < attr->count; i++) {
            lua_pushinteger(L, attr->ints[i] + (attr->ints[i] >= 0));
            lua_rawseti(L, -2, i + 1);
        }
        break;
    case MS_ATTR_TENSOR:
        if (attr->tensor) {
            ms_tensor **slot = ms_lua_new_tensor(L);
            *slot = ms_tensor_retain(attr->tensor);
        } else {
            lua_pushnil(L);
        }
        break;
    }
}
