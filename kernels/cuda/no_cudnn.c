/* Stands in for cudnn.cpp in a build without cuDNN's front end. */
#include "kernels/cuda/cuda_kernels.h"

ms_status ms_cuda_fused_attention(ms_cuda *d, const ms_attention_args *a, bool backward, ms_error *err) {
    (void)d, (void)a, (void)backward;
    return ms_fail(err, MS_EINVAL, "cuDNN is missing from this build; run `make cudnn-frontend`, then build again");
}

void ms_cuda_close_fused(ms_cuda *d) {
    (void)d;
}
