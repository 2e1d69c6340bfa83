/* Runs a test on every vector build that this machine has, in every float type:
 *     for (rig r = {0}; next_rig(&r);) { ... }
 * The references are plain loops in double. */
#ifndef MS_TESTS_KERNELS_SUPPORT_H
#define MS_TESTS_KERNELS_SUPPORT_H

#include "kernels/cpu/cpu.h"
#include "kernels/formulas/convert.h"
#include "vm/device/kernels.h"

#include <criterion/criterion.h>

typedef struct rig {
    ms_device *device; /* with three threads, so that work is cut unevenly */
    ms_dtype dtype;
    int round;
    uint64_t seed;
    void **arrays; /* freed by next_rig */
    int array_count;
} rig;

bool next_rig(rig *r);

#define RUN(r, kernel, args)                                                                                           \
    do {                                                                                                               \
        ms_error err;                                                                                                  \
        cr_assert_eq((r)->device->kernels->kernel((r)->device, args, &err), MS_OK, "%s", err.message);                 \
    } while (0)

/* Each is an allocation of exactly its size, so that a sanitizer sees any access beyond it. */
double *zeros(rig *r, int64_t count);
void *noise(rig *r, ms_dtype dtype, int64_t count, double size); /* uniform in (-size, size) */
void *poison(rig *r, ms_dtype dtype, int64_t count);             /* NaN */
void *twin(rig *r, const void *data, ms_dtype dtype, int64_t count);

double at(const void *data, ms_dtype dtype, int64_t i);

/* An accumulator of each kind: no addend, another array, in place, and in place in fp32. `before` gets the addend or
 * zeros. */
enum { ACCUMULATOR_KINDS = 4, WIDE_ACCUMULATOR = 3 };
ms_accumulator make_accumulator(rig *r, int kind, ms_dtype dtype, int64_t count, double **before);

/* Allows one rounding to `dtype`, and a few in fp32 of terms as large as `terms`. */
#define EXPECT(r, data, dtype, i, want, terms) expect_at(r, #data, __LINE__, data, dtype, i, want, terms)
void expect_at(const rig *r, const char *name, int line, const void *data, ms_dtype dtype, int64_t i, double want,
               double terms);

/* What dropout multiplies logical element `index` by, from the rule in kernels.h. */
double dropout_factor(ms_random_key key, float rate, int64_t index);

#endif
