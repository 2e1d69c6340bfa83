/* One rank's interpreter, from the start of MPI to the job's exit code. */
#include "bindings/cli/restart.h"
#include "bindings/cli/world.h"
#include "bindings/embed/interp.h"
#include "bindings/embed/moonshard_mpi.h"
#include "bindings/lua/module.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { REPORTER_PATIENCE = 15 }; /* seconds; longer than the slowest ms_join after a failure */

static ms_context *_Atomic running;
static atomic_bool lost_reader;

/* Whatever stops a job, such as Ctrl-C, also ends the `tee` that reads it, and that must not cut its save short. */
static void on_broken_pipe(int number) {
    ms_context *ctx = running;
    if (ctx && atomic_load(&ctx->stoppable)) {
        atomic_store(&ctx->stop, true);
        lost_reader = true;
    } else if (!lost_reader) {
        signal(number, SIG_DFL);
        raise(number);
    }
}

static void write_text(void *user, bool is_notice, const char *text, size_t length) {
    if (cli_console_write(((cli_session *)user)->console, is_notice, text, length))
        return;
    FILE *stream = is_notice ? stderr : stdout;
    fwrite(text, 1, length, stream);
    fflush(stream);
}

static void report(const ms_outcome *outcome, const ms_error *err) {
    fflush(stdout);
    if (outcome->unanimous)
        fprintf(stderr, "%s\n", err->message);
    else
        fprintf(stderr, "rank %d: %s\n", outcome->rank, err->message);
}

/* `asked_code` is os.exit's, or 0. A script that exits on all ranks has given its own reasons. */
static int end_session(cli_session *session, ms_status status, int asked_code, ms_error *err) {
    cli_bar_stop(); /* os.exit closes no task */
    cli_console_close(session->console);
    session->console = NULL;
    /* A terminal fails only once it has been closed. */
    if ((fflush(stdout) != 0 || ferror(stdout)) && status == MS_OK && !lost_reader && !session->at_terminal)
        status = ms_fail(err, MS_EIO, "moonshard: some of the output could not be written");
    if (status == MS_OK) /* ms_close would finish a background save too, but could not report its failure */
        status = ms_interp_protect(session->interp, ms_lua_settle_saves, NULL, err);
    ms_outcome outcome;
    status = ms_join(session->interp, status, &outcome, err);
    bool mine = outcome.rank == ms_rank(session->interp);
    int code = !mine ? 0 : asked_code ? asked_code : status == MS_EINTERRUPT ? EXIT_INTERRUPTED : EXIT_FAILURE;

    if (!outcome.complete && !mine) { /* the rank at fault reports and aborts, unless it has been lost since */
        sleep(REPORTER_PATIENCE);
        code = EXIT_FAILURE;
    }
    if (code != 0)
        cli_note_failure(session->interp, status);
    if (code != 0 && !(asked_code && outcome.unanimous))
        report(&outcome, err);
    if (!outcome.complete)
        cli_abort_world(code);

    if (code == 0 && lost_reader)
        code = 128 + SIGPIPE;
    running = NULL;
    cli_direct_signals(NULL);
    ms_close(session->interp);
    fflush(NULL);
    return session->uses_mpi ? cli_end_world(code) : code;
}

int cli_close(cli_session *session, ms_status status, ms_error *err) {
    return end_session(session, status, 0, err);
}

static void on_exit_call(void *user, int code, const char *line) {
    if (cli_console_exit(((cli_session *)user)->console, code, line))
        return;
    ms_error err;
    ms_status status = code == 0 ? MS_OK : ms_fail(&err, MS_ELUA, "%s: the script called os.exit(%d)", line, code);
    exit(end_session(user, status, code & 0xff, &err));
}

bool cli_open(cli_session *session, const cli_flags *flags, int *code) {
    ms_origin origin = ms_find_origin();
    *session = (cli_session){.uses_mpi = origin.size != 1, .at_terminal = isatty(STDOUT_FILENO)};
    ms_error err;
    if (session->uses_mpi && origin.offers_mpi)
        setenv(MS_RANK_MARK, "1", 1);
    if (session->uses_mpi && ms_start_mpi(&origin, &err) != MS_OK) {
        *code = cli_refuse(EXIT_FAILURE, "%s", err.message);
        return false;
    }
    if (session->uses_mpi)
        cli_set_up_world();
    ms_options options = {.size = sizeof options,
                          .threads = flags->threads,
                          .deadline = flags->deadline,
                          .user = session,
                          .write = write_text,
                          .exit = on_exit_call};
    ms_status status = session->uses_mpi ? ms_open_mpi(MPI_COMM_WORLD, &options, &session->interp, &err)
                                         : ms_open(&options, &session->interp, &err);
    if (status != MS_OK || cli_bar_offer(session, &err) != MS_OK) {
        fprintf(stderr, "moonshard: %s\n", err.message);
        cli_note_failure(NULL, err.code);
        *code = EXIT_FAILURE;
        if (session->uses_mpi)
            cli_abort_world(*code);
        return false;
    }
    running = session->interp->ctx;
    if (signal(SIGPIPE, on_broken_pipe) == SIG_IGN)
        signal(SIGPIPE, SIG_IGN);
    cli_direct_signals(session->interp);
    return true;
}

static ms_status run(cli_session *session, const cli_flags *flags, ms_error *err) {
    static const char START_PROFILE[] =
        "function start(path) start = nil return require('moonshard.profile').start(path) end";
    ms_interp *interp = session->interp;
    MS_TRY(cli_begin_restartable(interp, err));
    if (flags->listen)
        MS_TRY(cli_console_open(session, flags, CLI_PAUSABLE, err));
    if (flags->profile) {
        ms_any path = ms_any_text(flags->profile);
        MS_TRY(ms_run_string(interp, START_PROFILE, err));
        MS_TRY(ms_call(interp, "start", &path, 1, NULL, 0, err));
    }
    MS_TRY(ms_run_script(interp, flags->argv[0], flags->argc - 1, flags->argv + 1, err));
    return flags->profile ? ms_run_string(interp, "return require('moonshard.profile').finish()", err) : MS_OK;
}

int cli_run(int argc, char **argv) {
    cli_flags flags;
    cli_session session;
    int code;
    if (!cli_parse_flags("run", argc, argv, &flags, &code))
        return code;
    if (flags.argc == 0)
        return cli_refuse(EXIT_USAGE, "run needs a script, as in 'moonshard run train.lua'; see --help");
    cli_bar_open(true);
    if (!cli_become_rank("run", argc, argv, &flags, &code))
        return code;
    cli_keep_rank();
    if (!cli_open(&session, &flags, &code))
        return code;
    ms_error err;
    return cli_close(&session, run(&session, &flags, &err), &err);
}
