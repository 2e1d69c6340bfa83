/* Linked into every program of a sanitizer build, through MPI's profiling interface. MPI leaks what it allocates while
 * it starts and ends, so the start is exempt, and leaks are counted just before the end instead of at exit. */
#include <mpi.h>
#include <sanitizer/lsan_interface.h>

int MPI_Init_thread(int *argc, char ***argv, int required, int *provided) {
    __lsan_disable();
    int code = PMPI_Init_thread(argc, argv, required, provided);
    __lsan_enable();
    return code;
}

int MPI_Init(int *argc, char ***argv) {
    int provided;
    return MPI_Init_thread(argc, argv, MPI_THREAD_SINGLE, &provided);
}

int MPI_Finalize(void) {
    __lsan_do_leak_check();
    return PMPI_Finalize();
}

/* MPI's own threads. */
const char *__lsan_default_suppressions(void) {
    return "leak:libpmix\nleak:libopen-pal\nleak:libopen-rte\nleak:libevent\n";
}

const char *__lsan_default_options(void) {
    return "print_suppressions=0";
}
