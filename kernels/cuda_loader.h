/* Chooses the compute device. The CUDA back end is a shared object loaded on demand, so one build runs anywhere. */
#ifndef MS_CUDA_LOADER_H
#define MS_CUDA_LOADER_H

#include "vm/device/device.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A new device that the caller owns. MS_EDEVICE says whether the object, the driver, CUDA's libraries or a GPU is
 * missing.
 *
 * The object is libmoonshard_cuda.so beside the file that holds this code, or the one that the environment variable
 * MOONSHARD_CUDA_OBJECT names. It stays loaded until the process ends, as CUDA's runtime requires. */
ms_status ms_open_cuda(const ms_device_options *options, ms_device **out, ms_error *err);
bool ms_has_cuda_back_end(void); /* that object is there, or has been named; it may still not work */

/* `name` is "cuda", or "cpu", for which *out is `host` itself. */
ms_status ms_open_device(const char *name, ms_device *host, const ms_device_options *options, ms_device **out,
                         ms_error *err);

#ifdef __cplusplus
}
#endif
#endif
