/* Pipelines, between the Trainer's tables and vm/passes/pipeline.h. */
#include "bindings/lua/graph.h"
#include "bindings/lua/job.h"
#include "vm/run/scope.h"
#include "vm/run/shard.h"

/* The list table[key]. Leaves it, and the scratch memory of the result, on the stack. */
static const int *read_ints(lua_State *L, int table, const char *key, int *count) {
    lua_getfield(L, table, key);
    luaL_checktype(L, -1, LUA_TTABLE);
    *count = (int)lua_rawlen(L, -1);
    int *ints = ms_lua_scratch(L, (size_t)*count, sizeof *ints);
    for (int i = 0; i < *count; i++) {
        lua_rawgeti(L, -2, i + 1);
        ints[i] = ms_lua_check_int(L, -1, key);
        lua_pop(L, 1);
    }
    return ints;
}

static void read_stages(lua_State *L, int table, ms_pipeline *out) {
    out->stage_rank = read_ints(L, table, "owners", &out->n_stages);
    out->layer_stage = read_ints(L, table, "cuts", &out->n_layers);
}

static const char *const kinds[] = {"forward", "backward", "backward_input", "backward_weight", "transfer", NULL};
enum { TRANSFER = 4 };

static int kind_of(lua_State *L, int action) {
    lua_getfield(L, action, "kind");
    int kind = luaL_checkoption(L, -1, NULL, kinds);
    lua_pop(L, 1);
    return kind;
}

static ms_action read_pass(lua_State *L, int pass) {
    return (ms_action){.kind = (ms_action_kind)kind_of(L, pass),
                       .stage = (int)ms_lua_get_integer(L, pass, "stage", 0),
                       .microbatch = (int)ms_lua_get_integer(L, pass, "microbatch", 1) - 1,
                       .frame = (int)ms_lua_get_integer(L, pass, "frame", 0),
                       .inbox = (int)ms_lua_get_integer(L, pass, "inbox", -1),
                       .outbox = (int)ms_lua_get_integer(L, pass, "outbox", -1)};
}

/* This rank's end of a transfer. */
static ms_action read_transfer(lua_State *L, int transfer, int rank) {
    lua_getfield(L, transfer, "source");
    lua_getfield(L, transfer, "reader");
    int reader = lua_gettop(L), source = reader - 1;
    bool sends = ms_lua_get_integer(L, source, "rank", 0) == rank;
    ms_action end = read_pass(L, sends ? source : reader);
    lua_pop(L, 2);
    if (sends) {
        end.kind = end.kind == MS_RUN_FORWARD ? MS_SEND_FORWARD : MS_SEND_BACKWARD;
        end.inbox = -1;
    } else {
        end.kind = end.kind == MS_RUN_FORWARD ? MS_RECV_FORWARD : MS_RECV_BACKWARD;
        end.outbox = -1;
    }
    return end;
}

void ms_lua_read_pipeline(lua_State *L, int table, ms_pipeline *out) {
    *out = (ms_pipeline){.rank = (int)ms_lua_get_integer(L, table, "rank", 0),
                         .microbatches = (int)ms_lua_get_integer(L, table, "microbatches", 1),
                         .sharing_axis = (int)ms_lua_get_integer(L, table, "sharing_axis", 0),
                         .sharers = (int)ms_lua_get_integer(L, table, "sharers", 1),
                         .hash = (uint64_t)ms_lua_get_integer(L, table, "hash", 0)};
    read_stages(L, table, out);
    lua_getfield(L, table, "actions");
    lua_geti(L, -1, out->rank + 1);
    int list = lua_gettop(L);
    out->n_actions = (int)luaL_len(L, list);
    ms_action *actions = ms_lua_scratch(L, (size_t)out->n_actions, sizeof *actions);
    for (int i = 0; i < out->n_actions; i++) {
        lua_geti(L, list, i + 1);
        int action = lua_gettop(L);
        actions[i] = kind_of(L, action) == TRANSFER ? read_transfer(L, action, out->rank) : read_pass(L, action);
        lua_pop(L, 1);
    }
    out->actions = actions;
}

/* layer_flops(program, count): a list, whose first entry is for what comes before the first mark. */
static int l_layer_flops(lua_State *L) {
    const ms_program *program = ms_lua_check_program(L, 1);
    int count = ms_lua_check_int(L, 2, "the number of layers");
    double *flops = ms_lua_scratch(L, (size_t)count, sizeof *flops);
    ms_layer_flops(program, flops, count);
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        lua_pushnumber(L, flops[i]);
        lua_rawseti(L, -2, i + 1);
    }
    return 1;
}

/* holders(program, { owners, cuts }): by name, a bit for each pp rank that needs the parameter. */
static int l_holders(lua_State *L) {
    const ms_program *program = ms_lua_check_program(L, 1);
    ms_pipeline pipeline = {0};
    read_stages(L, 2, &pipeline);
    bool *holds = ms_lua_scratch(L, (size_t)program->n_vars * (size_t)pipeline.n_stages, sizeof *holds);
    ms_error err;
    ms_lua_try(L, ms_find_holders(program, &pipeline, holds, &err), &err);
    lua_newtable(L);
    for (int i = 0; i < program->n_vars; i++) {
        uint64_t ranks = 0;
        for (int stage = 0; stage < pipeline.n_stages; stage++)
            ranks |= (uint64_t)*holds++ << pipeline.stage_rank[stage];
        if (ranks)
            ms_lua_set_integer(L, program->vars[i]->name, (int64_t)ranks);
    }
    return 1;
}

/* scope_hold(scope, program, name, holders, axes): records who holds a parameter. Where it has no value, it gets an
 * empty one. */
static int l_scope_hold(lua_State *L) {
    ms_scope *scope = ms_lua_check_scope(L, 1);
    const ms_var *var = ms_find_var(ms_lua_check_program(L, 2), luaL_checkstring(L, 3));
    luaL_argcheck(L, var, 3, "no such variable");
    ms_mesh mesh;
    ms_lua_read_mesh(L, 5, &mesh);
    ms_entry *entry;
    ms_error err;
    ms_lua_try(L, ms_scope_entry(scope, var->name, &entry, &err), &err);
    entry->holders = (uint64_t)luaL_checkinteger(L, 4);
    if (entry->tensor)
        return 0;
    ms_lua_try(L, ms_tensor_new(ms_lua_context(L)->device, &MS_DESC(var->desc.dtype, 0), &entry->tensor, &err), &err);
    entry->whole = var->desc;
    entry->splits = ms_splits_on(&mesh, &var->splits);
    return 0;
}

void ms_lua_open_pipeline(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"layer_flops", l_layer_flops}, {"holders", l_holders}, {"scope_hold", l_scope_hold}, {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
}
