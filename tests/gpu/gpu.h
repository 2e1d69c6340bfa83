/* How the programs of this folder get their devices. They end, with the reason, if there is none. */
#ifndef MS_TESTS_GPU_H
#define MS_TESTS_GPU_H

#include "kernels/cpu/cpu.h"
#include "kernels/cuda_loader.h"
#include "vm/device/kernels.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static inline void require(ms_status status, const ms_error *err) {
    if (status != MS_OK) {
        fprintf(stderr, "%s\n", err->message);
        exit(2);
    }
}

static inline ms_device *open_cpu(void) {
    ms_device *cpu = NULL;
    ms_error err;
    require(ms_cpu_open(&(ms_device_options){0}, &cpu, &err), &err);
    return cpu;
}

static inline ms_device *open_gpu(ms_device *cpu, ms_attention_path attention) {
    ms_device *gpu = NULL;
    ms_error err;
    require(ms_open_device("cuda", cpu, &(ms_device_options){.attention = attention}, &gpu, &err), &err);
    return gpu;
}

static inline double seconds(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + 1e-9 * (double)t.tv_nsec;
}

#endif
