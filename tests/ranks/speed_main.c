/* A benchmark, not a test: build/moonshard launch -n 2 build/tests/ranks_speed all_reduce handshake */
#include "tests/ranks/support.h"
#include "vm/ranks/lockstep.h"

enum { REPEATS = 31 };

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median_microseconds(double *seconds) {
    qsort(seconds, REPEATS, sizeof *seconds, ascending);
    return 1e6 * seconds[REPEATS / 2];
}

static double start_together(void) {
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Wtime();
}

static void all_reduce(void) {
    static const int counts[] = {16, 10000, 100000, 1000000, 10000000};
    for (int i = 0; i < MS_COUNT(counts); i++) {
        float *x = calloc((size_t)counts[i], sizeof *x);
        EXPECT(x != NULL);
        double ours[REPEATS], theirs[REPEATS];
        for (int repeat = 0; repeat < REPEATS; repeat++) {
            double start = start_together();
            OK(ms_comm_run(ring(0)->host, &(ms_collective){MS_ALL_REDUCE, MS_F32, MS_SUM, x, x, .count = counts[i]},
                           &err));
            ours[repeat] = MPI_Wtime() - start;
            start = start_together();
            MPI_Allreduce(MPI_IN_PLACE, x, counts[i], MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
            theirs[repeat] = MPI_Wtime() - start;
        }
        double a = median_microseconds(ours), b = median_microseconds(theirs);
        if (me == 0)
            printf("%8d floats: %8.1f us, MPI_Allreduce %8.1f us, %.2fx as fast\n", counts[i], a, b, b / a);
        free(x);
    }
}

static void handshake(void) {
    double seconds[REPEATS];
    for (int repeat = 0; repeat < REPEATS; repeat++) {
        double start = start_together();
        OK(ms_handshake_group(ctx, ring(0), 0, "stepping", NULL, &err));
        OK(ms_agree_group(ctx, ring(0), MS_OK, &err));
        seconds[repeat] = MPI_Wtime() - start;
    }
    if (me == 0)
        printf("handshake and agreement: %.1f us\n", median_microseconds(seconds));
}

int main(int argc, char **argv) {
    static const scenario scenarios[] = {{"all_reduce", all_reduce}, {"handshake", handshake}};
    return run_scenario(argc, argv, scenarios, MS_COUNT(scenarios));
}
