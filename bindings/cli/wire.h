/* What passes between a front end and rank 0 of a job: messages on a Unix socket that only its owner may use. */
#ifndef MS_CLI_WIRE_H
#define MS_CLI_WIRE_H

#include "vm/base/error.h"

#include <stdbool.h>
#include <stdint.h>

#define CLI_PROTOCOL "moonshard console 1"

typedef enum cli_kind {
    CLI_HELLO,    /* CLI_PROTOCOL. The job answers with its number of ranks, and "prompt" or "script" */
    CLI_ENTRY,    /* code to run */
    CLI_COMPLETE, /* the line up to the cursor. The job answers with a name on each line */
    CLI_INTERRUPT,
    CLI_QUIT,

    /* From the job. */
    CLI_READY,   /* for an entry; the text goes before the prompt */
    CLI_RESUMED, /* the script goes on, until an interrupt pauses it */
    CLI_GOODBYE, /* and why; the job lives */
    CLI_ENDED,

    /* Output: a rank's two streams, its calls of print, an entry's values and error, ms.print and notices. */
    CLI_STDOUT,
    CLI_STDERR,
    CLI_PRINT,
    CLI_VALUES,
    CLI_FAILURE,
    CLI_ONCE,
    CLI_NOTICE,
    CLI_KINDS
} cli_kind;

extern const char *const cli_kind_names[CLI_KINDS + 1]; /* for Lua; ends with NULL */

enum { CLI_LONGEST_MESSAGE = 1 << 24 };

typedef struct cli_header {
    uint32_t kind, rank, length; /* of the text that follows */
} cli_header;

ms_status cli_check_vacant(const char *path, ms_error *err); /* removes a socket that a dead job left there */
ms_status cli_listen(const char *path, int *out, ms_error *err);
ms_status cli_connect(const char *path, int *out, ms_error *err);
bool cli_peer_is_owner(int socket);

/* These are false if the other side has gone, or has been silent for `patience` seconds. The socket is then useless. */
bool cli_send(int socket, cli_header header, const char *text, double patience);
bool cli_receive(int socket, cli_header *header, char **text, double patience); /* reallocates *text; adds a NUL */

#endif
