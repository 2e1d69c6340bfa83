/* Element types and shapes. Counts and offsets are 64-bit; tensors are row-major. */
#ifndef MS_DESC_H
#define MS_DESC_H

#include "vm/base/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { MS_MAX_DIMS = 8 };
#define MS_MAX_ELEMENTS ((int64_t)1 << 56) /* so that a size in bytes cannot overflow */

/* MS_BOOL is one byte, 0 or 1. */
typedef enum ms_dtype { MS_F32, MS_BF16, MS_F16, MS_I64, MS_I32, MS_BOOL, MS_DTYPE_COUNT } ms_dtype;

typedef struct ms_desc {
    ms_dtype dtype;
    int ndim; /* 0 is a scalar */
    int64_t dims[MS_MAX_DIMS];
} ms_desc;

#define MS_DESC(dtype, ...) ((ms_desc){dtype, (int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), {__VA_ARGS__}})

static inline size_t ms_dtype_size(ms_dtype t) {
    return t == MS_I64 ? 8 : t == MS_F32 || t == MS_I32 ? 4 : t == MS_BOOL ? 1 : 2;
}

static inline bool ms_is_float(ms_dtype t) {
    return t == MS_F32 || t == MS_BF16 || t == MS_F16;
}

static inline bool ms_is_16_bit(ms_dtype dtype) {
    return dtype == MS_BF16 || dtype == MS_F16;
}

static inline bool ms_is_integer(ms_dtype t) {
    return t == MS_I64 || t == MS_I32;
}

/* The product of dimensions from <= d < to. */
static inline int64_t ms_span(const ms_desc *x, int from, int to) {
    int64_t n = 1;
    for (int d = from; d < to; d++)
        n *= x->dims[d];
    return n;
}

static inline int64_t ms_numel(const ms_desc *x) {
    return ms_span(x, 0, x->ndim);
}

static inline size_t ms_desc_bytes(const ms_desc *x) {
    return (size_t)ms_numel(x) * ms_dtype_size(x->dtype);
}

const char *ms_dtype_name(ms_dtype t); /* "float32" */
ms_status ms_dtype_parse(const char *name, ms_dtype *out, ms_error *err);

bool ms_same_shape(const ms_desc *a, const ms_desc *b);
bool ms_same_desc(const ms_desc *a, const ms_desc *b);
ms_status ms_desc_check(const ms_desc *x, ms_error *err); /* refuses negative sizes and more than MS_MAX_ELEMENTS */
void ms_dense_strides(const ms_desc *x, int64_t strides[MS_MAX_DIMS]);
ms_text ms_shape_str(const ms_desc *x); /* "[3, 7]" */
ms_text ms_desc_str(const ms_desc *x);  /* "float32[3, 7]" */

#ifdef __cplusplus
}
#endif
#endif
