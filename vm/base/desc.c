#include "vm/base/desc.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

ms_status ms_dtype_parse(const char *name, ms_dtype *out, ms_error *err) {
    const char *names[MS_DTYPE_COUNT];
    for (int t = 0; t < MS_DTYPE_COUNT; t++) {
        names[t] = ms_dtypes[t].name;
        if (strcmp(name, names[t]) == 0) {
            *out = (ms_dtype)t;
            return MS_OK;
        }
    }
    ms_text known;
    for (int t = 0, used = 0; t < MS_DTYPE_COUNT - 1; t++)
        used += snprintf(known.text + used, sizeof known.text - (size_t)used, "%s%s", t ? ", " : "", names[t]);
    return ms_fail(err, MS_EDTYPE, "unknown dtype '%s' (there are %s and %s)%s", name, known.text,
                   names[MS_DTYPE_COUNT - 1], ms_suggest(name, names, MS_DTYPE_COUNT).text);
}

bool ms_same_shape(const ms_desc *a, const ms_desc *b) {
    return a->ndim == b->ndim && memcmp(a->dims, b->dims, (size_t)a->ndim * sizeof *a->dims) == 0;
}

bool ms_same_desc(const ms_desc *a, const ms_desc *b) {
    return a->dtype == b->dtype && ms_same_shape(a, b);
}

ms_status ms_desc_check(const ms_desc *x, ms_error *err) {
    int64_t n = 1;
    for (int d = 0; d < x->ndim; d++) {
        if (x->dims[d] < 0)
            return ms_fail(err, MS_ESHAPE, "shape %s has a negative size", ms_shape_str(x).text);
        if (x->dims[d] > MS_MAX_ELEMENTS / n)
            return ms_fail(err, MS_ESHAPE, "shape %s is beyond the limit of 2^56 elements", ms_shape_str(x).text);
        n *= x->dims[d] ? x->dims[d] : 1;
    }
    return MS_OK;
}

void ms_dense_strides(const ms_desc *x, int64_t strides[MS_MAX_DIMS]) {
    for (int d = 0; d < x->ndim; d++)
        strides[d] = ms_span(x, d + 1, x->ndim);
}

static ms_text describe(const char *prefix, const ms_desc *x) {
    ms_text out; /* eight sizes of 20 digits fit */
    char *end = out.text + sizeof out.text, *at = out.text;
    at += snprintf(at, (size_t)(end - at), "%s[", prefix);
    for (int d = 0; d < x->ndim; d++)
        at += snprintf(at, (size_t)(end - at), "%s%" PRId64, d ? ", " : "", x->dims[d]);
    snprintf(at, (size_t)(end - at), "]");
    return out;
}

ms_text ms_shape_str(const ms_desc *x) {
    return describe("", x);
}

ms_text ms_desc_str(const ms_desc *x) {
    return describe(ms_dtype_name(x->dtype), x);
}
