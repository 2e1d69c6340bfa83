/* Attributes: the constants of an op. */
#ifndef MS_ATTR_H
#define MS_ATTR_H

#include "vm/base/pool.h"
#include "vm/device/tensor.h"

/* The field that holds each type is in its comment. Axes count from 0, or from -1 at the end; the Lua binding converts
 * from 1, and messages add 1 again. */
typedef enum ms_attr_type {
    MS_ATTR_INT,    /* i */
    MS_ATTR_FLOAT,  /* f */
    MS_ATTR_BOOL,   /* i */
    MS_ATTR_STRING, /* s */
    MS_ATTR_CHOICE, /* i, an index into the definition's choices; given as s or as i */
    MS_ATTR_DTYPE,  /* i */
    MS_ATTR_AXIS,   /* i */
    MS_ATTR_INTS,   /* ints, count */
    MS_ATTR_AXES,   /* ints, count */
    MS_ATTR_TENSOR, /* tensor, on the host; never changed afterwards */
    MS_ATTR_UNUSED  /* nothing: any value is accepted and dropped */
} ms_attr_type;

typedef struct ms_attr {
    const char *name;
    bool given; /* in an op: false when this is the default */
    int64_t i;
    double f;
    const char *s;
    const int64_t *ints;
    int count;
    ms_tensor *tensor;
} ms_attr;

typedef struct ms_attr_def {
    const char *name;
    ms_attr_type type;
    bool required;
    ms_attr fallback;
    const char *const *choices; /* ends with NULL */
} ms_attr_def;

/* A list of attributes by name, which ends with a nameless one: MS_ATTRS(MS_INT("axis", 0), MS_FLOAT("scale", 2)). */
#define MS_ATTRS(...) ((const ms_attr[]){__VA_ARGS__, {0}})
#define MS_INT(key, value)                                                                                             \
    { .name = (key), .i = (int64_t)(value) }
#define MS_FLOAT(key, value)                                                                                           \
    { .name = (key), .f = (double)(value) }
#define MS_STRING(key, value)                                                                                          \
    { .name = (key), .s = (value) }
#define MS_INTS(key, values, n)                                                                                        \
    { .name = (key), .ints = (values), .count = (n) }

/* An axis attribute as 0 <= *out < x->ndim. */
ms_status ms_resolve_axis(int64_t axis, const ms_desc *x, int *out, ms_error *err);

/* The same, once the shape rule has checked it. */
static inline int ms_axis_of(int64_t axis, const ms_desc *x) {
    return (int)(axis < 0 ? axis + x->ndim : axis);
}

#endif
