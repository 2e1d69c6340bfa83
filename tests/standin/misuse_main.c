/* Breaks one of the device's rules, in a way that the CPU would let pass: standin_misuse MISTAKE
 * Exits with 0 if nothing stopped it and the result is right. */
#include "tests/gpu/gpu.h"

#include <string.h>

enum { COUNT = 5 };

int main(int argc, char **argv) {
    const char *mistake = argc > 1 ? argv[1] : "none";
    static float result[COUNT];
    ms_device *cpu = open_cpu(), *gpu = open_gpu(cpu, MS_ATTENTION_PLAIN);
    ms_error err;
    void *memory;
    require(gpu->ops->alloc(gpu, sizeof result, &memory, &err), &err);

    ms_map_args fill = {.fn = MS_FN_FILL, .ndim = 1, .dims = {COUNT}, .out = {.data = memory, .strides = {1}}, .a = 3};
    if (strcmp(mistake, "host-pointer") == 0)
        fill.out.data = result;
    if (strcmp(mistake, "overrun") == 0)
        fill.dims[0]++;
    if (strcmp(mistake, "misaligned") == 0)
        fill = (ms_map_args){.fn = MS_FN_FILL, .ndim = 1, .dims = {1}, .out = {.data = (char *)memory + 2}};
    if (strcmp(mistake, "unwritten") != 0)
        require(gpu->kernels->map(gpu, &fill, &err), &err);
    require(gpu->ops->download(gpu, result, memory, sizeof result, &err), &err);
    if (strcmp(mistake, "no-sync") != 0)
        require(gpu->ops->sync(gpu, &err), &err);

    float last = strcmp(mistake, "touch") == 0 ? ((const float *)memory)[COUNT - 1] : result[COUNT - 1];
    printf("read %g\n", last);
    gpu->ops->free(gpu, memory);
    gpu->ops->close(gpu);
    cpu->ops->close(cpu);
    return last != 3;
}
