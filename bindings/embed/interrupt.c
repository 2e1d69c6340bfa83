/* Stops a script on request. The main thread has a hook only while a request is pending. Another thread cannot know
 * which coroutine is running, or that it still exists, so each coroutine has a slow hook for life. */
#include "bindings/embed/interp.h"
#include "bindings/lua/binding.h"

#include <lualib.h>

enum { COROUTINE_INSTRUCTIONS = 1000 };

static bool is_wanted(ms_interp *interp) {
    return interp->ctx->interrupt || (interp->insistent && interp->asked);
}

/* The stdlib is left to finish what it has begun, such as a step's bookkeeping. Its runs watch the flag themselves. */
static void watch(lua_State *L, lua_Debug *frame) {
    ms_interp *interp = ms_interp_of(L);
    if (L == interp->L) /* before the flags are read, so that no request is missed */
        lua_sethook(L, NULL, 0, 0);
    else
        lua_sethook(L, watch, LUA_MASKCOUNT, COROUTINE_INSTRUCTIONS);
    if (atomic_exchange(&interp->poked, false) && interp->attend)
        interp->attend(interp->attend_user);
    if (!is_wanted(interp)) {
        if (!interp->insistent)
            interp->asked = false;
        return;
    }
    lua_sethook(L, watch, LUA_MASKCOUNT, 1);
    if (!ms_lua_in_script(L, frame))
        return;
    interp->ctx->interrupt = false;
    interp->interrupted = true;
    ms_lua_raise(L, &(ms_error){MS_EINTERRUPT, "interrupted"});
}

void ms_interrupt(ms_interp *interp) {
    interp->ctx->interrupt = true;
    interp->asked = true;
    lua_sethook(interp->L, watch, LUA_MASKCOUNT, 1);
}

void ms_interp_poke(ms_interp *interp) {
    interp->poked = true;
    lua_sethook(interp->L, watch, LUA_MASKCOUNT, 1);
}

void ms_interp_forget_interrupt(ms_interp *interp) {
    interp->ctx->interrupt = false;
    interp->asked = false;
    interp->interrupted = false;
}

/* The upvalue is coroutine.create, or coroutine.wrap, whose result has the coroutine as its own. */
static int l_make_coroutine(lua_State *L) {
    luaL_checktype(L, 1, LUA_TFUNCTION);
    lua_pushvalue(L, lua_upvalueindex(1));
    lua_pushvalue(L, 1);
    lua_call(L, 1, 1);
    int made = lua_gettop(L);
    lua_getupvalue(L, made, 1);
    lua_sethook(lua_tothread(L, -1), watch, LUA_MASKCOUNT, COROUTINE_INSTRUCTIONS);
    lua_settop(L, made);
    return 1;
}

void ms_interp_watch_coroutines(lua_State *L) {
    static const char *const makers[] = {"create", "wrap"};
    lua_getglobal(L, LUA_COLIBNAME);
    for (int i = 0; i < MS_COUNT(makers); i++) {
        lua_getfield(L, -1, makers[i]);
        lua_pushcclosure(L, l_make_coroutine, 1);
        lua_setfield(L, -2, makers[i]);
    }
    lua_pop(L, 1);
}
