/* The program userdata, which stdlib/program.lua wraps. */
#include "bindings/lua/graph.h"
#include "vm/passes/backward.h"

#include <stdlib.h>

#define PROGRAM "ms.NativeProgram"
#define TEXT "ms.NativeText"

enum { BYTES_PER_OP = 1024 }; /* roughly, for the collector */

ms_program *ms_lua_check_program(lua_State *L, int index) {
    ms_program **slot = (ms_program **)luaL_checkudata(L, index, PROGRAM);
    if (!*slot)
        ms_lua_error(L, "this program has been freed; a model's variables last only while it is being built");
    return *slot;
}

static int l_close(lua_State *L) {
    ms_program **slot = (ms_program **)luaL_checkudata(L, 1, PROGRAM);
    ms_program_free(*slot);
    *slot = NULL;
    return 0;
}

static ms_program **new_slot(lua_State *L, int owner) {
    ms_program **slot = (ms_program **)ms_lua_new(L, PROGRAM, sizeof(ms_program *));
    lua_newtable(L);
    lua_pushvalue(L, owner);
    lua_setfield(L, -2, "owner");
    lua_setiuservalue(L, -2, 1);
    return slot;
}

/* new_program(owner) */
static int l_new(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTABLE);
    ms_context *ctx = ms_lua_context(L);
    ms_error err;
    ms_lua_try(L, ms_program_new(ctx->ops, ctx, new_slot(L, 1), &err), &err);
    return 1;
}

/* program:clone(owner, for_test) */
static int l_clone(lua_State *L) {
    const ms_program *program = ms_lua_check_program(L, 1);
    luaL_checktype(L, 2, LUA_TTABLE);
    bool for_test = lua_toboolean(L, 3);
    ms_error err;
    ms_lua_try(L, ms_program_clone(program, for_test, new_slot(L, 2), &err), &err);
    ms_lua_count_bytes(L, (size_t)program->n_ops * BYTES_PER_OP);
    return 1;
}

/* program:create_var(name, shape, dtype, persistable) */
static int l_create_var(lua_State *L) {
    lua_settop(L, 5);
    ms_program *program = ms_lua_check_program(L, 1);
    const char *name = ms_lua_check_string(L, 2, "a variable's name");
    ms_desc desc = {.dtype = MS_F32, .ndim = -1};
    if (!lua_isnil(L, 4))
        desc.dtype = ms_lua_check_dtype(L, 4, lua_pushfstring(L, "the dtype of '%s'", name));
    if (!lua_isnil(L, 3))
        desc = ms_lua_check_shape(L, 3, desc.dtype, lua_pushfstring(L, "the shape of '%s'", name));
    bool known = !lua_isnil(L, 3) || !lua_isnil(L, 4);
    ms_var *var;
    ms_error err;
    ms_lua_try(
        L, ms_create_var(program, name, known ? &desc : NULL, lua_toboolean(L, 5), ms_lua_origin(L).text, &var, &err),
        &err);
    ms_lua_push_variable(L, 1, var);
    return 1;
}

/* program:find_var(name) */
static int l_find_var(lua_State *L) {
    ms_var *var = ms_find_var(ms_lua_check_program(L, 1), ms_lua_check_string(L, 2, "a variable's name"));
    if (var)
        ms_lua_push_variable(L, 1, var);
    else
        lua_pushnil(L);
    return 1;
}

static void push_variables(lua_State *L, ms_var *const *vars, int count) {
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        ms_lua_push_variable(L, 1, vars[i]);
        lua_rawseti(L, -2, i + 1);
    }
}

static int l_variables(lua_State *L) {
    const ms_program *program = ms_lua_check_program(L, 1);
    push_variables(L, program->vars, program->n_vars);
    return 1;
}

/* program:counts(): of variables, of ops, and of changes. */
static int l_counts(lua_State *L) {
    const ms_program *program = ms_lua_check_program(L, 1);
    lua_pushinteger(L, program->n_vars);
    lua_pushinteger(L, program->n_ops);
    lua_pushinteger(L, (lua_Integer)program->revision);
    return 3;
}

/* program:append(type, inputs, outputs, attrs, scope, layer, role, in_layer, origin, title) */
static int l_append(lua_State *L) {
    lua_settop(L, 11);
    ms_program *program = ms_lua_check_program(L, 1);
    const ms_op_def *def = ms_lua_check_op(L, 2);
    int n_in, n_out;
    ms_var **in = ms_lua_check_variables(L, 1, 3, &n_in), **out = ms_lua_check_variables(L, 1, 4, &n_out);
    const char *origin = luaL_checkstring(L, 10), *title = luaL_optstring(L, 11, def->name);
    const ms_attr *attrs = ms_lua_check_attrs(L, 5, def, title);
    ms_source source = {.origin = origin[0] ? origin : NULL,
                        .function = title,
                        .scope = luaL_optstring(L, 6, NULL),
                        .layer = ms_lua_check_int(L, 7, "the layer"),
                        .role = (unsigned)ms_lua_check_int(L, 8, "op_role"),
                        .in_layer = lua_toboolean(L, 9)};
    ms_error err;
    ms_lua_try(L, ms_append_op(program, def, in, n_in, out, n_out, attrs, &source, &err), &err);
    ms_lua_count_bytes(L, BYTES_PER_OP);
    return 0;
}

