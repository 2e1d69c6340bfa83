/* For the hosts that are programs of their own. */
#ifndef EMBED_EXPECT_H
#define EMBED_EXPECT_H

#include <moonshard.h>
#include <stdlib.h>

static ms_error err;

static inline void expect(bool holds, const char *claim, const char *file, int line) {
    if (holds)
        return;
    fflush(stdout);
    fprintf(stderr, "%s:%d: %s failed; the last error was '%s'\n", file, line, claim, err.message);
    _Exit(1);
}

#define EXPECT(claim) expect(claim, #claim, __FILE__, __LINE__)
#define EXPECT_OK(call) EXPECT((call) == MS_OK)

#endif
