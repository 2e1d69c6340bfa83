/* embed_allocations FOLDER [LAST_STAGE]: fails each of the library's own allocations in turn, in the C API's stages
 * here and then in those of allocations.lua. A failure must give an error about memory or no error, the stage must then
 * work, and closing must free every byte and file. Each trial is a child process. The linker redirects the calls.
 * On several ranks, the allocations fail on the last one, and none may crash or hang. */
#include "tests/embed/expect.h"
#include "tests/embed/heap.h"
#include "tests/embed/ops.h"

#include <dlpack/dlpack.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <moonshard_mpi.h>
#include <omp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { NOT_REACHED = 77, MOST_FRAMES = 8, TRIAL_SECONDS = 60, DEADLINE = 5 };

static atomic_long countdown; /* the allocation that brings it to 0 fails */
static void *frames[MOST_FRAMES];

static bool fails(void) {
    if (countdown <= 0 || --countdown != 0)
        return false;
    backtrace(frames, MOST_FRAMES);
    errno = ENOMEM;
    return true;
}

#define WRAP(type, name, failure, parameters, arguments)                                                               \
    type __real_##name parameters;                                                                                     \
    type __wrap_##name parameters {                                                                                    \
        return fails() ? failure : __real_##name arguments;                                                            \
    }
WRAP(void *, malloc, NULL, (size_t size), (size))
WRAP(void *, calloc, NULL, (size_t count, size_t size), (count, size))
WRAP(void *, realloc, NULL, (void *old, size_t size), (old, size))
WRAP(void *, reallocarray, NULL, (void *old, size_t count, size_t size), (old, count, size))
WRAP(void *, aligned_alloc, NULL, (size_t alignment, size_t size), (alignment, size))
WRAP(int, posix_memalign, ENOMEM, (void **out, size_t alignment, size_t size), (out, alignment, size))
WRAP(char *, strdup, NULL, (const char *text), (text))
WRAP(char *, strndup, NULL, (const char *text, size_t size), (text, size))
WRAP(char *, realpath, NULL, (const char *path, char *out), (path, out))
WRAP(FILE *, open_memstream, NULL, (char **out, size_t *size), (out, size))
WRAP(int, scandir, -1, (const char *path, void *out, void *keep, void *order), (path, out, keep, order))
WRAP(int, vasprintf, -1, (char **out, const char *format, va_list values), (out, format, values))

int __wrap_asprintf(char **out, const char *format, ...) {
    va_list values;
    va_start(values, format);
    int length = __wrap_vasprintf(out, format, values);
    va_end(values);
    return length;
}

static ms_interp *interp;
static bool has_ranks;

static void discard(void *user, bool is_notice, const char *text, size_t length) {
    (void)user, (void)is_notice, (void)text, (void)length;
}

static ms_status open_interp(void) {
    ms_options options = {.size = sizeof options, .threads = 1, .deadline = DEADLINE, .write = discard};
    return has_ranks ? ms_open_mpi(MPI_COMM_WORLD, &options, &interp, &err) : ms_open(&options, &interp, &err);
}

static ms_status register_op(void) {
    return ms_register_op(interp, &gate_op, &err);
}

static ms_status exchange_arrays(void) {
    double values[] = {1, 2}, sums[] = {0, 0};
    ms_array array = {.data = values, .type = MS_FLOAT64, .ndim = 1, .shape = {2}};
    ms_tensor *lent = NULL, *imported = NULL;
    DLManagedTensor *exported = NULL;
    ms_any sum;
    bool worked = ms_lend(interp, &array, &lent, &err) == MS_OK &&
                  ms_to_dlpack(interp, lent, &exported, &err) == MS_OK &&
                  ms_from_dlpack(interp, exported, &imported, &err) == MS_OK &&
                  ms_call(interp, "package.loaded.moonshard.add",
                          (ms_any[]){ms_any_tensor(lent), ms_any_tensor(imported)}, 2, &sum, 1, &err) == MS_OK &&
                  ms_copy_out(interp, sum.tensor, (array.data = sums, &array), &err) == MS_OK;
    if (exported && !imported)
        exported->deleter(exported);
    ms_release(imported);
    ms_take_back(lent);
    EXPECT(!worked || sums[1] == 4);
    return worked ? MS_OK : err.code;
}

static ms_status load_stages(void) {
    return ms_run_script(interp, "tests/embed/allocations.lua", 0, NULL, &err);
}

static const struct {
    const char *name;
    ms_status (*run)(void);
} own_stages[] = {
    {"ms_open", open_interp}, {"ms_register_op", register_op}, {"arrays", exchange_arrays}, {"script", load_stages}};

enum { OWN_STAGES = sizeof own_stages / sizeof *own_stages };

/* NULL after the last. */
static const char *stage_name(int stage) {
    static char name[64];
    if (stage < OWN_STAGES)
        return own_stages[stage].name;
    ms_any result;
    EXPECT_OK(ms_call(interp, "stage_name", (ms_any[]){ms_any_integer(stage - OWN_STAGES + 1)}, 1, &result, 1, &err));
    snprintf(name, sizeof name, "%s", result.text ? result.text : "");
    return result.text ? name : NULL;
}

