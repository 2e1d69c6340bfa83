/* A host that splits its ranks in two, and twice opens an interpreter on each half and trains there. */
#include "tests/embed/expect.h"

#include <math.h>
#include <moonshard_mpi.h>
#include <signal.h>

static const char TRAINING[] =
    "ms = require 'moonshard'\n"
    "function train(seed) ms.init { tp = ms.world_size(), seed = seed }\n"
    "  local trainer = ms.Trainer { optimizer = ms.optim.lamb { lr = 0.02 }, model = function(batch)\n"
    "    return ms.mse_loss(ms.nn.mlp('mlp', batch.x, 10), batch.x) end }\n"
    "  local batch = { x = ms.randn { 5, 4 } }\n"
    "  local first = trainer:step(batch).loss for _ = 1, 18 do trainer:step(batch) end\n"
    "  return first, trainer:step(batch).loss end";

/* Closes the interpreter, and gives the last loss. */
static double train(ms_interp *interp, int seed) {
    ms_any losses[2] = {{0}};
    EXPECT_OK(ms_run_string(interp, TRAINING, &err));
    EXPECT_OK(ms_call(interp, "train", (ms_any[]){ms_any_integer(seed)}, 1, losses, 2, &err));
    EXPECT(losses[1].number < losses[0].number);
    ms_close(interp);
    return losses[1].number;
}

static void use_half(int rank, int seed) {
    MPI_Comm half;
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
    ms_interp *interp = NULL;
    EXPECT_OK(ms_open_mpi(half, NULL, &interp, &err));
    MPI_Comm_free(&half);
    EXPECT(ms_rank(interp) == rank / 2 && ms_world_size(interp) == 2);

    ms_outcome outcome;
    ms_status status =
        ms_run_string(interp, "ms = require 'moonshard' assert(ms.rank() == 0, 'second') ms.barrier()", &err);
    EXPECT(ms_join(interp, status, &outcome, &err) == MS_ELUA && outcome.rank == 1 && outcome.complete);

    double split = train(interp, seed);
    EXPECT_OK(ms_open(&(ms_options){.size = sizeof(ms_options), .threads = 1}, &interp, &err));
    EXPECT(fabs(split - train(interp, seed)) < 1e-5 * split);
}

int main(int argc, char **argv) {
    ms_interp *interp;
    EXPECT(ms_open_mpi(MPI_COMM_WORLD, NULL, &interp, &err) == MS_EINVAL);
    MPI_Init(&argc, &argv);
    EXPECT(ms_open_mpi(MPI_COMM_NULL, NULL, &interp, &err) == MS_EINVAL);
    struct sigaction before[SIGSYS], after;
    for (int number = 1; number < SIGSYS; number++)
        sigaction(number, NULL, &before[number]);

    int rank, sum;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    EXPECT(ms_open_mpi(MPI_COMM_WORLD, &(ms_options){.size = rank == 2 ? 0 : sizeof(ms_options)}, &interp, &err) ==
           MS_EINVAL);
    use_half(rank, 1 + rank % 2); /* each half has a problem of its own */
    use_half(rank, 3 + rank % 2);

    for (int number = 1; number < SIGSYS; number++)
        EXPECT(sigaction(number, NULL, &after) == 0 && after.sa_handler == before[number].sa_handler);
    MPI_Errhandler handler;
    MPI_Comm_get_errhandler(MPI_COMM_WORLD, &handler);
    EXPECT(handler == MPI_ERRORS_ARE_FATAL);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    EXPECT(sum == 6);

    EXPECT_OK(ms_open_mpi(MPI_COMM_WORLD, NULL, &interp, &err));
    EXPECT_OK(ms_run_string(interp, "require('moonshard').barrier()", &err));
    MPI_Finalize();
    ms_close(interp);
    return 0;
}
