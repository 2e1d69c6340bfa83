#include "vm/base/error.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

void ms_error_set(ms_error *err, ms_status code, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
    err->code = code;
}

ms_status ms_wrap(ms_error *err, const char *format, ...) {
    ms_error cause = *err, context;
    va_list args;
    va_start(args, format);
    vsnprintf(context.message, sizeof context.message, format, args);
    va_end(args);
    return ms_fail(err, cause.code, "%s: %s", context.message, cause.message);
}

ms_text ms_bytes_str(double bytes) {
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    int unit = 0;
    for (; bytes >= 1024 && unit + 1 < MS_COUNT(units); unit++)
        bytes /= 1024;
    ms_text out;
    snprintf(out.text, sizeof out.text, "%.*f %s", unit > 0, bytes, units[unit]);
    return out;
}

enum { LONGEST_WORD = 64 };

static int least(int a, int b) {
    return a < b ? a : b;
}

/* Edits that turn a into b, ignoring case. Swapping two neighbours is one edit. */
static int distance(const char *a, const char *b) {
    int n = (int)strnlen(a, LONGEST_WORD), m = (int)strnlen(b, LONGEST_WORD);
    int d[LONGEST_WORD + 1][LONGEST_WORD + 1] = {{0}};
    for (int i = 0; i <= n; i++)
        for (int j = 0; j <= m; j++) {
            if (i == 0 || j == 0) {
                d[i][j] = i + j;
                continue;
            }
            int differ = tolower((unsigned char)a[i - 1]) != tolower((unsigned char)b[j - 1]);
            d[i][j] = least(least(d[i - 1][j], d[i][j - 1]) + 1, d[i - 1][j - 1] + differ);
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                d[i][j] = least(d[i][j], d[i - 2][j - 2] + 1);
        }
    return d[n][m];
}

/* As "reduce_sum" does in "sum". */
static bool ends_in_word(const char *name, const char *word) {
    size_t length = strlen(name), tail = strlen(word);
    return tail < length && name[length - tail - 1] == '_' && strcmp(name + length - tail, word) == 0;
}

/* A name is near if half of the word's letters are right. A missing prefix costs no edit, and an extra one two. */
ms_text ms_suggest(const char *word, const char *const *names, int count) {
    ms_text out = {""};
    int best = (int)strnlen(word, LONGEST_WORD) / 2 + 1;
    for (int i = 0; i < count; i++) {
        int edits = ends_in_word(names[i], word) ? 0 : ends_in_word(word, names[i]) ? 2 : distance(word, names[i]);
        if (edits < best) {
            best = edits;
            snprintf(out.text, sizeof out.text, "; did you mean '%s'?", names[i]);
        }
    }
    return out;
}
