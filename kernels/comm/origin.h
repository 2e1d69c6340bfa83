/* How this process was started, and the start of MPI, for the program and for a stock lua. */
#ifndef MS_ORIGIN_H
#define MS_ORIGIN_H

#include "vm/base/error.h"

#include <stdbool.h>

/* A rank of the program sets this, so that the processes it starts do not take themselves for the same rank. */
#define MS_RANK_MARK "MOONSHARD_PARENT_IS_RANK"

typedef struct ms_origin {
    const char *launcher; /* NULL if there is none */
    int rank, size;       /* size is 0 if the launcher does not say */
    bool offers_mpi;
} ms_origin;

ms_origin ms_find_origin(void); /* from the environment alone */

/* Fails, with MPI not running, if the launcher's processes are not one MPI job. */
ms_status ms_start_mpi(const ms_origin *origin, ms_error *err);

#endif
