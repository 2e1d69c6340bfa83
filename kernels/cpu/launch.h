/* What CPU kernels are written with: threads, scratch memory, and fp32 views of rows of any float type.
 *
 * Every file here but device.c is compiled once for each instruction set, so a name that it exports goes through
 * MS_PER_ISA. device.c picks one build's table of kernels. */
#ifndef MS_CPU_LAUNCH_H
#define MS_CPU_LAUNCH_H

#include "kernels/formulas/convert.h"
#include "vm/device/kernels.h"

#ifndef MS_ISA
#define MS_ISA portable
#endif
#define MS_JOIN_NOW(name, isa) name##_##isa
#define MS_JOIN(name, isa) MS_JOIN_NOW(name, isa)
#define MS_PER_ISA(name) MS_JOIN(name, MS_ISA)

static inline int64_t ms_lesser(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t ms_greater(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t ms_divide_up(int64_t count, int64_t unit) {
    return (count + unit - 1) / unit;
}

static inline int64_t ms_round_up(int64_t count, int64_t unit) {
    return ms_divide_up(count, unit) * unit;
}

/* Whether products may multiply bfloat16 in pairs, with AVX-512 BF16. */
bool ms_cpu_has_pairs(const ms_device *d);

/* One thread's share of a loop. */
typedef struct ms_cpu_part {
    int64_t begin, end;
    int index;      /* below ms_cpu_parts */
    float *scratch; /* ms_cpu_scratch(index) */
} ms_cpu_part;

typedef void ms_cpu_body(const void *context, ms_cpu_part part);

/* How many threads share `count` items of about `cost` cycles each: 1 when waking the others would take longer. */
int ms_cpu_parts(const ms_device *d, int64_t count, int64_t cost);

/* Cuts [0, count) into ms_cpu_parts runs, the same on every call, and calls `body` once for each. None is empty,
 * unless count is 0. */
void ms_cpu_for(ms_device *d, int64_t count, int64_t cost, ms_cpu_body *body, const void *context);

/* Calls `body` on single items. A thread starts with the run that ms_cpu_for would give it, which the last kernel may
 * have left in its cache, and then helps the others. For large items whose results do not depend on `index`. */
void ms_cpu_each(ms_device *d, int64_t count, int64_t cost, ms_cpu_body *body, const void *context);

/* Within an item of ms_cpu_each, whose `part` this is: calls `body` on each of `count` pieces, and returns when all are
 * done. Threads that have run out of items take pieces from the end, and pass their own index and scratch. */
void ms_cpu_share(ms_device *d, ms_cpu_part part, int64_t count, ms_cpu_body *body, const void *context);

/* Makes room for the kernel that is running: uninitialised, aligned to MS_ALIGNMENT, and valid until the next call. */
ms_status ms_cpu_reserve(ms_device *d, size_t shared_bytes, int64_t floats_per_part, ms_error *err);
void *ms_cpu_shared(const ms_device *d);
float *ms_cpu_scratch(const ms_device *d, int index);

#define ms_cpu_widen MS_PER_ISA(ms_cpu_widen)
#define ms_cpu_narrow MS_PER_ISA(ms_cpu_narrow)
#define ms_cpu_emit MS_PER_ISA(ms_cpu_emit)

/* These copy elements [offset, offset + count) of an array of any type from or to fp32. */
void ms_cpu_widen(const void *data, ms_dtype dtype, int64_t offset, int64_t count, float *values);
void ms_cpu_narrow(void *data, ms_dtype dtype, int64_t offset, int64_t count, const float *values);

/* Writes addend + values to an accumulator's elements from `offset`. May overwrite `values`. */
void ms_cpu_emit(const ms_accumulator *accumulator, int64_t offset, int64_t count, float *values);

/* The elements as fp32: where they lie if they are that already, else in `buffer`. */
static inline const float *ms_cpu_read(const void *data, ms_dtype dtype, int64_t offset, int64_t count, float *buffer) {
    if (dtype == MS_F32)
        return (const float *)data + offset;
    ms_cpu_widen(data, dtype, offset, count, buffer);
    return buffer;
}

/* Rounds fp32 values in place to `dtype`, a float type. */
static inline void ms_cpu_round(ms_dtype dtype, int64_t count, float *values) {
    enum { PIECE = 512 };
    _Alignas(64) uint16_t narrow[PIECE];
    for (int64_t i = 0; dtype != MS_F32 && i < count; i += PIECE) {
        ms_cpu_narrow(narrow, dtype, 0, ms_lesser(PIECE, count - i), values + i);
        ms_cpu_widen(narrow, dtype, 0, ms_lesser(PIECE, count - i), values + i);
    }
}

/* Where to compute elements that ms_cpu_write will then store. */
static inline float *ms_cpu_target(void *data, ms_dtype dtype, int64_t offset, float *buffer) {
    return dtype == MS_F32 ? (float *)data + offset : buffer;
}

static inline void ms_cpu_write(void *data, ms_dtype dtype, int64_t offset, int64_t count, const float *values) {
    if (dtype != MS_F32 || values != (float *)data + offset)
        ms_cpu_narrow(data, dtype, offset, count, values);
}

enum { MS_CACHE_LINE = 64 };

/* Asks for a run that is too short for the hardware prefetcher. */
MS_FORMULA void ms_fetch_run(const void *data, ms_dtype dtype, int64_t offset, int64_t count) {
    for (int64_t at = 0, size = (int64_t)ms_dtype_size(dtype); at < count * size; at += MS_CACHE_LINE)
        __builtin_prefetch((const char *)data + offset * size + at);
}

static inline void ms_cpu_raise(ms_guard guard, int64_t value, int64_t limit) {
    if (guard.fault && guard.fault->raised == 0)
        *guard.fault = (ms_fault){.raised = 1, .op = guard.op, .value = value, .limit = limit};
}

#endif
