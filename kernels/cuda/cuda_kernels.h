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

/* Sums partials [2, parts, columns] over the parts, into two accumulators whose data may be NULL. Uses no scratch
 * memory. */
ms_status ms_cuda_sum_pair(ms_cuda *d, const float *partials, int64_t parts, int64_t columns, ms_accumulator first,
                           ms_accumulator second, ms_error *err);

/* cuDNN's attention, forward or backward. MS_EINVAL, with the reason and nothing queued, says that it is
 * not at hand or does not take these arguments. */
ms_status ms_cuda_fused_attention(ms_cuda *d, const ms_attention_args *a, bool backward, ms_error *err);
void ms_cuda_close_fused(ms_cuda *d);

#ifdef __cplusplus
}
#endif
#endif
