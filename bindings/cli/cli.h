/* The moonshard program. It is a client of the library, and owns what the library leaves alone: the start and end of
 * MPI, signals, the terminal and the exit code. */
#ifndef MS_CLI_H
#define MS_CLI_H

#include "bindings/embed/moonshard.h"
#include "kernels/comm/origin.h"

#include <signal.h>

enum { EXIT_USAGE = 2, EXIT_INTERRUPTED = 130 };

/* Commands get the words after their name, and return the exit code. */
int cli_run(int argc, char **argv);
int cli_check(int argc, char **argv);
int cli_plan(int argc, char **argv);
int cli_repl(int argc, char **argv);
int cli_attach(int argc, char **argv);
int cli_launch(int argc, char **argv);
int cli_doctor(int argc, char **argv);
int cli_download(int argc, char **argv);
int cli_tool(int argc, char **argv);     /* stdlib/commands/NAME.lua; its words begin with the name */
int cli_complete(int argc, char **argv); /* for a shell; the last word is the one that is being typed */

/* main.c */
enum {
    CLI_TAKES_RANKS = 1,
    CLI_TAKES_JOB = 2,
    CLI_TAKES_RESTARTS = 4,
    CLI_TAKES_LISTEN = 8,
    CLI_TAKES_PROFILE = 16,
    CLI_TAKES_STEPS = 32
};

typedef struct cli_command {
    const char *name, *usage, *summary;
    int (*run)(int argc, char **argv); /* NULL for cli_tool */
    const char *module;                /* that has its flags, if they are read in Lua */
    int takes;                         /* otherwise, which of cli_known_flags */
} cli_command;

extern const cli_command cli_commands[]; /* ends with a NULL name */

const cli_command *cli_find_command(const char *name); /* NULL if there is none */
bool cli_is_script(const char *word);                  /* by its name alone: a built-in one, or NAME.lua */
void cli_help(void);
int cli_refuse(int code, const char *format, ...) MS_PRINTF(2, 3); /* prints once per job; returns `code` */

/* flags.c */
enum { CLI_MOST_RANKS = 1024 };

typedef struct cli_flag {
    const char *name, *value, *help;
    int needs; /* a CLI_TAKES_ */
} cli_flag;

extern const cli_flag cli_known_flags[]; /* ends with a NULL name */

typedef struct cli_flags {
    int ranks, threads, steps, restarts, min_ranks; /* 0 if not given; --hosts and --restarts imply `ranks` */
    double deadline;
    const char *listen, *profile, *hosts;
    int argc; /* the words after the flags */
    char **argv;
} cli_flags;

/* False if the command should end at once with *code: after --help, or a mistake. */
bool cli_parse_flags(const char *command, int argc, char **argv, cli_flags *flags, int *code);

/* launcher.c: how this process was started, and how it starts others */
int cli_prepare(int argc, char **argv); /* first thing in main; edits argv, and returns its new length */
bool cli_started_by_us(void);           /* as one of the ranks of -n */
bool cli_supervisor_has_bar(void);
bool cli_launches_with_srun(void);

/* If -n asks for ranks that are not there yet, runs `command` and its words on them. Then, or after a mistake, this
 * process is done: false, with *code. */
bool cli_become_rank(const char *command, int argc, char **argv, const cli_flags *flags, int *code);

/* supervisor.c. True in a new process, which must become mpirun. This one passes signals on until that has ended, and
 * then gets false, with *code. Ranks that `may_save` decide for themselves what a request to stop means.
 * With `news`, their notes go there, and reporting a failure is left to the caller. */
typedef struct cli_news cli_news;
bool cli_fork_mpirun(bool may_save, cli_news *news, int *code);
void cli_hold_signals(bool may_save); /* those that it passes on; they stay held after it */
int cli_pending_stop(void);           /* one of them that asks for a stop, or 0 */
void cli_report_death(int signal_number);

/* banners.c */
typedef struct cli_banners {
    enum { CLI_IN_TEXT, CLI_AFTER_RULE, CLI_IN_BANNER, CLI_AFTER_BANNER } place;
    char line[1024]; /* so far */
    size_t length;
} cli_banners;

/* Passes text on to stderr. No text is the end. */
void cli_copy_without_banners(cli_banners *banners, const char *text, size_t length);

/* signals.c. Open MPI's mpirun kills its ranks on SIGINT and SIGTERM, but passes these on. */
enum { CLI_RELAYED_INT = SIGUSR2, CLI_RELAYED_TERM = SIGALRM };

void cli_direct_signals(ms_interp *interp); /* after MPI has set its own handlers; NULL before ms_close */

/* session.c */
typedef struct cli_console cli_console;

typedef struct cli_session {
    ms_interp *interp;
    cli_console *console; /* NULL unless it listens */
    bool uses_mpi, at_terminal;
} cli_session;

bool cli_open(cli_session *session, const cli_flags *flags, int *code);

/* Prints an error once for all ranks, closes everything, and gives the job's exit code. */
int cli_close(cli_session *session, ms_status status, ms_error *err);

/* bar.c */

/* Call it before anything takes stdout or stderr. It does nothing unless stderr is the terminal that we run in, or if a
 * command that `prints_meanwhile` does so into a pipe. */
void cli_bar_open(bool prints_meanwhile);
bool cli_bar_is_open(void);
bool cli_bar_has_stdout(void);                                /* that is the same terminal */
void cli_bar_show(const char *state);                         /* "" takes it away */
void cli_bar_stop(void);                                      /* for good; safe in a signal handler */
ms_status cli_bar_offer(cli_session *session, ms_error *err); /* to the standard library, if there is a bar */

/* tool.c, for commands that run as one process. `result` may be NULL. */
void cli_require(struct lua_State *L, const char *module);                  /* pushes it */
void cli_push_words(struct lua_State *L, int argc, char **argv, int first); /* as a table, from that index on */
bool cli_open_alone(const char *name, cli_session *session, int *code);
ms_status cli_call_with_words(ms_interp *interp, const char *function, int argc, char **argv, ms_any *result,
                              ms_error *err);

/* console.c: a job that front ends attach to */
typedef enum cli_role {
    CLI_PAUSABLE,    /* runs a script, which a front end can pause */
    CLI_OPEN_PROMPT, /* runs entries */
    CLI_OWN_PROMPT   /* the same, for the front end that started it */
} cli_role;

/* Listens on flags->listen. For a prompt, this returns when the job is to end. Collective. */
ms_status cli_console_open(cli_session *session, const cli_flags *flags, cli_role role, ms_error *err);
void cli_console_close(cli_console *console); /* these accept NULL */

bool cli_console_in_entry(const cli_console *console);

/* Whether an entry is running, which then takes the text, or is ended by that call of os.exit. */
bool cli_console_write(cli_console *console, bool is_notice, const char *text, size_t length);
bool cli_console_exit(cli_console *console, int code, const char *line);

/* terminal.c: a front end */
typedef struct cli_front {
    const char *path;
    int socket;
    bool owns_job;
} cli_front;

typedef enum cli_fate { CLI_JOB_LIVES, CLI_JOB_ENDS, CLI_JOB_LOST, CLI_JOB_UNWANTED /* to be killed */ } cli_fate;

typedef struct cli_parting {
    cli_fate fate;
    int code;
} cli_parting;

cli_parting cli_converse(const cli_front *front);

#endif
