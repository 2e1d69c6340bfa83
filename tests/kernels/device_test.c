#include "kernels/cpu/launch.h"
#include "tests/kernels/support.h"

#include <dirent.h>
#include <omp.h>
#include <stdlib.h>

Test(device, memory_is_aligned_and_copies_and_clears_whole) {
    static const size_t sizes[] = {0, 1, 5000003};
    for (rig r = {0}; next_rig(&r);) {
        ms_device *d = r.device;
        size_t bytes = sizes[r.round % 3];
        void *memory, *source = noise(&r, MS_BOOL, (int64_t)bytes, 1);
        ms_error err;
        cr_assert_eq(d->ops->alloc(d, bytes, &memory, &err), MS_OK);
        cr_assert(memory && (uintptr_t)memory % MS_ALIGNMENT == 0);
        cr_assert_eq(d->ops->copy(d, memory, source, bytes, &err), MS_OK);
        cr_assert_eq(memcmp(memory, source, bytes), 0);
        cr_assert_eq(d->ops->zero(d, memory, bytes, &err), MS_OK);
        cr_assert_null(memchr(memory, 1, bytes));
        d->ops->free(d, memory);
    }
}

Test(device, more_memory_than_is_free_is_refused_with_both_sizes) {
    for (rig r = {0}; next_rig(&r);) {
        void *memory;
        ms_error err;
        size_t room = r.device->ops->free_bytes(r.device);
        cr_assert(room > 1 << 20 && room < (size_t)1 << 50);
        cr_assert_eq(r.device->ops->alloc(r.device, 2 * room, &memory, &err), MS_ENOMEM);
        cr_assert(strstr(err.message, ms_bytes_str(2.0 * (double)room).text) && strstr(err.message, "free"));
    }
}

Test(device, bad_settings_are_refused) {
    ms_device *d;
    ms_error err;
    cr_assert_eq(ms_cpu_open(&(ms_device_options){.threads = 100000}, &d, &err), MS_EINVAL);
    cr_assert_str_eq(err.message, "the cpu cannot use 100000 threads; ask for 1 to 1024");
    setenv("MOONSHARD_CPU", "sse9", 1);
    cr_assert_eq(ms_cpu_open(&(ms_device_options){0}, &d, &err), MS_EDEVICE);
    cr_assert(strstr(err.message, "'sse9', but this processor runs portable"));
}

static void visit(const void *context, ms_cpu_part part) {
    for (int64_t item = part.begin; item < part.end; item++)
#pragma omp atomic
        ((double *)context)[item] += 1;
}

Test(device, threads_take_each_item_once_whatever_the_count) {
    for (rig r = {0}; next_rig(&r);)
        for (int64_t count = 0; count < 40; count++) {
            double *visits = zeros(&r, count + 1);
            ms_cpu_each(r.device, count, (int64_t)1 << r.round * 3, visit, visits);
            for (int64_t item = 0; item <= count; item++)
                cr_assert_eq(visits[item], item < count);
        }
}

static float *square(rig *r, const float *x, int64_t size) {
    float *out = poison(r, MS_F32, size * size);
    ms_matrix matrix = {x, .pitch = size};
    RUN(r, matmul,
        (&(ms_matmul_args){1, size, size, size, MS_F32, matrix, matrix, .out.data = out, .out_pitch = size}));
    return out;
}

static int thread_count(void) {
    DIR *tasks = opendir("/proc/self/task");
    int count = 0;
    while (tasks && readdir(tasks))
        count++;
    cr_assert(tasks && closedir(tasks) == 0);
    return count;
}

Test(device, small_inputs_start_no_threads) {
    int before = thread_count();
    for (rig r = {0}; next_rig(&r);) {
        ms_strided x = {square(&r, noise(&r, MS_F32, 256, 1), 16), MS_F32, {1}};
        RUN(&r, map, (&(ms_map_args){MS_FN_GELU, 1, {256}, .out = x, .in = {x}}));
    }
    cr_assert_eq(thread_count(), before);
}

static void flush_subnormals_to_zero(void) {
#if defined(__x86_64__)
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#elif defined(__aarch64__)
    __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)1 << 24));
#endif
}

Test(device, threads_keep_subnormals_that_a_host_would_flush) {
    enum { COUNT = 50000 };
#pragma omp parallel num_threads(3)
    flush_subnormals_to_zero();
    for (rig r = {0}; next_rig(&r);) {
        uint32_t *bits = poison(&r, MS_F32, COUNT);
        for (uint32_t i = 0; i < COUNT; i++)
            bits[i] = i;
        ms_strided x = {bits, MS_F32, {1}};
        RUN(&r, map, (&(ms_map_args){MS_FN_ADD, 1, {COUNT}, .out = x, .in = {x, x}}));
        for (uint32_t i = 0; i < COUNT; i++)
            if (bits[i] != 2 * i)
                cr_assert_fail("%s: twice subnormal %u is subnormal %u", r.device->description, i, bits[i]);
    }
}

Test(device, a_host_keeps_its_thread_setting_and_may_call_from_its_own_region) {
    enum { SIZE = 150, COUNT = SIZE * SIZE };
    omp_set_num_threads(5);
    for (rig r = {0}; next_rig(&r);) {
        float *x = noise(&r, MS_F32, COUNT, 1), *outside = square(&r, x, SIZE), *inside = NULL;
#pragma omp parallel num_threads(2)
#pragma omp master
        inside = square(&r, x, SIZE);
        cr_assert_arr_eq(inside, outside, COUNT * sizeof(float));
        cr_assert_eq(omp_get_max_threads(), 5);
    }
}
