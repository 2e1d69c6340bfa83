/* `moonshard run --restarts` and `--hosts`. The supervisor briefs each start's ranks on their command line, and they
 * answer with notes in their stderr, which every launcher carries back from every host. */
#ifndef MS_CLI_RESTART_H
#define MS_CLI_RESTART_H

#include "bindings/cli/cli.h"

enum { CLI_NAME_BYTES = 256, CLI_NOTE_BYTES = 4096 /* what a pipe takes in one piece */, CLI_MEMO_BYTES = 1 << 16 };

/* hosts.c */
typedef struct cli_host {
    char name[CLI_NAME_BYTES];
    int slots;
    bool is_lost;
} cli_host;

typedef struct cli_hosts {
    int count;
    cli_host at[CLI_MOST_RANKS];
} cli_hosts;

ms_status cli_parse_hosts(const char *text, cli_hosts *hosts, ms_error *err);
int cli_slots(const cli_hosts *hosts); /* of those that are not lost */

/* Runs this program on each host, says which are newly lost or back, and returns how many of them there are. Gives up
 * at once if a signal to stop is pending. */
int cli_probe_hosts(cli_hosts *hosts, const cli_flags *flags);

/* notes.c */
typedef enum cli_end { CLI_UNEXPLAINED, CLI_OWN_END, CLI_RANK_KILLED, CLI_RANK_SILENT, CLI_LATE_START } cli_end;

/* What the notes of one start have told. */
struct cli_news {
    cli_end end;                                /* the first that was told of; the rest follow from it */
    int rank, signal;                           /* the rank is -1 if it is not known */
    long step;                                  /* 0 before the first */
    bool has_started;                           /* some rank has */
    double start_by;                            /* by ms_now, MPI must have joined them all; 0 once it has */
    int asked_by;                               /* a signal with which the user asked for a stop, or 0 */
    char hosts[CLI_MOST_RANKS][CLI_NAME_BYTES]; /* by rank */

    /* These last from start to start. */
    int unit; /* the ranks must be a multiple of it */
    char memos[CLI_MEMO_BYTES];
};

typedef struct cli_note_reader {
    size_t matched, length; /* of a note's mark and its text, so far */
    char text[CLI_NOTE_BYTES];
} cli_note_reader;

bool cli_has_failed(const cli_news *news); /* in a way that a restart may get past */
void cli_note(const char *format, ...) MS_PRINTF(1, 2);
void cli_note_progress(const char *state);

/* Copies what is not a note to `rest`, which has room for CLI_NOTE_BYTES more, and returns its length. Without `news`,
 * only the progress bar's notes count. */
size_t cli_take_notes(cli_note_reader *reader, cli_news *news, const char *text, size_t length, char *rest);

/* keeper.c: a rank's side */
typedef struct cli_brief {
    int ranks, full_ranks; /* of this start, and as they were asked for; 0 in a job that is not restarted */
    double elapsed;        /* seconds since the first start */
    const char *memos;
} cli_brief;

enum { CLI_BRIEF_MARK = '=' };
void cli_read_brief(const char *word);
const cli_brief *cli_own_brief(void);

/* These do nothing without a brief. */
void cli_keep_rank(void); /* returns in a new process, whose death this one tells of */
ms_status cli_begin_restartable(ms_interp *interp, ms_error *err);
void cli_note_failure(const ms_interp *interp, ms_status status);

/* launcher.c */
typedef struct cli_start {
    const char *command;
    int argc;
    char **argv;
    int ranks;
    const cli_host *hosts; /* the first that are not lost take the ranks; may be NULL */
    int host_count;
    const char *brief; /* may be NULL */
} cli_start;

_Noreturn void cli_exec_mpirun(const cli_start *start, const cli_flags *flags);

/* restart.c. Runs the job, as often as the flags allow, and returns its exit code. */
int cli_run_on_hosts(cli_start start, const cli_flags *flags);

#endif
