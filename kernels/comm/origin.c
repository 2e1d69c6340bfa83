#include "kernels/comm/origin.h"

#include <mpi.h>
#include <stdlib.h>
#include <string.h>

/* In this order, since mpirun may run inside an allocation of Slurm's. */
static const struct {
    const char *name, *rank, *size;
} launchers[] = {
    {"Open MPI's mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"a PMI launcher such as MPICH's", "PMI_RANK", "PMI_SIZE"},
    {"torchrun", "RANK", "LOCAL_WORLD_SIZE"},
    {"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
};

static int number_in(const char *variable) {
    const char *text = getenv(variable);
    return text ? (int)strtol(text, NULL, 10) : 0;
}

ms_origin ms_find_origin(void) {
    bool pmix = getenv("PMIX_RANK") != NULL;
    for (int i = 0; i < MS_COUNT(launchers); i++) {
        if (!getenv(launchers[i].size) || !getenv(launchers[i].rank))
            continue;
        bool torchrun = strcmp(launchers[i].name, "torchrun") == 0;
        return (ms_origin){launchers[i].name, number_in(launchers[i].rank),
                           number_in(torchrun ? "WORLD_SIZE" : launchers[i].size),
                           !torchrun && (pmix || strcmp(launchers[i].name, "srun") != 0)};
    }
    return pmix ? (ms_origin){"a PMIx launcher", number_in("PMIX_RANK"), 0, true} : (ms_origin){.size = 1};
}

ms_status ms_start_mpi(const ms_origin *origin, ms_error *err) {
    int size = 1, level, ended;
    MPI_Finalized(&ended);
    if (origin->offers_mpi && !ended) {
        MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &level);
        MPI_Comm_size(MPI_COMM_WORLD, &size);
        if (origin->size == 0 || origin->size == size)
            return MS_OK;
        MPI_Finalize();
    }
#ifdef OPEN_MPI
    const char *right = "Open MPI's mpirun or srun --mpi=pmix";
#else
    const char *right = "MPICH's mpirun or srun --mpi=pmi2";
#endif
    return ms_fail(err, MS_ECOMM,
                   "%s started %d processes, but they are not one MPI job; use 'moonshard run -n %d', %s",
                   origin->launcher, origin->size, origin->size, right);
}
