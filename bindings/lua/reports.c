/* What timers, metrics and event files need of the machine. */
#include "bindings/lua/files.h"
#include "vm/files/file.h"

#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>

static int l_wait_for_device(lua_State *L) {
    ms_device *device = ms_lua_context(L)->device;
    ms_error err;
    ms_lua_try(L, device->ops->sync(device, &err), &err);
    return 0;
}

/* Seconds since 1970. */
static int l_wall_time(lua_State *L) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    lua_pushnumber(L, (double)now.tv_sec + 1e-9 * (double)now.tv_nsec);
    return 1;
}

static int l_host_and_process(lua_State *L) {
    struct utsname host = {0};
    uname(&host);
    lua_pushstring(L, host.nodename);
    lua_pushinteger(L, getpid());
    return 2;
}

/* truncate(path, bytes) */
static int l_truncate(lua_State *L) {
    const char *path = ms_lua_check_path(L, 1, "truncate");
    ms_error err;
    if (truncate(path, (off_t)luaL_checkinteger(L, 2)) != 0)
        ms_lua_try(L, ms_file_error(&err, "shorten", path), &err);
    return 0;
}

void ms_lua_open_reports(lua_State *L) {
    static const luaL_Reg functions[] = {{"wait_for_device", l_wait_for_device},
                                         {"wall_time", l_wall_time},
                                         {"host_and_process", l_host_and_process},
                                         {"truncate", l_truncate},
                                         {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
}
