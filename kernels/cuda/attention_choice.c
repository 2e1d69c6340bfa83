/* The choice of attention's path: cuDNN, else our tiled kernel, else the plain one. All three compute the same. */
#include "kernels/cuda/attention_choice.h"

#include "kernels/cuda/cuda_kernels.h"

bool ms_cuda_tiles_attention(const ms_cuda *d, const ms_attention_args *a) {
    return d->options.attention != MS_ATTENTION_PLAIN && ms_fits_tiles(a) && ms_cuda_may_take(d, MS_PATH_TILED);
}

ms_cuda_path ms_cuda_cudnn_path(const ms_cuda *d, const ms_attention_args *a, bool backward) {
    static const ms_cuda_path paths[] = {[MS_CUDNN_NONE] = MS_PATH_COUNT,
                                         [MS_CUDNN_DENSE] = MS_PATH_CUDNN,
                                         [MS_CUDNN_PADDED] = MS_PATH_CUDNN_PADDED,
                                         [MS_CUDNN_PACKED] = MS_PATH_CUDNN_PACKED};
    ms_cudnn_form form = ms_cudnn_form_of(a, backward, d->capability);
    bool is_allowed = d->options.attention == MS_ATTENTION_AUTO || d->options.attention == MS_ATTENTION_FUSED;
    bool can_finish = form == MS_CUDNN_DENSE || ms_cuda_tiles_attention(d, a);
    is_allowed &= !d->base.reproducible; /* its gradient adds in no fixed order */
    return is_allowed && can_finish && ms_cuda_may_take(d, paths[form]) ? paths[form] : MS_PATH_COUNT;
}

ms_status ms_cuda_attend_by_cudnn(ms_cuda *d, const ms_attention_args *a, bool backward, ms_error *err) {
    const bool *done_rows = NULL;
    MS_TRY(ms_cuda_cudnn_attention(d, a, backward, &done_rows, err));
    d->base.fast_paths->cudnn_calls++;
    if (!done_rows)
        return MS_OK;
    return (backward ? ms_cuda_tiled_attention_grad : ms_cuda_tiled_attention)(&d->base, a, done_rows, err);
}

static ms_status attend(ms_cuda *d, const ms_attention_args *a, bool backward, ms_error *err) {
    bool is_empty = !a->batch || !a->kv_heads || !a->q_length || !a->k_length || !a->head_size;
    if (!is_empty && ms_cuda_cudnn_path(d, a, backward) != MS_PATH_COUNT) {
        ms_status status = ms_cuda_attend_by_cudnn(d, a, backward, err);
        if (status != MS_EINVAL)
            return status;
    }
    if (ms_cuda_tiles_attention(d, a))
        return (backward ? ms_cuda_tiled_attention_grad : ms_cuda_tiled_attention)(&d->base, a, NULL, err);
    if (d->options.attention == MS_ATTENTION_FUSED && a->dtype != MS_F32 && !is_empty)
        return ms_fail(err, MS_EINVAL, "attention is set to 'fused', but %s; use 'auto' to allow unfused attention",
                       ms_fits_tiles(a) ? "the fused kernel failed its self-test"
                                        : "that supports head sizes up to 256 only");
    return (backward ? ms_cuda_plain_attention_grad : ms_cuda_plain_attention)(&d->base, a, err);
}

ms_status ms_cuda_attention(ms_device *device, const ms_attention_args *a, ms_error *err) {
    return attend(ms_cuda_of(device), a, false, err);
}

ms_status ms_cuda_attention_grad(ms_device *device, const ms_attention_args *a, ms_error *err) {
    return attend(ms_cuda_of(device), a, true, err);
}
