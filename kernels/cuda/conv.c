/* The choice of a convolution's path, the kernels around cuDNN's, and its proof. */
#include "kernels/cuda/conv.h"

#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/cudnn.h"
#include "kernels/cuda/proofs.h"

#include <string.h>

/* Folding the padding of cuDNN's x would add rounded sums, so a periodic conv_transpose wraps y instead. */
static bool wraps_y(const ms_conv_axis *axis, ms_conv_kind kind) {
    return kind == MS_CONV_FOR_X && axis->circular && !ms_conv_pads_evenly(axis);
}

static bool has_periodic_y(const ms_conv_axis *axis) {
    return axis->x == axis->y * axis->stride && axis->low >= 0 && axis->low <= (axis->taps - 1) * axis->dilation;
}

/* The same problem, with a y that goes on at both ends as far as it meets x. */
static ms_conv_args with_wrapped_y(ms_conv_args a, ms_conv_kind kind) {
    for (ms_conv_axis *axis = a.axes; axis < a.axes + MS_CONV_AXES; axis++) {
        if (!wraps_y(axis, kind))
            continue;
        int64_t before = ((axis->taps - 1) * axis->dilation - axis->low) / axis->stride;
        axis->y = before + (axis->x - 1 + axis->low) / axis->stride + 1;
        axis->low += before * axis->stride;
        axis->circular = false;
    }
    return a;
}

/* Pads y as if it were an x. */
static ms_status copy_y(ms_cuda *d, const ms_conv_args *a, const ms_conv_args *wrapped, void *to, ms_error *err) {
    ms_conv_args from = {.batch = a->batch, .groups = a->groups, .in = a->out, .dtype = a->dtype, .x = a->y};
    ms_conv_args padded = from;
    for (int i = 0; i < MS_CONV_AXES; i++) {
        const ms_conv_axis *given = &a->axes[i], *longer = &wrapped->axes[i];
        from.axes[i] =
            (ms_conv_axis){.x = given->y, .low = (longer->low - given->low) / given->stride, .circular = true};
        padded.axes[i] = (ms_conv_axis){.x = longer->y};
    }
    return ms_cuda_pad_grid(d, &from, &padded, to, err);
}

/* cuDNN's engine, and so the order of its sums, depends on what else a rank has asked for. */
static bool takes_cudnn(const ms_cuda *d, const ms_conv_args *a, ms_conv_kind kind) {
    for (const ms_conv_axis *axis = a->axes; axis < a->axes + MS_CONV_AXES; axis++)
        if (wraps_y(axis, kind) && !has_periodic_y(axis))
            return false;
    return a->batch > 0 && a->groups > 0 && a->in > 0 && a->out > 0 && !d->base.reproducible &&
           ms_cuda_may_take(d, MS_PATH_CUDNN_CONV);
}

static bool is_unaligned(const void *array) {
    return (uintptr_t)array % 16 != 0;
}

static bool pads_by_hand(const ms_conv_args *a) {
    for (int i = 0; i < MS_CONV_AXES; i++)
        if (!ms_conv_pads_evenly(&a->axes[i]))
            return true;
    return false;
}

static size_t bytes_of(const ms_conv_args *a, ms_conv_kind of) {
    return (size_t)ms_conv_count(a, of) * ms_dtype_size(a->dtype);
}

/* An array that cuDNN cannot use as it is passes through scratch memory. MS_EINVAL, with nothing queued, says that
 * cuDNN is not at hand or refuses. */
static ms_status by_cudnn(ms_cuda *d, const ms_conv_args *given, ms_conv_kind kind, ms_error *err) {
    const ms_conv_args wrapped = with_wrapped_y(*given, kind), *a = &wrapped;
    ms_cudnn_conv call = {.a = ms_conv_core(*a), .kind = kind, .tf32 = d->options.tf32};
    const void **inputs[] = {
        [MS_CONV_FOR_X] = &call.a.x, [MS_CONV_FOR_Y] = &call.a.y, [MS_CONV_FOR_WEIGHT] = &call.a.weight};
    bool needs_finish = a->bias || a->result.addend || a->result.dtype != a->dtype || is_unaligned(a->result.data);
    size_t bytes = 0, starts[MS_CONV_KINDS];
    bool staged[MS_CONV_KINDS] = {[MS_CONV_FOR_X] = pads_by_hand(a),
                                  [MS_CONV_FOR_Y] =
                                      ms_conv_count(a, MS_CONV_FOR_Y) != ms_conv_count(given, MS_CONV_FOR_Y)};
    MS_TRY(ms_cuda_enter(d, err));
    MS_TRY(ms_cudnn_prepare_conv(&d->cudnn, d->stream, &call, &bytes, err));
    for (ms_conv_kind of = 0; of < MS_CONV_KINDS; of++) {
        staged[of] |= of == kind ? needs_finish : is_unaligned(*inputs[of]);
        starts[of] = ms_aligned(bytes);
        bytes = starts[of] + (staged[of] ? bytes_of(&call.a, of) : 0);
    }
    MS_TRY(ms_cuda_scratch(d, bytes, &call.workspace, err));
    for (ms_conv_kind of = 0; of < MS_CONV_KINDS; of++) {
        void *copy = (char *)call.workspace + starts[of];
        if (staged[of] && of == kind) {
            call.a.result.data = copy;
        } else if (staged[of]) {
            MS_TRY(of == MS_CONV_FOR_X   ? ms_cuda_pad_grid(d, a, &call.a, copy, err)
                   : of == MS_CONV_FOR_Y ? copy_y(d, given, a, copy, err)
                                         : d->base.ops->copy(&d->base, copy, a->weight, bytes_of(a, of), err));
            *inputs[of] = copy;
        }
    }
    MS_TRY(ms_cudnn_run_conv(d->cudnn, &call, err));
    d->base.fast_paths->cudnn_calls++;
    return staged[kind] ? ms_cuda_finish_conv(d, a, &call.a, kind, err) : MS_OK;
}

