/* The commands that are written in Lua. stdlib/commands/NAME.lua returns a function of the command's words. */
#include "bindings/cli/cli.h"
#include "bindings/embed/interp.h"

#include <lauxlib.h>

typedef struct tool_call {
    const char *name;
    int argc;
    char **argv;
} tool_call;

static int call_tool(lua_State *L) {
    const tool_call *call = lua_touserdata(L, 1);
    lua_getglobal(L, "require");
    lua_pushfstring(L, "moonshard.commands.%s", call->name);
    lua_call(L, 1, 1);
    lua_createtable(L, call->argc, 0);
    for (int i = 0; i < call->argc; i++) {
        lua_pushstring(L, call->argv[i]);
        lua_rawseti(L, -2, i + 1);
    }
    lua_call(L, 1, 0);
    return 0;
}

int cli_tool(const char *name, int argc, char **argv) {
    cli_session session;
    int code;
    if (cli_find_origin().size != 1)
        return cli_refuse(EXIT_USAGE, "%s runs as one process; start it without mpirun or srun", name);
    if (!cli_open(&session, &(cli_flags){0}, &code))
        return code;
    ms_error err;
    return cli_close(&session, ms_interp_protect(session.interp, call_tool, &(tool_call){name, argc, argv}, &err),
                     &err);
}
