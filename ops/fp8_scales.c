/* How an fp8 step begins and ends: scales from the history of maxima [tensors, slots], and its own maxima into that. */
#include "ops/fp8.h"
#include "vm/run/optimizer.h"

#include <inttypes.h>

enum { HISTORY, SCALES };
enum { GRADIENTS, MARGIN, HYBRID };
enum { FLOATS_PER_SCALE = sizeof(ms_fp8_scale) / sizeof(float) };

ms_status ms_need_fp8_tensors(const ms_desc *scales, const ms_attr *tensors, int count, int least, ms_error *err) {
    MS_TRY(ms_need_desc("scales", scales, &MS_DESC(MS_F32, scales->dims[0], FLOATS_PER_SCALE), err));
    bool fits = tensors->count == count;
    for (int i = 0; i < tensors->count; i++)
        fits &= tensors->ints[i] >= least && tensors->ints[i] < scales->dims[0];
    if (!fits)
        return ms_fail(err, MS_EINVAL, "tensors must list %d of the %" PRId64 " scales", count, scales->dims[0]);
    return MS_OK;
}

static ms_status infer(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    const ms_desc *history = c->in[HISTORY];
    if (history->dtype != MS_F32 || history->ndim != 2 || history->dims[1] < 2)
        return ms_fail(err, MS_ESHAPE, "history %s must be float32 [tensors, slots]", ms_desc_str(history).text);
    ms_desc scales = MS_DESC(MS_F32, history->dims[0], FLOATS_PER_SCALE);
    if (c->n_in > SCALES)
        return ms_need_desc("scales", c->in[SCALES], &scales, err);
    c->out[0] = scales;
    return MS_OK;
}

static ms_status launch(const ms_launch *c, ms_error *err) {
    if (!c->optimizer)
        return ms_fail(err, MS_EINVAL, "it runs only in a Trainer's step; give the Trainer the option fp8");
    bool records = c->n_in > SCALES;
    const ms_fp8_history_args args = {.tensors = c->in[HISTORY].desc.dims[0],
                                      .slots = c->in[HISTORY].desc.dims[1],
                                      .gradients = c->attrs[GRADIENTS].i,
                                      .gradient_dtype = c->attrs[HYBRID].i ? MS_E5M2 : MS_E4M3,
                                      .margin = (int)c->attrs[MARGIN].i,
                                      .updates = &ms_optimizer_state(c->optimizer)->updates,
                                      .loss_scale = ms_optimizer_loss_scale(c->optimizer),
                                      .history = c->in[HISTORY].data,
                                      .scales = records ? c->in[SCALES].data : c->out[0].data};
    return (records ? c->kernels->fp8_record : c->kernels->fp8_scales)(c->device, &args, err);
}

static const ms_attr_def attrs[] = {[GRADIENTS] = {.name = "gradients", .type = MS_ATTR_INT},
                                    [MARGIN] = {.name = "margin", .type = MS_ATTR_INT},
                                    [HYBRID] = {.name = "hybrid", .type = MS_ATTR_BOOL},
                                    {0}};

const ms_op_def ms_op_fp8_scales = {
    .name = "fp8_scales",
    .inputs = {[HISTORY] = {.name = "history"}},
    .outputs = {{.name = "scales"}},
    .attrs = attrs,
    .flags = MS_OP_INTERNAL,
    .infer = infer,
    .launch = launch,
};

/* Writes the history in place. */
const ms_op_def ms_op_fp8_record = {
    .name = "fp8_record",
    .inputs = {[HISTORY] = {.name = "history"}, [SCALES] = {.name = "scales"}},
    .attrs = attrs,
    .flags = MS_OP_INTERNAL | MS_OP_EFFECT,
    .infer = infer,
    .launch = launch,
};

/* A copy of the scales once all the casts before it have raised their maxima. */
static ms_status launch_maxima(const ms_launch *c, ms_error *err) {
    return c->device->ops->copy(c->device, c->out[0].data, c->in[0].data, ms_desc_bytes(&c->in[0].desc), err);
}

const ms_op_def ms_op_fp8_maxima = {
    .name = "fp8_maxima",
    .inputs = {{.name = "scales"}},
    .outputs = {{.name = "out"}},
    .flags = MS_OP_INTERNAL | MS_OP_EFFECT,
    .infer = ms_infer_same,
    .launch = launch_maxima,
};
