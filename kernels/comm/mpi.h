/* Ranks joined by MPI 3.1. */
#ifndef MS_MPI_H
#define MS_MPI_H

#include "vm/ranks/network.h"

#include <mpi.h>

/* Collective over `comm`, of which the network uses its own duplicate. MPI must run until the network is freed.
 * With MOONSHARD_UNBUFFERED_SENDS set, every send waits for its receiver, as a large one or NCCL's may. */
ms_status ms_mpi_open(MPI_Comm comm, ms_network **out, ms_error *err);

/* For the steps of opening, which have no network yet: every rank gets the error of the lowest one that failed. */
ms_status ms_mpi_agree(MPI_Comm comm, ms_status mine, ms_error *err);

#endif
