/* What mpi_network.c and mpi_collectives.c share. */
#ifndef MS_MPI_PRIVATE_H
#define MS_MPI_PRIVATE_H

#include "kernels/comm/mpi.h"

typedef struct ms_mpi_network {
    ms_network base;
    MPI_Comm comm;
    bool unbuffered;
    struct envelope *in_flight, *spare;
    struct mpi_comm *comms;
} ms_mpi_network;

enum { MS_LOCKSTEP_TAG = 0 }; /* rings have the tags above it */

/* Turns an MPI return code into a status; a failure breaks the network. */
ms_status ms_mpi_check(ms_mpi_network *n, int code, ms_error *err);

ms_status ms_mpi_connect(ms_network *n, int ring_id, const int *ranks, int size, ms_comm **out, ms_error *err);

#endif
