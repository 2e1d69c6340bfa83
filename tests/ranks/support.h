/* For test programs that run on several MPI ranks. Each argument names a scenario; exit code 0 is a pass. */
#ifndef TESTS_RANKS_SUPPORT_H
#define TESTS_RANKS_SUPPORT_H

#include "kernels/comm/mpi.h"
#include "kernels/cpu/cpu.h"
#include "vm/ranks/context.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct scenario {
    const char *name;
    void (*run)(void);
} scenario;

static ms_context *ctx;
static ms_error err;
static int me, ranks;

static inline void expect(bool holds, const char *claim, const char *file, int line) {
    if (holds)
        return;
    fprintf(stderr, "%s:%d: rank %d expected %s (last error: %s)\n", file, line, me, claim, err.message);
    _Exit(1);
}

#define EXPECT(claim) expect(claim, #claim, __FILE__, __LINE__)
#define OK(call) EXPECT((call) == MS_OK)
#define FAILS(call, status, text) (EXPECT((call) == (status)), EXPECT(strstr(err.message, text) != NULL))

static inline ms_group *ring(int id) {
    ms_group *group = NULL;
    OK(ms_find_group(ctx, id, &group, &err));
    return group;
}

static inline int run_scenario(int argc, char **argv, const scenario *scenarios, int count) {
    MPI_Init(&argc, &argv);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN); /* as the program does */
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    ms_network *network = NULL;
    ms_device *cpu;
    if (ranks > 1)
        OK(ms_mpi_open(MPI_COMM_WORLD, &network, &err));
    OK(ms_cpu_open(&(ms_device_options){.threads = 1}, &cpu, &err));
    OK(ms_context_new(NULL, cpu, network, &ctx, &err));
    EXPECT(argc > 1);
    for (int word = 1; word < argc; word++) {
        int i = 0;
        while (i < count && strcmp(scenarios[i].name, argv[word]) != 0)
            i++;
        EXPECT(i < count);
        scenarios[i].run();
    }
    MPI_Barrier(MPI_COMM_WORLD);
    ms_context_free(ctx);
    MPI_Finalize();
    return 0;
}

#endif
