/* Communicators for a GPU's memory. ms_cuda_connect chooses between them. */
#ifndef MS_CUDA_COMM_H
#define MS_CUDA_COMM_H

#include "kernels/cuda/cuda_device.h"
#include "vm/device/transport.h"

/* Over NCCL. Collective over `host`, which only carries start-ups, and must outlive it. */
ms_status ms_nccl_connect(ms_cuda *d, ms_comm *host, ms_comm **out, ms_error *err);

/* Through page-locked memory and `host`, waiting for the device at every call. */
ms_status ms_staged_connect(ms_device *d, ms_comm *host, ms_comm **out, ms_error *err);

/* The elements in a member's piece, where `counts` is call->in_counts or call->out_counts. */
static inline int64_t ms_piece_count(const ms_collective *call, const int64_t *counts, int member) {
    return counts ? counts[member] : call->count;
}

#endif