/* Within it, the kernels index a plane and count their tiles in 32 bits. */
static ms_status need_limits(const ms_conv_args *a, ms_error *err) {
    double positions = (double)a->batch, patch = (double)a->groups * (double)(a->in > a->out ? a->in : a->out);
    for (const ms_conv_axis *axis = a->axes; axis < a->axes + MS_CONV_AXES; axis++) {
        positions *= (double)(axis->x > ms_conv_span(axis) ? axis->x : ms_conv_span(axis));
        patch *= (double)axis->taps;
    }
    if (positions < 0x1p30 && patch < 0x1p30)
        return MS_OK;
    return ms_fail(err, MS_ESHAPE,
                   "this convolution is too large for a GPU: batch x padded spatial size is %.0f and channels x kernel "
                   "size is %.0f, but both must be under 2^30; use a smaller microbatch, or split the spatial axes "
                   "over more ranks",
                   positions, patch);
}

static ms_status convolve(ms_cuda *d, const ms_conv_args *a, ms_conv_kind kind, ms_error *err) {
    if (ms_conv_count(a, kind) == 0)
        return MS_OK;
    MS_TRY(need_limits(a, err));
    ms_status status = takes_cudnn(d, a, kind) ? by_cudnn(d, a, kind, err) : MS_EINVAL;
    return status == MS_EINVAL ? ms_cuda_plain_conv(d, a, kind, err) : status;
}

typedef struct problem {
    ms_conv_args a; /* without arrays */
    ms_conv_kind kind;
    bool has_bias;
} problem;

static ms_status attempt(ms_cuda *d, ms_cuda_trial *t, const void *given, bool fast, ms_error *err) {
    const problem *p = given;
    ms_conv_args a = p->a;
    float tolerance = a.dtype == MS_BF16 ? 0x1p-6f : a.dtype == MS_F16 || d->options.tf32 ? 0x1p-8f : 0x1p-15f;
    MS_TRY(ms_cuda_trial_noise(t, a.dtype, ms_conv_count(&a, MS_CONV_FOR_X), (void **)&a.x, err));
    MS_TRY(ms_cuda_trial_noise(t, a.dtype, ms_conv_count(&a, MS_CONV_FOR_Y), (void **)&a.y, err));
    MS_TRY(ms_cuda_trial_noise(t, a.dtype, ms_conv_count(&a, MS_CONV_FOR_WEIGHT), (void **)&a.weight, err));
    if (p->has_bias)
        MS_TRY(ms_cuda_trial_noise(t, a.dtype, ms_conv_channels(&a, p->kind), (void **)&a.bias, err));
    MS_TRY(
        ms_cuda_trial_output(t, "result", a.result.dtype, ms_conv_count(&a, p->kind), tolerance, &a.result.data, err));
    return fast ? by_cudnn(d, &a, p->kind, err) : ms_cuda_plain_conv(d, &a, p->kind, err);
}

static int64_t at_most(int64_t size, int64_t most) {
    return size < most ? size : most;
}

/* The same windows and paddings, on fewer channels and positions. */
static ms_status prove(ms_cuda *d, const ms_conv_args *a, ms_conv_kind kind, ms_error *err) {
    enum { CHANNELS = 16, POSITIONS = 6 };
    if (!takes_cudnn(d, a, kind))
        return MS_OK;
    MS_TRY(need_limits(a, err));
    problem p;
    memset(&p, 0, sizeof p);
    p.kind = kind;
    p.has_bias = a->bias;
    p.a.batch = at_most(a->batch, 2);
    p.a.groups = at_most(a->groups, 2);
    p.a.in = at_most(a->in, CHANNELS);
    p.a.out = at_most(a->out, CHANNELS);
    p.a.dtype = a->dtype;
    p.a.result.dtype = a->result.dtype;
    for (int i = 0; i < MS_CONV_AXES; i++) {
        const ms_conv_axis *given = &a->axes[i];
        ms_conv_axis *small = &p.a.axes[i];
        int64_t dropped = at_most(given->y - at_most(given->y, POSITIONS), (given->x - 1) / given->stride);
        small->x = given->x - dropped * given->stride;
        small->y = given->y - dropped;
        small->taps = given->taps;
        small->stride = given->stride;
        small->dilation = given->dilation;
        small->low = given->low;
        small->circular = given->circular;
    }
    return ms_cuda_prove(d, MS_PATH_CUDNN_CONV, attempt, &p, sizeof p, err);
}

#define DEFINE(name, kind)                                                                                             \
    ms_status ms_cuda_##name(ms_device *device, const ms_conv_args *a, ms_error *err) {                                \
        return convolve(ms_cuda_of(device), a, kind, err);                                                             \
    }                                                                                                                  \
    ms_status ms_cuda_prove_##name(ms_device *device, const ms_conv_args *a, ms_error *err) {                          \
        return prove(ms_cuda_of(device), a, kind, err);                                                                \
    }

DEFINE(conv, MS_CONV_FOR_Y)
DEFINE(conv_transpose, MS_CONV_FOR_X)
DEFINE(conv_weight_grad, MS_CONV_FOR_WEIGHT)
