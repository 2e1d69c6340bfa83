/* A host that splits its ranks in two, and twice opens an interpreter on each half. */
#include <moonshard_mpi.h>
#include <stdio.h>
#include <stdlib.h>

static ms_error err;

static void expect(bool holds, int line) {
    if (holds)
        return;
    fprintf(stderr, "halves_main.c:%d: %s\n", line, err.message);
    _Exit(1);
}

#define EXPECT(claim) expect(claim, __LINE__)

static void use_half(int rank) {
    MPI_Comm half;
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
    ms_interp *interp;
    EXPECT(ms_open_mpi(half, NULL, &interp, &err) == MS_OK);
    MPI_Comm_free(&half);
    EXPECT(ms_rank(interp) == rank / 2 && ms_world_size(interp) == 2);

    ms_outcome outcome;
    ms_status status =
        ms_run_string(interp, "ms = require 'moonshard' assert(ms.rank() == 0, 'second') ms.barrier()", &err);
    EXPECT(ms_join(interp, status, &outcome, &err) == MS_ELUA && outcome.rank == 1 && outcome.complete);

    char code[128]; /* the halves are world ranks 0, 2 and 1, 3 */
    snprintf(code, sizeof code, "ms.init { tp = 2 } assert(ms.all_reduce(ms.tensor(%d)):item() == %d)", rank,
             rank % 2 ? 4 : 2);
    EXPECT(ms_run_string(interp, code, &err) == MS_OK);
    ms_close(interp);
}

int main(int argc, char **argv) {
    ms_interp *interp;
    EXPECT(ms_open_mpi(MPI_COMM_WORLD, NULL, &interp, &err) == MS_EINVAL);
    MPI_Init(&argc, &argv);
    EXPECT(ms_open_mpi(MPI_COMM_NULL, NULL, &interp, &err) == MS_EINVAL);
    int rank, sum;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    use_half(rank);
    use_half(rank);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    EXPECT(sum == 6);
    MPI_Finalize();
    return 0;
}
