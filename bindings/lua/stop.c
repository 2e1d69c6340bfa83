/* Requests from outside the script that it should stop. */
#include "bindings/lua/binding.h"
#include "vm/base/interrupt.h"
#include "vm/ranks/lockstep.h"

#define GUARD "ms.StopGuard"

typedef struct stop_guard {
    ms_context *ctx; /* NULL once closed */
    bool outer;
} stop_guard;

static int l_close_guard(lua_State *L) {
    stop_guard *guard = luaL_checkudata(L, 1, GUARD);
    if (guard->ctx)
        atomic_store(&guard->ctx->stoppable, guard->outer);
    guard->ctx = NULL;
    return 0;
}

/* stoppable(): until the result is closed, the host may answer a signal by asking for a stop. */
static int l_stoppable(lua_State *L) {
    stop_guard *guard = ms_lua_new(L, GUARD, sizeof *guard);
    guard->ctx = ms_lua_context(L);
    guard->outer = atomic_exchange(&guard->ctx->stoppable, true);
    return 1;
}

/* stop_requested(): whether any rank has been asked since the last call. Collective. */
static int l_stop_requested(lua_State *L) {
    ms_context *ctx = ms_lua_context(L);
    bool asked = atomic_load(&ctx->stop);
    ms_error err;
    ms_lua_try(L, ms_vote(ctx, "asking whether to stop", &asked, &err), &err);
    if (asked)
        atomic_store(&ctx->stop, false);
    lua_pushboolean(L, asked);
    return 1;
}

/* check_interrupt(): for long loops in the stdlib, which the interpreter's hook leaves alone. */
static int l_check_interrupt(lua_State *L) {
    ms_error err;
    ms_lua_try(L, ms_check_interrupt(&ms_lua_context(L)->interrupt, &err), &err);
    return 0;
}

void ms_lua_open_stop(lua_State *L) {
    static const luaL_Reg functions[] = {{"stoppable", l_stoppable},
                                         {"stop_requested", l_stop_requested},
                                         {"check_interrupt", l_check_interrupt},
                                         {NULL, NULL}};
    ms_lua_define(L, GUARD, NULL, l_close_guard);
    luaL_setfuncs(L, functions, 0);
}
