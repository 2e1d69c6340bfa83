/* The registry and the ops of a program as tables, and eager calls. */
#include "bindings/lua/graph.h"
#include "vm/run/eager.h"

const ms_op_def *ms_lua_check_op(lua_State *L, int index) {
    const ms_op_def *def;
    ms_error err;
    ms_lua_try(L, ms_find_op(ms_lua_context(L)->ops, ms_lua_check_string(L, index, "an op's type"), &def, &err), &err);
    return def;
}

static void set_slots(lua_State *L, const char *key, const ms_slot *slots) {
    lua_newtable(L);
    for (int i = 0; i < ms_slot_count(slots); i++) {
        lua_newtable(L);
        ms_lua_set_string(L, "name", slots[i].name);
        ms_lua_set_boolean(L, "optional", slots[i].optional);
        ms_lua_set_boolean(L, "list", slots[i].list);
        lua_rawseti(L, -2, i + 1);
    }
    lua_setfield(L, -2, key);
}

static void push_attr_schema(lua_State *L, const ms_attr_def *def) {
    static const char *const types[] = {
        [MS_ATTR_INT] = "int",       [MS_ATTR_FLOAT] = "float",   [MS_ATTR_BOOL] = "bool",
        [MS_ATTR_STRING] = "string", [MS_ATTR_CHOICE] = "choice", [MS_ATTR_DTYPE] = "dtype",
        [MS_ATTR_AXIS] = "axis",     [MS_ATTR_INTS] = "ints",     [MS_ATTR_AXES] = "axes",
        [MS_ATTR_TENSOR] = "tensor", [MS_ATTR_UNUSED] = "unused"};
    lua_newtable(L);
    ms_lua_set_string(L, "name", def->name);
    ms_lua_set_string(L, "type", types[def->type]);
    ms_lua_set_boolean(L, "required", def->required);
    if (!def->required) {
        ms_lua_push_attr(L, def, &def->fallback);
        lua_setfield(L, -2, "default");
    }
    int count = 0;
    while (def->choices && def->choices[count])
        count++;
    if (count > 0)
        ms_lua_set_strings(L, "choices", def->choices, count);
}

/* op_schema(type) */
static int l_schema(lua_State *L) {
    const ms_op_def *def = ms_lua_check_op(L, 1);
    lua_newtable(L);
    ms_lua_set_string(L, "name", def->name);
    set_slots(L, "inputs", def->inputs);
    set_slots(L, "outputs", def->outputs);
    lua_newtable(L);
    for (int i = 0; i < ms_attr_count(def); i++) {
        push_attr_schema(L, &def->attrs[i]);
        lua_rawseti(L, -2, i + 1);
    }
    lua_setfield(L, -2, "attrs");
    ms_lua_set_boolean(L, "internal", def->flags & MS_OP_INTERNAL);
    ms_lua_set_boolean(L, "random", def->flags & MS_OP_RANDOM);
    ms_lua_set_boolean(L, "constant", def->flags & MS_OP_CONSTANT);
    return 1;
}

/* op_types(): a set. */
static int l_types(lua_State *L) {
    lua_newtable(L);
    for (const ms_registry *registry = ms_lua_context(L)->ops; registry; registry = registry->parent)
        for (int i = 0; i < registry->count; i++)
            ms_lua_set_boolean(L, registry->defs[i]->name, true);
    return 1;
}

/* find_slot(type, name, is_output): its place in the schema. */
static int l_find_slot(lua_State *L) {
    const ms_op_def *def = ms_lua_check_op(L, 1);
    int slot;
    ms_error err;
    ms_lua_try(L, ms_find_slot(def, lua_toboolean(L, 3), ms_lua_check_string(L, 2, "a slot's name"), &slot, &err),
               &err);
    lua_pushinteger(L, slot + 1);
    return 1;
}

static void set_values(lua_State *L, const char *key, ms_value *const *values, int count) {
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        if (values[i]) {
            lua_newtable(L);
            ms_lua_set_string(L, "name", values[i]->var ? values[i]->var->name : NULL);
            ms_lua_set_desc(L, &values[i]->desc);
        } else {
            lua_pushboolean(L, false);
        }
        lua_rawseti(L, -2, i + 1);
    }
    lua_setfield(L, -2, key);
}

void ms_lua_push_op(lua_State *L, const ms_op *op) {
    static const char *const phases[] = {
        [MS_BEFORE] = "before", [MS_EACH_MICROBATCH] = "microbatch", [MS_AFTER] = "after"};
    lua_newtable(L);
    ms_lua_set_string(L, "type", op->def->name);
    ms_lua_set_boolean(L, "communicates", op->def->flags & MS_OP_COMMUNICATES);
    ms_lua_set_string(L, "phase", phases[op->phase]);
    ms_lua_set_string(L, "origin", op->source.origin);
    ms_lua_set_string(L, "scope", op->source.scope);
    ms_lua_set_integer(L, "layer", op->source.layer);
    ms_lua_set_integer(L, "stage", op->segment / MS_PARTS);
    ms_lua_set_integer(L, "role", op->source.role);
    set_values(L, "inputs", op->in, op->n_in);
    set_values(L, "outputs", op->out, op->n_out);
    lua_newtable(L);
    for (int i = 0; i < ms_attr_count(op->def); i++) {
        ms_lua_push_attr(L, &op->def->attrs[i], &op->attrs[i]);
        lua_setfield(L, -2, op->def->attrs[i].name);
    }
    lua_setfield(L, -2, "attrs");
}

/* run_op(type, inputs, attrs, output_count, step, title): a list of the outputs. An absent input is false. */
static int l_run(lua_State *L) {
    lua_settop(L, 6);
    const ms_op_def *def = ms_lua_check_op(L, 1);
    const ms_text origin = ms_lua_origin(L);
    const ms_source source = {.origin = origin.text, .function = luaL_optstring(L, 6, def->name)};
    int n_in, n_out = ms_lua_check_int(L, 4, "the number of outputs");
    ms_tensor **in = ms_lua_check_tensors(L, 2, &n_in);
    const ms_attr *attrs = ms_lua_check_attrs(L, 3, def, source.function);
    uint64_t step = (uint64_t)luaL_checkinteger(L, 5);
    ms_tensor **out = ms_lua_new_tensors(L, n_out);
    ms_error err;
    ms_lua_try(L, ms_run_op(ms_lua_context(L), def, in, n_in, attrs, step, &source, out, n_out, &err), &err);
    ms_lua_fill_tensors(L, out, n_out);
    return 1;
}

void ms_lua_open_ops(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"op_schema", l_schema}, {"op_types", l_types}, {"find_slot", l_find_slot}, {"run_op", l_run}, {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
}
