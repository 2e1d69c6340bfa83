/* The kernels of one vector build. */
#ifndef MS_CPU_TABLE_H
#define MS_CPU_TABLE_H

#include "kernels/cpu/launch.h"

#define MS_CPU_KERNEL(name) MS_PER_ISA(ms_cpu_##name)

#define MS_CPU_DECLARE(name, args) ms_status MS_CPU_KERNEL(name)(ms_device * d, const args *a, ms_error *err);
MS_KERNELS(MS_CPU_DECLARE)
#undef MS_CPU_DECLARE

#endif
