/* `moonshard plan`: runs a script under stdlib/plan, which ends the process through os.exit once it has reported. */
#include "bindings/cli/cli.h"

static const char START[] = "function start(...) start = nil return require('moonshard.plan').start(...) end";

static ms_status plan(ms_interp *interp, int argc, char **argv, ms_error *err) {
    ms_any flags = {0};
    MS_TRY(ms_run_string(interp, START, err));
    MS_TRY(cli_call_with_words(interp, "start", argc, argv, &flags, err));
    int script = (int)flags.integer;
    MS_TRY(ms_run_script(interp, argv[script], argc - script - 1, argv + script + 1, err));
    return ms_run_string(interp, "return require('moonshard.plan').finish()", err);
}

int cli_plan(int argc, char **argv) {
    cli_session session;
    int code;
    if (!cli_open_alone("plan", &session, &code))
        return code;
    ms_error err;
    return cli_close(&session, plan(session.interp, argc, argv, &err), &err);
}
