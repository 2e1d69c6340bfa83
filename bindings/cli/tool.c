/* The commands that are written in Lua. stdlib/commands/NAME.lua returns a function of the command's words. */
#include "bindings/cli/cli.h"

#include <lua.h>
#include <stdlib.h>

void cli_require(lua_State *L, const char *module) {
    lua_getglobal(L, "require");
    lua_pushstring(L, module);
    lua_call(L, 1, 1);
}

void cli_push_words(lua_State *L, int argc, char **argv, int first) {
    lua_newtable(L);
    for (int i = 0; i < argc; i++) {
        lua_pushstring(L, argv[i]);
        lua_rawseti(L, -2, first + i);
    }
}

ms_status cli_call_with_words(ms_interp *interp, const char *function, int argc, char **argv, ms_any *result,
                              ms_error *err) {
    ms_any *words = malloc(sizeof *words * (size_t)(argc + 1));
    if (!words)
        return ms_no_memory(err);
    for (int i = 0; i < argc; i++)
        words[i] = ms_any_text(argv[i]);
    ms_status status = ms_call(interp, function, words, argc, result, result != NULL, err);
    free(words);
    return status;
}

bool cli_open_alone(const char *name, cli_session *session, int *code) {
    if (ms_find_origin().size == 1)
        return cli_open(session, &(cli_flags){0}, code);
    *code = cli_refuse(EXIT_USAGE, "%s runs as one process; start it without mpirun or srun", name);
    return false;
}

/* A tail call, so that errors name no line of this. */
static const char COMMAND[] = "function command(module, ...) return require(module) { ... } end";

static ms_status call_command(ms_interp *interp, int argc, char **argv, ms_error *err) {
    MS_TRY(ms_run_string(interp, COMMAND, err));
    return cli_call_with_words(interp, "command", argc, argv, NULL, err);
}

int cli_tool(int argc, char **argv) {
    cli_session session;
    int code;
    cli_bar_open(true);
    if (!cli_open_alone(argv[0], &session, &code))
        return code;
    argv[0] = (char *)cli_find_command(argv[0])->module;
    ms_error err;
    return cli_close(&session, call_command(session.interp, argc, argv, &err), &err);
}
