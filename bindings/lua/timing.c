/* For benchmarks: work that no program runs alone. Each function queues it `times` times and then waits. */
#include "bindings/lua/binding.h"
#include "bindings/lua/optimizer.h"

static ms_status update(ms_optimizer *o, const ms_hyper *hyper, ms_error *err) {
    MS_TRY(ms_optimizer_begin(o, false, err));
    for (int i = ms_optimizer_count(o) - 1; i >= 0; i--)
        MS_TRY(ms_optimizer_ready(o, i, err));
    return ms_optimizer_update(o, hyper, NULL, NULL, err);
}

/* repeat_update(optimizer, hyper, times): from the latest step's gradients. Gives the last result. */
static int l_repeat_update(lua_State *L) {
    ms_context *ctx = ms_lua_context(L);
    ms_optimizer *o = ms_lua_check_optimizer(L, 1);
    ms_hyper hyper;
    ms_lua_read_hyper(L, 2, &hyper);
    if (ctx->size > 1)
        ms_lua_error(L, "an update can be repeated on one rank only, not on %d", ctx->size);
    ms_error err;
    for (lua_Integer times = luaL_checkinteger(L, 3); times > 0; times--)
        ms_lua_try(L, update(o, &hyper, &err), &err);
    ms_lua_try(L, ctx->device->ops->sync(ctx->device, &err), &err);
    ms_update_result result;
    ms_optimizer_result(o, &result);
    ms_lua_push_update_result(L, &result);
    return 1;
}

static ms_tensor *check_stored(lua_State *L, int index) {
    const char *name = ms_lua_check_string(L, index, "a variable's name");
    const ms_entry *entry = ms_scope_find(ms_lua_check_scope(L, 1), name);
    if (!entry || !entry->tensor)
        ms_lua_error(L, "the scope has no tensor '%s'", name);
    return entry->tensor;
}

/* repeat_copy(scope, to, from, times): the device's own copy, between two of the scope's tensors. */
static int l_repeat_copy(lua_State *L) {
    ms_tensor *to = check_stored(L, 2), *from = check_stored(L, 3);
    ms_error err;
    for (lua_Integer times = luaL_checkinteger(L, 4); times > 0; times--)
        ms_lua_try(L, ms_tensor_copy(to, from, &err), &err);
    ms_lua_try(L, to->device->ops->sync(to->device, &err), &err);
    return 0;
}

void ms_lua_open_timing(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"repeat_update", l_repeat_update},
        {"repeat_copy", l_repeat_copy},
        {NULL, NULL},
    };
    luaL_setfuncs(L, functions, 0);
}
