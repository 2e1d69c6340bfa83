/* The kernels of one vector build. */
#ifndef MS_CPU_TABLE_H
#define MS_CPU_TABLE_H

#include "kernels/cpu/launch.h"

/* As X(member of ms_kernels, its arguments). */
#define MS_CPU_KERNELS(X)                                                                                              \
    X(map, ms_map_args)                                                                                                \
    X(reduce, ms_reduce_args)                                                                                          \
    X(matmul, ms_matmul_args)                                                                                          \
    X(random, ms_random_args)                                                                                          \
    X(dropout, ms_dropout_args)                                                                                        \
    X(softmax, ms_softmax_args)                                                                                        \
    X(softmax_grad, ms_softmax_args)                                                                                   \
    X(layer_norm, ms_layer_norm_args)                                                                                  \
    X(layer_norm_grad, ms_layer_norm_args)                                                                             \
    X(swiglu, ms_swiglu_args)                                                                                          \
    X(swiglu_grad, ms_swiglu_args)                                                                                     \
    X(rotary, ms_rotary_args)                                                                                          \
    X(embedding, ms_embedding_args)                                                                                    \
    X(embedding_grad, ms_embedding_args)                                                                               \
    X(attention, ms_attention_args)                                                                                    \
    X(attention_grad, ms_attention_args)                                                                               \
    X(lstm, ms_lstm_args)                                                                                              \
    X(lstm_grad, ms_lstm_args)                                                                                         \
    X(cross_entropy, ms_cross_entropy_args)

#define MS_CPU_KERNEL(name) MS_PER_ISA(ms_cpu_##name)

#define MS_CPU_DECLARE(name, args) ms_status MS_CPU_KERNEL(name)(ms_device * d, const args *a, ms_error *err);
MS_CPU_KERNELS(MS_CPU_DECLARE)
#undef MS_CPU_DECLARE

#endif
