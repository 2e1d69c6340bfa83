/* Moonshard for C and C++ programs. A call that fails returns a status other than MS_OK and fills *err. */
#ifndef MOONSHARD_H
#define MOONSHARD_H

#include "moonshard_error.h"

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MS_VERSION "0.1.0"

/* A Lua state with its devices and its place among the ranks. Interpreters share nothing. One thread uses an
 * interpreter at a time. */
typedef struct ms_interp ms_interp;

/* Zero is the default of every field but `size`, and new fields are added at the end:
 *     ms_options options = {.size = sizeof options, .threads = 4}; */
typedef struct ms_options {
    size_t size;
    int threads;     /* default: OMP_NUM_THREADS, or else this rank's share of the cores */
    double deadline; /* seconds that a rank may wait for another; default 600 */
    void *user;      /* passed to the callbacks */

    /* Gets the text of ms.print, and notices. By default the first goes to stdout and notices are dropped. */
    void (*write)(void *user, bool is_notice, const char *text, size_t length);

    /* Called by os.exit, with the script's line. It may call ms_join and ms_close if it then ends the process.
     * If it is NULL or returns, os.exit raises an error. */
    void (*exit)(void *user, int code, const char *line);
} ms_options;

const char *ms_version(void); /* of the library that is loaded */

/* One rank, without MPI. `options` may be NULL, and is copied. *out is untouched on failure. */
ms_status ms_open(const ms_options *options, ms_interp **out, ms_error *err);
void ms_close(ms_interp *interp); /* accepts NULL; never waits for another rank */

int ms_rank(const ms_interp *interp);
int ms_world_size(const ms_interp *interp);

/* These run Lua source, never bytecode. Globals last from one call to the next, also after an error. */
ms_status ms_run_string(ms_interp *interp, const char *code, ms_error *err);

/* `script` is a path or the name of a built-in script. The arguments become `arg` and `...`. */
ms_status ms_run_script(ms_interp *interp, const char *script, int argc, char *const *argv, ms_error *err);
const char *ms_script_name(int index); /* the built-in ones, from 0; NULL after the last */

/* For a prompt: an expression's values are printed. *incomplete says whether a failure is a syntax error that more
 * lines could mend; then nothing has run. */
ms_status ms_run_entry(ms_interp *interp, const char *code, bool *incomplete, ms_error *err);

/* Stops the call in progress with MS_EINTERRUPT, between two Lua statements or two steps. Safe in a signal handler. */
void ms_interrupt(ms_interp *interp);

typedef struct ms_outcome {
    int rank;       /* whose error this is; -1 if none failed */
    bool unanimous; /* every rank failed, with the same message */
    bool complete;  /* every rank answered, and they can go on; otherwise the host should abort the job */
} ms_outcome;

/* Every rank calls this after a run, with that run's status and *err. Ranks that are waiting for the caller, or come
 * to, fail at once instead of at the deadline. All get the error of the lowest rank that failed by itself. Once a rank
 * has failed, the others have two seconds to arrive. */
ms_status ms_join(ms_interp *interp, ms_status status, ms_outcome *outcome, ms_error *err);

#ifdef __cplusplus
}
#endif
#endif
