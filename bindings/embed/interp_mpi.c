/* Apart from interp.c, so that a host that links statically and runs on one rank needs no MPI. */
#include "bindings/embed/interp.h"
#include "bindings/embed/moonshard_mpi.h"
#include "kernels/comm/mpi.h"

ms_status ms_open_mpi(MPI_Comm comm, const ms_options *options, ms_interp **out, ms_error *err) {
    ms_network *network;
    MS_TRY(ms_mpi_open(comm, &network, err));
    int cores = network->cores;
    if (network->size == 1) {
        network->ops->free(network);
        network = NULL;
    }
    ms_interp *interp = NULL;
    ms_status status = ms_mpi_agree(comm, ms_interp_open(network, cores, options, &interp, err), err);
    if (status == MS_OK)
        *out = interp;
    else
        ms_close(interp);
    return status;
}
