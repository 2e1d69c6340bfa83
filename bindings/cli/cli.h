/* The moonshard program. It is a client of the library, and owns what the library leaves alone: the start and end of
 * MPI, signals, the terminal and the exit code. */
#ifndef MS_CLI_H
#define MS_CLI_H

#include "bindings/embed/moonshard.h"
#include "vm/base/error.h"

enum { EXIT_USAGE = 2, EXIT_INTERRUPTED = 130 };

/* Commands get the words after their name, and return the exit code. */
int cli_run(int argc, char **argv);
int cli_check(int argc, char **argv);
int cli_repl(int argc, char **argv);
int cli_launch(int argc, char **argv);
int cli_doctor(int argc, char **argv);
int cli_tool(const char *name, int argc, char **argv); /* stdlib/commands/NAME.lua */

/* main.c */
void cli_help(void);
int cli_refuse(int code, const char *format, ...) MS_PRINTF(2, 3); /* prints once per job; returns `code` */

/* flags.c */
typedef struct cli_flags {
    int ranks, threads, steps; /* 0 if not given */
    double deadline;
    int argc; /* the words after the flags */
    char **argv;
} cli_flags;

/* False if the command should end at once with *code: after --help, or a mistake. */
bool cli_parse_flags(int argc, char **argv, cli_flags *flags, int *code);
bool cli_parse_check_flags(int argc, char **argv, cli_flags *flags, int *code); /* --steps too */

/* launcher.c: how this process was started, and how it starts others */
typedef struct cli_origin {
    const char *launcher; /* NULL if there is none */
    int rank, size;       /* size is 0 if the launcher does not say */
    bool offers_mpi;
} cli_origin;

int cli_prepare(int argc, char **argv); /* first thing in main; edits argv, and returns its new length */
cli_origin cli_find_origin(void);
void cli_mark_as_rank(void); /* so that programs that this one starts do not take themselves for the same rank */

/* If -n asks for ranks that are not there yet, runs `command` and its words on them. Then, or after a mistake, this
 * process is done: false, with *code. */
bool cli_become_rank(const char *command, int argc, char **argv, const cli_flags *flags, int *code);

/* session.c */
typedef struct cli_session {
    ms_interp *interp;
    bool uses_mpi;
} cli_session;

bool cli_open(cli_session *session, const cli_flags *flags, int *code);
void cli_arm_interrupt(void); /* the next Ctrl-C interrupts the script, and the one after it kills */

/* Prints an error once for all ranks, closes everything, and gives the job's exit code. */
int cli_close(cli_session *session, ms_status status, ms_error *err);

#endif
