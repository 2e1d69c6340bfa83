/* Errors are returned. The callee says what is wrong; each caller adds what only it knows. */
#ifndef MS_ERROR_H
#define MS_ERROR_H

#include "vm/base/moonshard_error.h"

#ifdef __cplusplus
extern "C" {
#endif

#define MS_PRINTF(format_index, first_arg) __attribute__((format(printf, format_index, first_arg)))
#define MS_COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

#define MS_TRY(call)                                                                                                   \
    do {                                                                                                               \
        ms_status tried_ = (call);                                                                                     \
        if (tried_ != MS_OK)                                                                                           \
            return tried_;                                                                                             \
    } while (0)

void ms_error_set(ms_error *err, ms_status code, const char *format, ...) MS_PRINTF(3, 4);

/* Fills *err and yields `code`. A macro, so that compilers and analysers see that the result is not MS_OK. */
#define ms_fail(err, code, ...) (ms_error_set(err, code, __VA_ARGS__), (code))
#define ms_no_memory(err) ms_fail(err, MS_ENOMEM, "out of memory")

/* Puts "<context>: " before the message and returns its code. */
ms_status ms_wrap(ms_error *err, const char *format, ...) MS_PRINTF(2, 3);

/* A short string returned by value, for use as a format argument: ms_shape_str(x).text. */
typedef struct ms_text {
    char text[200];
} ms_text;

ms_text ms_bytes_str(double bytes); /* "1.5 GiB" */

/* "; did you mean 'x'?" for the name nearest to `word`, or "" when none is close. */
ms_text ms_suggest(const char *word, const char *const *names, int count);

#ifdef __cplusplus
}
#endif
#endif
