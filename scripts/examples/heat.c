/* An MPI solver of the heat equation on a ring, with a conductivity that grows with the temperature. Inside its time
 * loop it trains a surrogate (heat.lua) on each rank's own cells, and then steps with the surrogate alone.
 *     cc heat.c $(pkg-config --cflags --libs moonshard) -o heat && mpirun -n 3 ./heat heat.lua */
#include <math.h>
#include <moonshard_mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { CELLS = 96, EPISODES = 150, TRAINING_STEPS = 10, TEST_STEPS = 100 };

/* This rank's cells are u[1] to u[count]. u[0] and u[count + 1] are its neighbours'. */
typedef struct field {
    int first, count;
    double u[CELLS + 2], change[CELLS];
} field;

static int rank, size;
static ms_error err;

static void check(ms_status status) {
    if (status == MS_OK)
        return;
    fprintf(stderr, "rank %d: %s\n", rank, err.message);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void exchange(field *f) {
    int left = (rank + size - 1) % size, right = (rank + 1) % size;
    MPI_Sendrecv(&f->u[1], 1, MPI_DOUBLE, left, 0, &f->u[f->count + 1], 1, MPI_DOUBLE, right, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    MPI_Sendrecv(&f->u[f->count], 1, MPI_DOUBLE, right, 1, &f->u[0], 1, MPI_DOUBLE, left, 1, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
}

/* Every rank has a cell, and later ranks have more. */
static int first_cell(int r) {
    return r + (CELLS - size) * r * r / (size * size);
}

static field start(int episode) {
    field f = {.first = first_cell(rank), .count = first_cell(rank + 1) - first_cell(rank)};
    for (int i = 1; i <= f.count; i++) {
        double angle = 8 * atan(1) * (f.first + i) / CELLS;
        f.u[i] = 0.6 * sin(angle + episode) + 0.3 * sin((3 + episode % 5) * angle);
    }
    exchange(&f);
    return f;
}

static double flux(double from, double to) {
    double mean = (from + to) / 2;
    return 0.2 * (1 + 0.5 * mean) * (from - to);
}

static void solve(field *f) {
    for (int i = 1; i <= f->count; i++)
        f->change[i - 1] = flux(f->u[i - 1], f->u[i]) - flux(f->u[i], f->u[i + 1]);
}

static void advance(field *f) {
    for (int i = 1; i <= f->count; i++)
        f->u[i] += f->change[i - 1];
    exchange(f);
}

/* Row i is u[i], u[i + 1] and u[i + 2]: overlapping rows, described by strides. */
static ms_array stencil_of(field *f) {
    static const int64_t strides[] = {1, 1};
    return (ms_array){.data = f->u, .type = MS_FLOAT64, .ndim = 2, .shape = {f->count, 3}, .strides = strides};
}

static ms_array change_of(field *f) {
    return (ms_array){.data = f->change, .type = MS_FLOAT64, .ndim = 2, .shape = {f->count, 1}};
}

static double train(ms_interp *interp, field *f, double lr) {
    ms_array stencil = stencil_of(f), change = change_of(f);
    ms_tensor *x = NULL, *y = NULL;
    check(ms_lend(interp, &stencil, &x, &err));
    check(ms_lend(interp, &change, &y, &err));
    ms_any args[] = {ms_any_tensor(x), ms_any_tensor(y), ms_any_number(lr)}, loss;
    check(ms_call(interp, "surrogate.train", args, 3, &loss, 1, &err));
    ms_take_back(x);
    ms_take_back(y);
    return loss.number;
}

static void predict(ms_interp *interp, field *f) {
    ms_array stencil = stencil_of(f), change = change_of(f);
    ms_tensor *x = NULL;
    check(ms_lend(interp, &stencil, &x, &err));
    ms_any arg = ms_any_tensor(x), result;
    check(ms_call(interp, "surrogate.predict", &arg, 1, &result, 1, &err));
    check(ms_copy_out(interp, result.tensor, &change, &err));
    ms_take_back(x);
}

static double distance(const field *a, const field *b) {
    double sum = 0;
    for (int i = 1; i <= a->count; i++)
        sum += (a->u[i] - b->u[i]) * (a->u[i] - b->u[i]);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    return sqrt(sum / CELLS);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc != 2 || size > CELLS)
        check(MS_FAIL(&err, MS_EINVAL, "usage: heat heat.lua, on at most %d ranks", CELLS));
    ms_interp *interp = NULL;
    check(ms_open_mpi(MPI_COMM_WORLD, &(ms_options){.size = sizeof(ms_options), .threads = 1}, &interp, &err));
    check(ms_run_script(interp, argv[1], 0, NULL, &err));

    for (int episode = 1; episode <= EPISODES; episode++) {
        field f = start(episode);
        double loss = 0;
        for (int step = 0; step < TRAINING_STEPS; step++) {
            solve(&f);
            loss = train(interp, &f, 0.02 * (EPISODES + 1 - episode) / EPISODES);
            advance(&f);
        }
        if (rank == 0 && (episode == 1 || episode % 50 == 0))
            printf("episode %3d  loss %.2e\n", episode, loss);
    }

    field initial = start(0), solved = initial, predicted = initial; /* a start that it has not seen */
    for (int step = 0; step < TEST_STEPS; step++) {
        solve(&solved);
        advance(&solved);
        predict(interp, &predicted);
        advance(&predicted);
    }
    double moved = distance(&solved, &initial), error = distance(&solved, &predicted);
    if (rank == 0)
        printf("after %d steps the temperature has moved by %.4f, and the surrogate is off by %.4f\n", TEST_STEPS,
               moved, error);

    ms_close(interp);
    MPI_Finalize();
    return error < moved / 10 ? 0 : 1;
}