/* program:op(index) */
static int l_op(lua_State *L) {
    const ms_program *program = ms_lua_check_program(L, 1);
    lua_Integer index = luaL_checkinteger(L, 2);
    luaL_argcheck(L, index >= 1 && index <= program->n_ops, 2, "no such op");
    ms_lua_push_op(L, program->ops[index - 1]);
    return 1;
}

static ms_var *check_root(lua_State *L) {
    ms_var *root = ms_lua_check_variable(L, 1, 2);
    luaL_argexpected(L, root, 2, "variable");
    return root;
}

static ms_var **check_all_present(lua_State *L, int index, int *count) {
    ms_var **vars = ms_lua_check_variables(L, 1, index, count);
    for (int i = 0; i < *count; i++)
        luaL_argexpected(L, vars[i], index, "list of variables");
    return vars;
}

/* program:backward(loss, wrt, frozen, layer, in_layer): each one's gradient, or false. A model gives its layer. */
static int l_backward(lua_State *L) {
    lua_settop(L, 6);
    const ms_source caller = {.layer = (int)luaL_optinteger(L, 5, 0), .in_layer = lua_toboolean(L, 6)};
    const ms_source *model = lua_isnil(L, 5) ? NULL : &caller;
    ms_program *program = ms_lua_check_program(L, 1);
    int n_wrt, n_frozen;
    ms_var *loss = check_root(L), **wrt = check_all_present(L, 3, &n_wrt),
           **frozen = check_all_present(L, 4, &n_frozen);
    ms_var **gradients = (ms_var **)ms_lua_scratch(L, (size_t)n_wrt, sizeof(ms_var *));
    ms_error err;
    ms_lua_try(L, ms_append_gradients(program, loss, wrt, n_wrt, frozen, n_frozen, model, gradients, &err), &err);
    push_variables(L, gradients, n_wrt);
    return 1;
}

static int push_booleans(lua_State *L, const bool *values, int count) {
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        lua_pushboolean(L, values[i]);
        lua_rawseti(L, -2, i + 1);
    }
    return 1;
}

/* program:reaches(loss, variables): for each, whether a gradient flows to it. */
static int l_reaches(lua_State *L) {
    lua_settop(L, 3);
    ms_program *program = ms_lua_check_program(L, 1);
    int count;
    ms_var *loss = check_root(L), **wrt = check_all_present(L, 3, &count);
    bool *reaches = ms_lua_scratch(L, (size_t)count, sizeof *reaches);
    ms_error err;
    ms_lua_try(L, ms_reaches_loss(program, loss, wrt, count, reaches, &err), &err);
    return push_booleans(L, reaches, count);
}

/* program:reads(results, variables): for each variable, whether any result is computed from it. */
static int l_reads(lua_State *L) {
    lua_settop(L, 3);
    const ms_program *program = ms_lua_check_program(L, 1);
    int n_results, count;
    ms_var **results = check_all_present(L, 2, &n_results), **vars = check_all_present(L, 3, &count);
    bool *needed = ms_lua_scratch(L, (size_t)program->n_values, sizeof *needed);
    bool *read = ms_lua_scratch(L, (size_t)count, sizeof *read);
    for (int i = 0; i < n_results; i++)
        if (results[i]->current)
            needed[results[i]->current->id] = true;
    for (int v = program->n_values - 1; v >= 0; v--) { /* an op's inputs were made before its outputs */
        const ms_op *producer = needed[v] ? program->values[v]->producer : NULL;
        for (int i = 0; producer && i < producer->n_in; i++)
            if (producer->in[i])
                needed[producer->in[i]->id] = true;
    }
    for (int i = 0; i < count; i++)
        read[i] = vars[i]->current && needed[vars[i]->current->id];
    return push_booleans(L, read, count);
}

static int l_hash(lua_State *L) {
    lua_pushinteger(L, (lua_Integer)ms_program_hash(ms_lua_check_program(L, 1)));
    return 1;
}

static int l_free_text(lua_State *L) {
    char **text = (char **)luaL_checkudata(L, 1, TEXT);
    free(*text);
    *text = NULL;
    return 0;
}

void ms_lua_push_listing(lua_State *L, const ms_program *program) {
    char **text = (char **)ms_lua_new(L, TEXT, sizeof(char *));
    ms_error err;
    ms_lua_try(L, ms_program_listing(program, text, &err), &err);
    lua_pushstring(L, *text);
    lua_remove(L, -2);
}

static int l_listing(lua_State *L) {
    ms_lua_push_listing(L, ms_lua_check_program(L, 1));
    return 1;
}

void ms_lua_open_program(lua_State *L) {
    static const luaL_Reg methods[] = {{"close", l_close},           {"clone", l_clone},
                                       {"create_var", l_create_var}, {"find_var", l_find_var},
                                       {"variables", l_variables},   {"counts", l_counts},
                                       {"append", l_append},         {"op", l_op},
                                       {"backward", l_backward},     {"reaches", l_reaches},
                                       {"reads", l_reads},           {"hash", l_hash},
                                       {"listing", l_listing},       {NULL, NULL}};
    ms_lua_define(L, PROGRAM, methods, l_close);
    ms_lua_define(L, TEXT, NULL, l_free_text);
    lua_pushcfunction(L, l_new);
    lua_setfield(L, -2, "new_program");
}
