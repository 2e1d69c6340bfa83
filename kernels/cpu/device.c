/* The CPU device: its memory, its threads, and the choice among the vector builds. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/launch.h"
#include "kernels/host_memory.h"
#include "vm/base/placement.h"

#include <fenv.h>
#include <omp.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum {
    HUGE_PAGE = 2 << 20,
    PARALLEL_CYCLES = 16384, /* a few times what it takes to wake a team and wait for it */
    MAX_THREADS = 1024,      /* OpenMP ends the process when it cannot start a thread */
};

/* Seconds for which a thread spins. One that it awaits for longer has probably lost its core. */
static const double PATIENCE = 300e-6;

/* What a thread has left to do in ms_cpu_each. */
typedef struct ticket {
    _Alignas(128) _Atomic int64_t next; /* item of its run. Apart, since processors fetch cache lines in pairs */
    _Atomic bool shares;                /* it has called ms_cpu_share, and may do so again */
    _Atomic int64_t untaken;            /* pieces. Whoever takes one may read the rest of this until it is done */
    _Atomic int64_t end, helped;        /* the first piece that others have taken, and how many they have done */
    ms_cpu_body *body;
    const void *context;
} ticket;

typedef struct cpu {
    ms_device device;
    int threads;
    bool has_pairs;
    ticket *tickets; /* for each thread */
    char *scratch;   /* shared_bytes, then part_bytes for each thread */
    size_t capacity, shared_bytes, part_bytes;
} cpu;

static size_t free_bytes(ms_device *d) {
    (void)d;
    return ms_free_host_memory();
}

/* Linux lends memory that it does not have and kills the process later, so a large request is checked first. */
static ms_status allocate(ms_device *d, size_t bytes, void **out, ms_error *err) {
    bool huge = bytes >= 2 * (size_t)HUGE_PAGE;
    void *memory;
    if ((bytes >= 32 * (size_t)HUGE_PAGE && bytes > free_bytes(d)) ||
        posix_memalign(&memory, huge ? HUGE_PAGE : MS_ALIGNMENT, bytes ? bytes : 1) != 0)
        return ms_fail(err, MS_ENOMEM, "out of memory on the cpu: asked for %s, with %s free",
                       ms_bytes_str((double)bytes).text, ms_bytes_str((double)free_bytes(d)).text);
    if (huge)
        (void)madvise(memory, bytes / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE); /* only advice */
    *out = memory;
    return MS_OK;
}

static void release(ms_device *d, void *memory) {
    (void)d;
    free(memory);
}

ms_status ms_cpu_reserve(ms_device *d, size_t shared_bytes, int64_t floats_per_part, ms_error *err) {
    cpu *c = (cpu *)d;
    size_t shared = (size_t)ms_round_up((int64_t)shared_bytes + 1, MS_ALIGNMENT), total;
    size_t part = (size_t)ms_round_up(floats_per_part * (int64_t)sizeof(float), MS_ALIGNMENT);
    if (__builtin_mul_overflow(part, (size_t)c->threads, &total) || __builtin_add_overflow(total, shared, &total))
        return ms_no_memory(err);
    if (total > c->capacity) {
        void *larger;
        MS_TRY(allocate(d, total, &larger, err));
        free(c->scratch);
        c->scratch = larger;
        c->capacity = total;
    }
    c->shared_bytes = shared;
    c->part_bytes = part;
    return MS_OK;
}

void *ms_cpu_shared(const ms_device *d) {
    return ((const cpu *)d)->scratch;
}

float *ms_cpu_scratch(const ms_device *d, int index) {
    const cpu *c = (const cpu *)d;
    return (float *)(c->scratch + c->shared_bytes + c->part_bytes * (size_t)index);
}

bool ms_cpu_has_pairs(const ms_device *d) {
    return ((const cpu *)d)->has_pairs;
}

int ms_cpu_parts(const ms_device *d, int64_t count, int64_t cost) {
    if (count < 2 || (double)count * (double)cost < PARALLEL_CYCLES)
        return 1;
    return (int)ms_lesser(count, ((const cpu *)d)->threads);
}

/* The team always has all the device's threads, because OpenMP ends those that a region leaves out. The parts are a
 * loop, so the result is the same when it grants fewer. */
