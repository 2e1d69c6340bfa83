/* The entries of the CUDA device's kernel table, and what they share. */
#ifndef MS_CUDA_KERNELS_H
#define MS_CUDA_KERNELS_H

#include "kernels/cuda/cuda_device.h"

#ifdef __cplusplus
extern "C" {
#endif

ms_status ms_cuda_map(ms_device *device, const ms_map_args *a, ms_error *err);
ms_status ms_cuda_reduce(ms_device *device, const ms_reduce_args *a, ms_error *err);
ms_status ms_cuda_matmul(ms_device *device, const ms_matmul_args *a, ms_error *err);
ms_status ms_cuda_random(ms_device *device, const ms_random_args *a, ms_error *err);
ms_status ms_cuda_dropout(ms_device *device, const ms_dropout_args *a, ms_error *err);
ms_status ms_cuda_softmax(ms_device *device, const ms_softmax_args *a, ms_error *err);
ms_status ms_cuda_softmax_grad(ms_device *device, const ms_softmax_args *a, ms_error *err);
ms_status ms_cuda_layer_norm(ms_device *device, const ms_layer_norm_args *a, ms_error *err);
ms_status ms_cuda_layer_norm_grad(ms_device *device, const ms_layer_norm_args *a, ms_error *err);
ms_status ms_cuda_swiglu(ms_device *device, const ms_swiglu_args *a, ms_error *err);
ms_status ms_cuda_swiglu_grad(ms_device *device, const ms_swiglu_args *a, ms_error *err);
ms_status ms_cuda_rotary(ms_device *device, const ms_rotary_args *a, ms_error *err);
ms_status ms_cuda_embedding(ms_device *device, const ms_embedding_args *a, ms_error *err);
ms_status ms_cuda_embedding_grad(ms_device *device, const ms_embedding_args *a, ms_error *err);
ms_status ms_cuda_attention(ms_device *device, const ms_attention_args *a, ms_error *err);
ms_status ms_cuda_attention_grad(ms_device *device, const ms_attention_args *a, ms_error *err);
ms_status ms_cuda_lstm(ms_device *device, const ms_lstm_args *a, ms_error *err);
ms_status ms_cuda_lstm_grad(ms_device *device, const ms_lstm_args *a, ms_error *err);
ms_status ms_cuda_cross_entropy(ms_device *device, const ms_cross_entropy_args *a, ms_error *err);

/* A matmul without GELU whose output matrices are `out_stride` elements apart. Like map, it leaves the scratch memory
 * alone. */
ms_status ms_cuda_product(ms_cuda *d, const ms_matmul_args *a, int64_t out_stride, ms_error *err);
void ms_cuda_close_products(ms_cuda *d);

/* Sums partials [2, parts, columns] over the parts, into two sinks whose data may be NULL. Uses no scratch memory. */
ms_status ms_cuda_sum_pair(ms_cuda *d, const float *partials, int64_t parts, int64_t columns, ms_sink first,
                           ms_sink second, ms_error *err);

/* cuDNN's attention, forward or backward. MS_EINVAL, with the reason and nothing queued, says that it is
 * not at hand or does not take these arguments. */
ms_status ms_cuda_fused_attention(ms_cuda *d, const ms_attention_args *a, bool backward, ms_error *err);
void ms_cuda_close_fused(ms_cuda *d);

#ifdef __cplusplus
}
#endif
#endif
