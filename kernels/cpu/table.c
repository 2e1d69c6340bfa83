#include "kernels/cpu/table.h"

extern const ms_update_kernels MS_PER_ISA(ms_cpu_update_kernels);

#define MEMBER(name, args) .name = MS_CPU_KERNEL(name),
const ms_kernels MS_PER_ISA(ms_cpu_kernels) = {.update = &MS_PER_ISA(ms_cpu_update_kernels), MS_KERNELS(MEMBER)};