static const char *root;

static ms_status run_stage(int stage, long trial) {
    if (stage < OWN_STAGES)
        return own_stages[stage].run();
    char folder[4096];
    snprintf(folder, sizeof folder, "%s/%d.%ld", root, stage, trial);
    mkdir(folder, S_IRWXU);
    return ms_call(interp, "run_stage", (ms_any[]){ms_any_integer(stage - OWN_STAGES + 1), ms_any_text(folder)}, 2,
                   NULL, 0, &err);
}

static int open_files(void) {
    int count = 0;
    for (int file = 0; file < 256; file++)
        count += fcntl(file, F_GETFD) != -1;
    return count;
}

static size_t idle_bytes;
static int idle_files;

static const char *judge(int stage, long trial) {
    countdown = trial;
    ms_status status = run_stage(stage, trial);
    if (atomic_exchange(&countdown, 0) > 0)
        _exit(status == MS_OK ? NOT_REACHED : 1);
    if (status != MS_OK && status != MS_ENOMEM)
        return "the status is not MS_ENOMEM";
    if (status != MS_OK && run_stage(stage, trial) != MS_OK)
        return "the stage does not work afterwards";
    ms_close(interp);
    return heap_bytes() > idle_bytes ? "memory leaks" : open_files() != idle_files ? "a file stays open" : NULL;
}

/* The child's wait status. */
static int try_failing(int stage, long trial) {
    fflush(NULL);
    size_t before = heap_bytes();
    pid_t child = fork();
    if (child == 0) {
#pragma omp parallel num_threads(1)
        (void)omp_get_max_threads(); /* Clang's OpenMP starts again in a child, and abandons what it had */
        idle_bytes += heap_bytes() - before;
        alarm(TRIAL_SECONDS);
        const char *fault = judge(stage, trial);
        if (fault) {
            fprintf(stderr, "%s; the last error was '%s'\n", fault, err.message);
            backtrace_symbols_fd(frames, MOST_FRAMES, STDERR_FILENO);
        }
        exit(fault != NULL);
    }
    int status = 0;
    EXPECT(child > 0 && waitpid(child, &status, 0) == child);
    return status;
}

/* Runs the stages, failing their allocations if `sweeps`. Returns the number of faults. */
static int run_all(const char *last, bool sweeps) {
    int faults = 0;
    const char *name = "";
    for (int stage = 0; strcmp(name, last) != 0 && (name = stage_name(stage)); stage++) {
        long trial = 1;
        for (int status; sweeps && (status = try_failing(stage, trial)) != W_EXITCODE(NOT_REACHED, 0); trial++)
            if (status != 0) {
                fprintf(stderr, "FAULT in '%s' at allocation %ld: wait status %d\n", name, trial, status);
                EXPECT(++faults < 100);
            }
        if (sweeps)
            printf("%-28s %5ld allocations\n", name, trial - 1);
        EXPECT_OK(run_stage(stage, sweeps ? 0 : -1));
    }
    ms_close(interp);
    interp = NULL;
    return faults;
}

/* MPI cannot fork, so each trial starts from the beginning. Returns whether the allocation was reached. */
static bool try_on_ranks(const char *last, long trial, bool is_last_rank) {
    ms_status status = MS_OK;
    countdown = is_last_rank ? trial : 0;
    for (int stage = 0, done = false; status == MS_OK && !done; stage++) {
        done = strcmp(stage_name(stage), last) == 0;
        status = run_stage(stage, 0);
        ms_outcome outcome;
        if (interp)
            status = ms_join(interp, status, &outcome, &err);
        EXPECT(status == MS_OK || !is_last_rank || strstr(err.message, "out of memory"));
    }
    int reached = atomic_exchange(&countdown, 0) <= 0;
    EXPECT(status == MS_OK || status == MS_ENOMEM || status == MS_ECOMM);
    ms_close(interp);
    interp = NULL;
    MPI_Allreduce(MPI_IN_PLACE, &reached, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
    return reached;
}

static int sweep_ranks(const char *last) {
    int rank, size;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    long trial = 1;
    while (try_on_ranks(last, trial, rank == size - 1))
        trial++;
    if (rank == 0)
        printf("%ld allocations\n", trial - 1);
    MPI_Finalize();
    return 0;
}

int main(int argc, char **argv) {
    EXPECT(argc > 1);
    mkdir(root = argv[1], S_IRWXU);
    const char *last = argc > 2 ? argv[2] : "none";
    has_ranks = getenv("OMPI_COMM_WORLD_SIZE") || getenv("PMI_SIZE");
    if (has_ranks)
        return sweep_ranks(last);
    printf("failing each allocation\n");
    backtrace(frames, MOST_FRAMES);
    run_all(last, false); /* libraries keep what they allocate on first use */
    idle_bytes = heap_bytes();
    idle_files = open_files();
    return run_all(last, true) > 0;
}
