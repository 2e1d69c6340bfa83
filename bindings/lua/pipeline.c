/* Pipelines, between the Trainer's tables and vm/passes/pipeline.h. */
#include "bindings/lua/graph.h"
#include "bindings/lua/job.h"
#include "bindings/lua/schedule.h"
#include "vm/run/scope.h"
#include "vm/run/shard.h"

/* Leaves scratch memory on the stack. */
static void read_stages(lua_State *L, int table, ms_pipeline *out) {
    lua_getfield(L, table, "owners");
    out->stage_rank = ms_lua_check_ints(L, -1, "a stage's rank", &out->n_stages);
    lua_getfield(L, table, "cuts");
    out->layer_stage = ms_lua_check_ints(L, -1, "a layer's stage", &out->n_layers);
}

void ms_lua_read_pipeline(lua_State *L, int table, ms_pipeline *out) {
    lua_getfield(L, table, "schedule");
    const ms_schedule *schedule = ms_lua_check_schedule(L, -1);
    *out = (ms_pipeline){.rank = (int)ms_lua_get_integer(L, table, "rank", 0),
                         .microbatches = schedule->microbatches,
                         .sharing_axis = (int)ms_lua_get_integer(L, table, "sharing_axis", 0),
                         .sharers = (int)ms_lua_get_integer(L, table, "sharers", 1),
                         .hash = schedule->hash};
    read_stages(L, table, out);
    const ms_action_list *list = &schedule->lists[out->rank];
    ms_action *actions = ms_lua_scratch(L, (size_t)list->count, sizeof *actions);
    for (int i = 0; i < list->count; i++)
        actions[i] = list->at[i]->action;
    out->actions = actions;
    out->n_actions = list->count;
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
    ms_lua_open_schedule(L);
}
