/* A job's side of the prompt. Rank 0 talks to the front end, hands its entries to the other ranks and passes their
 * output back. server.c has the socket, relay.c an entry in progress, and console.c what stdlib/console calls. */
#ifndef MS_CLI_CONSOLE_H
#define MS_CLI_CONSOLE_H

#include "bindings/cli/cli.h"
#include "bindings/cli/wire.h"
#include "bindings/embed/interp.h"
#include "vm/ranks/context.h"

#include <mpi.h>
#include <sys/stat.h>
#include <time.h>

/* On MPI_COMM_WORLD, which is the program's own: the library works on a copy. */
enum { CLI_ENTRY_TAG, CLI_INTERRUPT_TAG, CLI_OUTPUT_TAG };

typedef struct cli_server {
    const char *path;
    struct stat file;     /* of the socket, so that no other is removed */
    int listener, client; /* -1 if there is none, as on every rank but 0 */
    char *request;        /* the text of the latest */
    bool wanted;          /* someone has attached, or pressed Ctrl-C, since the script last paused */
} cli_server;

typedef struct cli_capture {
    int file, original;
    off_t offset; /* of what has not been passed on */
} cli_capture;

typedef struct cli_bytes {
    char *data;
    size_t length, capacity;
} cli_bytes;

typedef struct cli_relay {
    cli_capture captures[2]; /* stdout, stderr */
    cli_bytes waiting, sent; /* output for rank 0 */
    MPI_Request sending;
    timer_t clock;
    bool has_clock;
    atomic_bool in_entry;                          /* the clock's signal handler reads it */
    int64_t entry, doomed;                         /* counts; `doomed` is the latest that was interrupted */
    double attended_at, failed_at, interrupted_at; /* the last two are 0 until it happens in this entry */
    bool exiting;                                  /* this entry has called os.exit */
    int exit_code;
} cli_relay;

struct cli_console {
    ms_interp *interp;
    ms_context *ctx;
    bool is_prompt; /* the job only serves the prompt; otherwise it runs a script, which the prompt pauses */
    bool resumed;   /* that script is running */
    cli_server server;
    cli_relay relay;
};

/* server.c; on other ranks than 0 these do nothing. */
ms_status cli_server_open(cli_console *c, const char *path, ms_error *err);
void cli_server_close(cli_console *c);
bool cli_server_tell(cli_console *c, cli_header header, const char *text); /* false if nobody is there */
void cli_server_say(cli_console *c, cli_kind kind, const char *text);
void cli_server_dismiss(cli_console *c, const char *why);

/* On rank 0. A paused script must go on when its front end has gone, and to honour a signal. */
bool cli_must_resume(const cli_console *c);

/* The next request, with its text in server.request, or CLI_KINDS after `seconds`. A new front end replaces the old
 * one, and is reported as CLI_HELLO. */
cli_header cli_server_wait(cli_console *c, double seconds);

/* relay.c. Between begin and finish, output goes to the front end and its interrupts reach every rank. */
ms_status cli_relay_open(cli_console *c, ms_error *err);
void cli_relay_close(cli_console *c);
void cli_relay_begin(cli_console *c);
void cli_relay_emit(cli_console *c, cli_kind kind, const char *text, size_t length);
void cli_relay_interrupt(cli_console *c); /* this rank's entry, whatever it catches */

/* Brings the ranks back in step, and replaces `votes` with their maxima. Fails only if the job cannot go on. */
ms_status cli_relay_finish(cli_console *c, ms_status outcome, int64_t *votes, int count, ms_error *err);

#endif
