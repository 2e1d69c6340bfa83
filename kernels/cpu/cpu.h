/* The CPU device. */
#ifndef MS_CPU_H
#define MS_CPU_H

#include "vm/device/device.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Uses the fastest kernels that the processor runs, unless MOONSHARD_CPU names others (see docs/cpu.md). */
ms_device_opener ms_cpu_open;

#ifdef __cplusplus
}
#endif
#endif