void ms_cpu_for(ms_device *d, int64_t count, int64_t cost, ms_cpu_body *body, const void *context) {
    int parts = ms_cpu_parts(d, count, cost);
    if (parts == 1) {
        body(context, (ms_cpu_part){0, count, 0, ms_cpu_scratch(d, 0)});
        return;
    }
#pragma omp parallel for num_threads(((cpu *)d)->threads) schedule(static, 1)
    for (int i = 0; i < parts; i++) {
        femode_t mode; /* a host's workers may have its traps, rounding or flush-to-zero on */
        fegetmode(&mode);
        fesetmode(FE_DFL_MODE);
        body(context, (ms_cpu_part){ms_first_unit(count, parts, i), ms_first_unit(count, parts, i + 1), i,
                                    ms_cpu_scratch(d, i)});
        fesetmode(&mode);
    }
}

typedef struct queue {
    ms_cpu_body *body;
    const void *context;
    int64_t count;
    int parts;
    ticket *tickets;
} queue;

static void run_one(ms_cpu_body *body, const void *context, int64_t item, ms_cpu_part part) {
    body(context, (ms_cpu_part){item, item + 1, part.index, part.scratch});
}

static bool spin_until(double deadline) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* `yield` does not pause a core that runs one thread */
#endif
    return omp_get_wtime() < deadline;
}

void ms_cpu_share(ms_device *d, ms_cpu_part part, int64_t count, ms_cpu_body *body, const void *context) {
    ticket *t = &((cpu *)d)->tickets[part.index];
    t->body = body;
    t->context = context;
    t->end = count;
    t->helped = 0;
    t->untaken = count;
    t->shares = true;
    int64_t own = 0;
    while (atomic_fetch_sub(&t->untaken, 1) > 0)
        run_one(body, context, own++, part);
    for (double deadline = own < count ? omp_get_wtime() + PATIENCE : 0; own + t->helped < count;)
        if (!spin_until(deadline))
            sched_yield();
}

/* The last piece is left to its owner, which has the inputs in its cache. */
static void help(ticket *t, ms_cpu_part part) {
    for (double deadline = omp_get_wtime() + PATIENCE; t->shares && spin_until(deadline);) {
        int64_t untaken = t->untaken;
        if (untaken > 1 && atomic_compare_exchange_weak(&t->untaken, &untaken, untaken - 1)) {
            run_one(t->body, t->context, --t->end, part);
            t->helped++;
            deadline = omp_get_wtime() + PATIENCE;
        }
    }
}

static void take_items(const void *context, ms_cpu_part part) {
    const queue *q = context;
    run_one(q->body, q->context, part.begin, part);
    for (int turn = 0; turn < q->parts && q->count > q->parts; turn++) {
        int owner = (part.index + turn) % q->parts;
        int64_t end = ms_first_unit(q->count, q->parts, owner + 1);
        for (int64_t item; (item = atomic_fetch_add(&q->tickets[owner].next, 1)) < end;)
            run_one(q->body, q->context, item, part);
    }
    q->tickets[part.index].shares = false;
    for (int turn = 1; turn < q->parts; turn++)
        help(&q->tickets[(part.index + turn) % q->parts], part);
}

void ms_cpu_each(ms_device *d, int64_t count, int64_t cost, ms_cpu_body *body, const void *context) {
    queue q = {body, context, count, ms_cpu_parts(d, count, cost), ((cpu *)d)->tickets};
    for (int i = 0; i < q.parts; i++)
        atomic_init(&q.tickets[i].next, ms_first_unit(count, q.parts, i) + 1);
    if (count > 0)
        ms_cpu_for(d, count, cost, take_items, &q);
}

typedef struct transfer {
    char *to;
    const char *from; /* NULL for zeros */
} transfer;

static void transfer_part(const void *context, ms_cpu_part part) {
    const transfer *t = context;
    if (t->from)
        memcpy(t->to + part.begin, t->from + part.begin, (size_t)(part.end - part.begin));
    else
        memset(t->to + part.begin, 0, (size_t)(part.end - part.begin));
}

static ms_status copy(ms_device *d, void *to, const void *from, size_t bytes, ms_error *err) {
    (void)err;
    if (bytes > 0 && to != from)
        ms_cpu_for(d, (int64_t)bytes, bytes >= 16 * (size_t)PARALLEL_CYCLES, transfer_part, &(transfer){to, from});
    return MS_OK;
}

