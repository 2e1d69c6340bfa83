/* `moonshard check`: runs a script under stdlib/compare, which ends the job through os.exit once it has a verdict. */
#include "bindings/cli/cli.h"

#include <stdio.h>

enum { DEFAULT_STEPS = 3 };

static ms_status compare(ms_interp *interp, const cli_flags *flags, ms_error *err) {
    char start[64];
    snprintf(start, sizeof start, "require('moonshard.compare').start(%d)",
             flags->steps ? flags->steps : DEFAULT_STEPS);
    MS_TRY(ms_run_string(interp, start, err));
    MS_TRY(ms_run_script(interp, flags->argv[0], flags->argc - 1, flags->argv + 1, err));
    return ms_run_string(interp, "require('moonshard.compare').finish()", err);
}

int cli_check(int argc, char **argv) {
    cli_flags flags;
    cli_session session;
    int code;
    if (!cli_parse_flags("check", argc, argv, &flags, &code))
        return code;
    if (flags.argc == 0 || (flags.ranks == 0 && ms_find_origin().size == 1))
        return cli_refuse(EXIT_USAGE, "check needs ranks and a script, as in 'moonshard check -n 4 train.lua'");
    if (!cli_become_rank("check", argc, argv, &flags, &code) || !cli_open(&session, &flags, &code))
        return code;
    ms_error err;
    return cli_close(&session, compare(session.interp, &flags, &err), &err);
}
