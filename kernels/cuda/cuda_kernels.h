/* The entries of the CUDA device's kernel table, and what they share. */
#ifndef MS_CUDA_KERNELS_H
#define MS_CUDA_KERNELS_H

#include "kernels/cuda/cuda_device.h"

#ifdef __cplusplus
extern "C" {
#endif

#define MS_CUDA_DECLARE(name, args) ms_status ms_cuda_##name(ms_device *device, const args *a, ms_error *err);
MS_KERNELS(MS_CUDA_DECLARE)
#undef MS_CUDA_DECLARE

/* A matmul without GELU whose output matrices are `out_stride` elements apart. Like map, it leaves the scratch memory
 * alone. */
ms_status ms_cuda_product(ms_cuda *d, const ms_matmul_args *a, int64_t out_stride, ms_error *err);
void ms_cuda_close_products(ms_cuda *d);
void ms_cuda_close_ffts(ms_cuda *d);

/* Sums partials [2, parts, columns] over the parts, into two accumulators whose data may be NULL. Uses no scratch
 * memory. */
ms_status ms_cuda_sum_pair(ms_cuda *d, const float *partials, int64_t parts, int64_t columns, ms_accumulator first,
                           ms_accumulator second, ms_error *err);

/* Sums parts [count, rows, width] in order, into rows that are `pitch` apart. Uses no scratch memory. */
ms_status ms_cuda_add_parts(ms_cuda *d, const float *parts, int64_t count, int64_t rows, int64_t width,
                            ms_accumulator out, int64_t pitch, ms_error *err);

/* Attention by our own kernels for tensor cores, given arguments that ms_fits_tiles. Batch rows that `done_rows`
 * marks, if it is not NULL, are left alone. Heads over 128 with a bias need more shared memory than sm_86 and sm_89
 * have, and there go on to the plain path. */
ms_status ms_cuda_tiled_attention(ms_device *device, const ms_attention_args *a, const bool *done_rows, ms_error *err);
ms_status ms_cuda_tiled_attention_grad(ms_device *device, const ms_attention_args *a, const bool *done_rows,
                                       ms_error *err);

/* Attention by batched products and a softmax of our own. It takes any arguments. */
ms_status ms_cuda_plain_attention(ms_device *device, const ms_attention_args *a, ms_error *err);
ms_status ms_cuda_plain_attention_grad(ms_device *device, const ms_attention_args *a, ms_error *err);

/* cuDNN's attention. *done_rows is NULL if it has done every batch row, and otherwise says which, on the device and
 * until the next call. MS_EINVAL, with the reason and nothing queued, says that it is not at hand or refuses. */
ms_status ms_cuda_cudnn_attention(ms_cuda *d, const ms_attention_args *a, bool backward, const bool **done_rows,
                                  ms_error *err);

#ifdef __cplusplus
}
#endif
#endif
