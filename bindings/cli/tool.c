/* The commands that are written in Lua. stdlib/commands/NAME.lua returns a function of the command's words. */
#include "bindings/cli/cli.h"

#include <stdlib.h>

/* A tail call, so that errors name no line of this. */
static const char COMMAND[] = "function command(name, ...) return require('moonshard.commands.' .. name) { ... } end";

static ms_status call_command(ms_interp *interp, const char *name, int argc, char **argv, ms_error *err) {
    MS_TRY(ms_run_string(interp, COMMAND, err));
    ms_any *words = malloc(sizeof *words * (size_t)(argc + 1));
    if (!words)
        return ms_no_memory(err);
    for (int i = 0; i <= argc; i++)
        words[i] = ms_any_text(i == 0 ? name : argv[i - 1]);
    ms_status status = ms_call(interp, "command", words, argc + 1, NULL, 0, err);
    free(words);
    return status;
}

int cli_tool(const char *name, int argc, char **argv) {
    cli_session session;
    int code;
    if (ms_find_origin().size != 1)
        return cli_refuse(EXIT_USAGE, "%s runs as one process; start it without mpirun or srun", name);
    if (!cli_open(&session, &(cli_flags){0}, &code))
        return code;
    ms_error err;
    return cli_close(&session, call_command(session.interp, name, argc, argv, &err), &err);
}
