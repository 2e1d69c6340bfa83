/* One rank's interpreter, from the start of MPI to the job's exit code. */
#include "bindings/cli/cli.h"
#include "bindings/embed/moonshard_mpi.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { REPORTER_PATIENCE = 15 }; /* seconds; longer than the slowest ms_join after a failure */

static ms_interp *_Atomic interruptible;

static void on_interrupt(int number) {
    (void)number;
    ms_interp *interp = interruptible;
    if (interp)
        ms_interrupt(interp); /* NOLINT(bugprone-signal-handler): it only sets flags */
}

/* SIGUSR2 is how -n passes Ctrl-C through mpirun. */
void cli_arm_interrupt(void) {
    struct sigaction action = {.sa_handler = on_interrupt, .sa_flags = (int)SA_RESETHAND};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGUSR2, &action, NULL);
}

static void write_text(void *user, bool is_notice, const char *text, size_t length) {
    (void)user;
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
    if ((fflush(stdout) != 0 || ferror(stdout)) && status == MS_OK)
        status = ms_fail(err, MS_EIO, "moonshard: some of the output could not be written");
    ms_outcome outcome;
    status = ms_join(session->interp, status, &outcome, err);
    bool mine = outcome.rank == ms_rank(session->interp);
    int code = !mine ? 0 : asked_code ? asked_code : status == MS_EINTERRUPT ? EXIT_INTERRUPTED : EXIT_FAILURE;

    if (!outcome.complete && !mine) { /* the rank at fault reports and aborts, unless it has been lost since */
        sleep(REPORTER_PATIENCE);
        code = EXIT_FAILURE;
    }
    if (code != 0 && !(asked_code && outcome.unanimous))
        report(&outcome, err);
    if (!outcome.complete) {
        fflush(NULL);
        MPI_Abort(MPI_COMM_WORLD, code);
    }

    interruptible = NULL;
    ms_close(session->interp);
    fflush(NULL);
    if (session->uses_mpi) { /* no rank exits, and so has the rest killed, before all have closed their files */
        MPI_Allreduce(MPI_IN_PLACE, &code, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
        MPI_Finalize();
    }
    return code;
}

int cli_close(cli_session *session, ms_status status, ms_error *err) {
    return end_session(session, status, 0, err);
}

static void on_exit_call(void *user, int code, const char *line) {
    ms_error err;
    ms_status status = code == 0 ? MS_OK : ms_fail(&err, MS_ELUA, "%s: the script called os.exit(%d)", line, code);
    exit(end_session(user, status, code & 0xff, &err));
}

static bool start_mpi(const cli_origin *origin, int *code) {
    int size = 1, level;
    if (origin->offers_mpi) {
        cli_mark_as_rank();
        MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &level);
        MPI_Comm_size(MPI_COMM_WORLD, &size);
        if (origin->size == 0 || origin->size == size)
            return true;
        MPI_Finalize();
    }
#ifdef OPEN_MPI
    const char *right = "Open MPI's mpirun or srun --mpi=pmix";
#else
    const char *right = "MPICH's mpirun or srun --mpi=pmi2";
#endif
    *code =
        cli_refuse(EXIT_FAILURE, "%s started %d processes, but they are not one MPI job; use 'moonshard run -n %d', %s",
                   origin->launcher, origin->size, origin->size, right);
    return false;
}

bool cli_open(cli_session *session, const cli_flags *flags, int *code) {
    cli_origin origin = cli_find_origin();
    *session = (cli_session){.uses_mpi = origin.size != 1};
    if (session->uses_mpi && !start_mpi(&origin, code))
        return false;
    ms_options options = {.size = sizeof options,
                          .threads = flags->threads,
                          .deadline = flags->deadline,
                          .user = session,
                          .write = write_text,
                          .exit = on_exit_call};
    ms_error err;
    if ((session->uses_mpi ? ms_open_mpi(MPI_COMM_WORLD, &options, &session->interp, &err)
                           : ms_open(&options, &session->interp, &err)) != MS_OK) {
        fprintf(stderr, "moonshard: %s\n", err.message);
        *code = EXIT_FAILURE;
        if (session->uses_mpi)
            MPI_Abort(MPI_COMM_WORLD, *code);
        return false;
    }
    interruptible = session->interp;
    cli_arm_interrupt(); /* after MPI has set its own handlers */
    return true;
}

int cli_run(int argc, char **argv) {
    cli_flags flags;
    cli_session session;
    int code;
    if (!cli_parse_flags(argc, argv, &flags, &code))
        return code;
    if (flags.argc == 0)
        return cli_refuse(EXIT_USAGE, "run needs a script, as in 'moonshard run train.lua'; see --help");
    if (!cli_become_rank("run", argc, argv, &flags, &code) || !cli_open(&session, &flags, &code))
        return code;
    ms_error err;
    return cli_close(&session, ms_run_script(session.interp, flags.argv[0], flags.argc - 1, flags.argv + 1, &err),
                     &err);
}
