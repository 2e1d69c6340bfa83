/* The machine's clocks, and the names of the host and the process. */
#include "bindings/lua/binding.h"
#include "vm/ranks/wait.h"

#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>

static int l_time(lua_State *L) {
    lua_pushnumber(L, ms_now());
    return 1;
}

/* Seconds since 1970. */
static int l_wall_time(lua_State *L) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    lua_pushnumber(L, (double)now.tv_sec + 1e-9 * (double)now.tv_nsec);
    return 1;
}

/* nap(): sleeps between two looks at a folder. */
static int l_nap(lua_State *L) {
    (void)L;
    nanosleep(&(struct timespec){.tv_nsec = 5000000}, NULL);
    return 0;
}

static int l_host_name(lua_State *L) {
    struct utsname host = {0};
    uname(&host);
    lua_pushstring(L, host.nodename);
    return 1;
}

static int l_host_and_process(lua_State *L) {
    l_host_name(L);
    lua_pushinteger(L, getpid());
    return 2;
}

void ms_lua_open_system(lua_State *L) {
    static const luaL_Reg functions[] = {{"time", l_time},
                                         {"wall_time", l_wall_time},
                                         {"nap", l_nap},
                                         {"host_name", l_host_name},
                                         {"host_and_process", l_host_and_process},
                                         {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
}
