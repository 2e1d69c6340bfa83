#ifndef MS_CPU_RANDOM_H
#define MS_CPU_RANDOM_H

#include "kernels/cpu/launch.h"

#define ms_cpu_drop MS_PER_ISA(ms_cpu_drop)

/* y = dropout(x) for logical elements [index, index + count). y may be x. */
void ms_cpu_drop(ms_random_key key, float rate, int64_t index, int64_t count, const float *x, float *y);

#endif
