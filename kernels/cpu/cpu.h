/* The CPU device. */
#ifndef MS_CPU_H
#define MS_CPU_H

#include "vm/runtime/device.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Uses the widest vectors that the processor has, unless MOONSHARD_CPU names a build: portable, avx2 or avx512. */
ms_device_opener ms_cpu_open;

#ifdef __cplusplus
}
#endif
#endif
