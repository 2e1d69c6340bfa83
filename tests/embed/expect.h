/* For the hosts that are programs of their own. */
#ifndef EMBED_EXPECT_H
#define EMBED_EXPECT_H

#include <moonshard.h>
#include <stdlib.h>

static ms_error err;

static inline void expect(bool holds, const char *file, int line) {
    if (holds)
        return;
    fflush(stdout);
    fprintf(stderr, "%s:%d: failed; the last error was '%s'\n", file, line, err.message);
    _Exit(1);
}

#define EXPECT(claim) expect(claim, __FILE__, __LINE__)
#define EXPECT_OK(call) EXPECT((call) == MS_OK)

#endif