static ms_status zero(ms_device *d, void *memory, size_t bytes, ms_error *err) {
    return copy(d, memory, NULL, bytes, err);
}

static ms_status finish(ms_device *d, ms_error *err) {
    (void)d, (void)err;
    return MS_OK;
}

static void close_device(ms_device *d) {
    free(((cpu *)d)->scratch);
    free(((cpu *)d)->tickets);
    free(d);
}

static const ms_device_ops ops = {
    .alloc = allocate,
    .free = release,
    .free_bytes = free_bytes,
    .alloc_staging = allocate,
    .free_staging = release,
    .upload = copy,
    .download = copy,
    .copy = copy,
    .zero = zero,
    .sync = finish,
    .close = close_device,
};

extern const ms_kernels ms_cpu_kernels_portable, ms_cpu_kernels_avx2, ms_cpu_kernels_avx512, ms_cpu_kernels_neon;

typedef struct build {
    const char *name, *title;
    const ms_kernels *kernels;
    bool has_pairs, only_by_name;
} build;

enum { MAX_BUILDS = 4 };

/* Those that this processor runs, the fastest last. */
static int list_builds(build builds[MAX_BUILDS]) {
    int count = 0;
    builds[count++] = (build){"portable", "portable vectors", .kernels = &ms_cpu_kernels_portable};
#if defined(__aarch64__)
    builds[count++] = (build){"neon", "NEON", .kernels = &ms_cpu_kernels_neon};
#elif defined(__x86_64__)
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return count;
    builds[count++] = (build){"avx2", "AVX2", .kernels = &ms_cpu_kernels_avx2};
    if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512vl") ||
        !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq"))
        return count;
    builds[count++] = (build){"avx512", "AVX-512", .kernels = &ms_cpu_kernels_avx512};
    if (__builtin_cpu_supports("avx512bf16")) /* its gain has been measured only on AMD's processors */
        builds[count++] = (build){"avx512bf16", "AVX-512 BF16", &ms_cpu_kernels_avx512, .has_pairs = true,
                                  .only_by_name = !__builtin_cpu_is("amd")};
#endif
    return count;
}

static ms_status choose_build(build *out, ms_error *err) {
    build builds[MAX_BUILDS];
    int count = list_builds(builds);
    const char *wanted = getenv("MOONSHARD_CPU");
    for (int i = count - 1; i >= 0; i--)
        if (wanted && *wanted ? strcmp(wanted, builds[i].name) == 0 : !builds[i].only_by_name) {
            *out = builds[i];
            return MS_OK;
        }
    char names[64];
    for (int i = 0, length = 0; i < count; i++)
        length += snprintf(names + length, sizeof names - (size_t)length, "%s%s", i > 0 ? ", " : "", builds[i].name);
    return ms_fail(err, MS_EDEVICE, "MOONSHARD_CPU is '%s', but this processor runs %s; use one or unset it", wanted,
                   names);
}

ms_status ms_cpu_open(const ms_device_options *options, ms_device **out, ms_error *err) {
    int threads = options && options->threads ? options->threads : omp_get_max_threads();
    if (threads < 1 || threads > MAX_THREADS)
        return ms_fail(err, MS_EINVAL, "the cpu cannot use %d threads; ask for 1 to %d", threads, MAX_THREADS);
    build chosen;
    MS_TRY(choose_build(&chosen, err));
    cpu *c = malloc(sizeof *c);
    if (!c)
        return ms_no_memory(err);
    *c = (cpu){.device = {.ops = &ops, .kernels = chosen.kernels, .is_host = true, .name = "cpu"},
               .threads = threads,
               .has_pairs = chosen.has_pairs};
    (void)snprintf(c->device.description, sizeof c->device.description, "%s, %d thread%s", chosen.title, threads,
                   threads == 1 ? "" : "s");
    c->tickets = aligned_alloc(sizeof(ticket), (size_t)threads * sizeof(ticket));
    for (int i = 0; c->tickets && i < threads; i++)
        c->tickets[i] = (ticket){0};
    ms_status status = c->tickets ? ms_cpu_reserve(&c->device, 0, 0, err) : ms_no_memory(err);
    if (status == MS_OK)
        *out = &c->device;
    else
        close_device(&c->device);
    return status;
}
