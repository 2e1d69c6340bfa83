/* The CUDA device, as the host code of its back end sees it. C and C++; kernels also include kernel.cuh. */
#ifndef MS_CUDA_DEVICE_H
#define MS_CUDA_DEVICE_H

#include "vm/device/kernels.h"

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ms_cuda {
    ms_device base;
    ms_device_options options;
    int multiprocessors;
    int capability;      /* 90 for 9.0 */
    size_t shared_limit; /* the most dynamic shared memory that a block can be given */
    cudaStream_t stream; /* the device's one queue; non-blocking */
    void *scratch;
    size_t scratch_bytes;
    struct ms_cuda_queue *queue;       /* queue.h */
    struct ms_cuda_products *products; /* cuBLASLt's handle and plans; NULL until first used */
    struct ms_cudnn *cudnn;            /* cuDNN's, likewise */
    bool *done_rows;                   /* of its latest attention, on the device */
    struct ms_cuda_ffts *ffts;         /* cuFFT's, likewise */
} ms_cuda;

static inline ms_cuda *ms_cuda_of(ms_device *d) {
    return (ms_cuda *)d;
}

/* MS_ENOMEM or MS_EDEVICE, naming `what` and the runtime's reason. */
ms_status ms_cuda_fail(cudaError_t code, const char *what, ms_error *err);

#define MS_CUDA_TRY(call, err)                                                                                         \
    do {                                                                                                               \
        cudaError_t code_ = (call);                                                                                    \
        if (code_ != cudaSuccess)                                                                                      \
            return ms_cuda_fail(code_, #call, err);                                                                    \
    } while (0)

/* Comes before each launch. Makes this GPU the calling thread's current one, since threads take turns with a device and
 * a host may use other GPUs. It may wait for the GPU to catch up, and so give MS_ECOMM. */
ms_status ms_cuda_enter(ms_cuda *d, ms_error *err);

/* Device memory for work on d->stream, aligned to MS_ALIGNMENT. The next call may move or overwrite it. */
ms_status ms_cuda_scratch(ms_cuda *d, size_t bytes, void **out, ms_error *err);

/* Waits for `stream`. Gives MS_ECOMM if a communicator fails or the deadline passes, as all later calls then do. */
ms_status ms_cuda_wait(ms_cuda *d, cudaStream_t stream, ms_error *err);

/* For whoever has waited for the GPU, and is about to free memory or code that earlier launches have used. */
void ms_cuda_drop_graphs(ms_cuda *d);

/* The only symbol that the shared object exports. */
__attribute__((visibility("default"))) ms_device_opener ms_cuda_open;

ms_status ms_cuda_connect(ms_device *d, ms_comm *host, ms_comm **out, ms_error *err);
extern const ms_update_kernels ms_cuda_update_kernels;

#ifdef __cplusplus
}
#endif
#endif
