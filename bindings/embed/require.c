/* `require "moonshard"` in a Lua that Moonshard did not start. Apart from interp.c, since it needs MPI. */
#include "bindings/embed/interp.h"
#include "bindings/lua/binding.h"
#include "bindings/lua/module.h"
#include "kernels/comm/mpi.h"
#include "kernels/comm/origin.h"
#include "vm/ranks/network.h"

#include <stdlib.h>

/* A rank that fails leaves MPI as it is, so that the launcher ends the job instead of the others waiting. */
static void end_mpi(int code, void *unused) {
    (void)unused;
    int ended;
    MPI_Finalized(&ended);
    if (code == 0 && !ended)
        MPI_Finalize();
}

static ms_status join(ms_interp *interp, ms_error *err) {
    ms_origin origin = ms_find_origin();
    int started;
    MPI_Initialized(&started);
    if (!started) {
        MS_TRY(ms_start_mpi(&origin, err));
        if (on_exit(end_mpi, NULL) != 0)
            return ms_no_memory(err);
    }
    ms_network *network = NULL;
    MS_TRY(ms_mpi_open(MPI_COMM_WORLD, &network, err));
    return ms_interp_connect(interp, network, err);
}

static int l_join(lua_State *L) {
    ms_error err;
    ms_lua_try(L, join(ms_interp_of(L), &err), &err);
    return 0;
}

/* One of several processes has no rings until ms.init calls core.launched.join. */
static void await_ranks(lua_State *L, ms_interp *interp, const ms_origin *origin) {
    ms_mesh_free(interp->ctx);
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    lua_getfield(L, -1, "moonshard.core");
    lua_newtable(L);
    ms_lua_set_integer(L, "rank", origin->rank);
    ms_lua_set_integer(L, "size", origin->size);
    lua_pushcfunction(L, l_join);
    lua_setfield(L, -2, "join");
    lua_setfield(L, -2, "launched");
}

int luaopen_moonshard(lua_State *L) {
    luaL_checkversion(L);
    ms_interp *interp = ms_interp_of(L);
    if (!interp) {
        ms_error err;
        if (ms_open(&(ms_options){.size = sizeof(ms_options), .lua = L}, &interp, &err) != MS_OK)
            return luaL_error(L, "moonshard: %s", err.message);
        ms_origin origin = ms_find_origin();
        if (origin.size != 1)
            await_ranks(L, interp, &origin);
    }
    if (lua_getfield(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE) && lua_getfield(L, -1, "moonshard") != LUA_TNIL)
        return 1;
    ms_lua_push_module(L, "moonshard");
    lua_call(L, 0, 1);
    return 1;
}
