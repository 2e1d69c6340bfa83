/* embed_speed LIBRARY: the time to open an interpreter, and the size of that file. It fails if either misses its
 * target. */
#include "tests/embed/expect.h"

#include <sys/stat.h>
#include <time.h>

enum { ROUNDS = 101, MOST_MILLISECONDS = 10, MOST_BYTES = 3000000 };

static double milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Returns the first time, which is the slowest on a quiet machine. */
static double report(const char *what, double *times) {
    double first = times[0];
    qsort(times, ROUNDS, sizeof *times, compare);
    printf("%-20s %6.2f ms the first time, %6.2f ms as a median of %d\n", what, first, times[ROUNDS / 2], ROUNDS);
    return first;
}

int main(int argc, char **argv) {
    struct stat library = {0};
    EXPECT(argc == 2 && stat(argv[1], &library) == 0);
    double opening[ROUNDS], requiring[ROUNDS];
    for (int i = 0; i < ROUNDS; i++) {
        ms_interp *interp = NULL;
        double start = milliseconds();
        EXPECT_OK(ms_open(NULL, &interp, &err));
        opening[i] = milliseconds() - start;
        EXPECT_OK(ms_run_string(interp, "require 'moonshard'", &err));
        requiring[i] = milliseconds() - start - opening[i];
        ms_close(interp);
    }
    double first = report("ms_open", opening);
    report("require 'moonshard'", requiring);
    printf("%-20s %6.2f MB\n", "stripped library", (double)library.st_size / 1e6);
    return first < MOST_MILLISECONDS && library.st_size < MOST_BYTES ? 0 : 1;
}
