/* The GPU's fast paths, and how each is compared with the simple one (see vm/device/fast_paths.h). To add one:
 * 1. Give it a row below, and give its op the flag MS_OP_HAS_PATHS.
 * 2. Have its kernel take it only if ms_cuda_may_take.
 * 3. Put a function in the table of proofs.c that calls ms_cuda_prove with a small problem like the real one. */
#ifndef MS_CUDA_PROOFS_H
#define MS_CUDA_PROOFS_H

#include "kernels/cuda/cuda_device.h"
#include "vm/device/fast_paths.h"

#ifdef __cplusplus
extern "C" {
#endif

/* X(name, what a notice calls it) */
#define MS_CUDA_PATHS(X)                                                                                               \
    X(FP8, "the fp8 matmul")                                                                                           \
    X(GRAPHS, "the replay of a CUDA graph")                                                                            \
    X(TILED, "the tiled attention kernel")                                                                             \
    X(GROUPED, "the grouped matmul on tensor cores")                                                                   \
    X(CUDNN, "cuDNN's attention")                                                                                      \
    X(CUDNN_PADDED, "cuDNN's attention over padded rows")                                                              \
    X(CUDNN_PACKED, "cuDNN's attention over packed documents")                                                         \
    X(CUDNN_CONV, "cuDNN's convolution")

#define MS_CUDA_PATH_ENUM(name, title) MS_PATH_##name,
typedef enum ms_cuda_path { MS_CUDA_PATHS(MS_CUDA_PATH_ENUM) MS_PATH_COUNT } ms_cuda_path;
#undef MS_CUDA_PATH_ENUM

static inline bool ms_cuda_may_take(const ms_cuda *d, ms_cuda_path path) {
    return !(ms_verdicts_of(&d->base).off >> path & 1);
}

/* One run of a small problem. It owns the arrays made for it. */
typedef struct ms_cuda_trial ms_cuda_trial;

/* Makes the arrays, in the same order either way, and queues the work. MS_EINVAL from the fast path says that it is not
 * at hand here, which turns it off without a notice. */
typedef ms_status ms_cuda_attempt(ms_cuda *d, ms_cuda_trial *t, const void *problem, bool fast, ms_error *err);

/* Runs `attempt` both ways, unless the path is off or has been proved for these bytes, whose padding must be zeroed. A
 * path that fails is turned off, which is no error. */
ms_status ms_cuda_prove(ms_cuda *d, ms_cuda_path path, ms_cuda_attempt *attempt, const void *problem, size_t bytes,
                        ms_error *err);

/* Device arrays for an attempt. An input is a copy of the host's bytes, and noise is floats in [-2, 2). An output
 * starts as NaN, and its two forms may differ by `tolerance` times its largest finite magnitude. */
ms_status ms_cuda_trial_input(ms_cuda_trial *t, const void *host, size_t bytes, void **out, ms_error *err);
ms_status ms_cuda_trial_noise(ms_cuda_trial *t, ms_dtype dtype, int64_t count, void **out, ms_error *err);
ms_status ms_cuda_trial_output(ms_cuda_trial *t, const char *name, ms_dtype dtype, int64_t count, float tolerance,
                               void **out, ms_error *err);

ms_status ms_cuda_open_proofs(ms_cuda *d, ms_error *err);
void ms_cuda_close_proofs(ms_cuda *d);

#ifdef __cplusplus
}
#endif
#endif
