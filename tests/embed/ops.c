#include "tests/embed/ops.h"

#include <math.h>

enum { SCALE, LIMIT };

static ms_status need_floats(const ms_op_call *call, ms_error *err) {
    bool floats = call->inputs[0].type == MS_FLOAT32 && call->inputs[1].type == MS_FLOAT32;
    return floats ? MS_OK : MS_FAIL(err, MS_EDTYPE, "it takes floats");
}

static ms_status gate(const ms_op_call *call, ms_error *err) {
    const float *x = call->inputs[0].data, *gain = call->inputs[1].data;
    float *out = call->outputs[0].data;
    for (int64_t i = 0; i < ms_elements(call->inputs); i++) {
        if (fabsf(x[i]) > call->attributes[LIMIT].number)
            return MS_FAIL(err, MS_EDATA, "%g is beyond the limit", x[i]);
        out[i] = tanhf((float)call->attributes[SCALE].number * x[i] * gain[i % call->inputs[1].shape[0]]);
    }
    return MS_OK;
}

static ms_status gate_gradient(const ms_op_call *call, ms_error *err) {
    (void)err;
    const float *x = call->inputs[0].data, *gain = call->inputs[1].data;
    const float *out = call->outputs[0].data, *dout = call->output_gradients[0].data;
    float *dx = call->input_gradients[0].data, *dgain = call->input_gradients[1].data;
    int64_t width = call->inputs[1].shape[0];
    if (dgain)
        memset(dgain, 0, (size_t)width * sizeof *dgain);
    for (int64_t i = 0; i < ms_elements(call->inputs); i++) {
        float slope = dout[i] * (1 - out[i] * out[i]) * (float)call->attributes[SCALE].number;
        if (dx)
            dx[i] = slope * gain[i % width];
        if (dgain)
            dgain[i % width] += slope * x[i];
    }
    return MS_OK;
}

const ms_custom_op gate_op = {.size = sizeof gate_op,
                              .name = "gate",
                              .inputs = {"x", "gain"},
                              .outputs = {"out"},
                              .attributes = {[SCALE] = {"scale", {.kind = MS_NUMBER, .number = 1}, false},
                                             [LIMIT] = {"limit", {.kind = MS_NUMBER, .number = INFINITY}, false}},
                              .shapes = need_floats,
                              .kernel = gate,
                              .gradient = gate_gradient,
                              .placement = "...i, i -> ...i",
                              .flags = MS_GRADIENT_READS_OUTPUTS};

/* For x [rows, width] and w [rows or 1, width]: the sums of x w along each row, and of x x over everything. */
static ms_status moments_shapes(const ms_op_call *call, ms_error *err) {
    call->outputs[0].ndim = 1;
    call->outputs[1].ndim = 0;
    return call->inputs[0].ndim == 2 && call->inputs[1].ndim == 2 ? need_floats(call, err)
                                                                  : MS_FAIL(err, MS_ESHAPE, "it takes matrices");
}

static ms_status moments(const ms_op_call *call, ms_error *err) {
    (void)err;
    const float *x = call->inputs[0].data, *w = call->inputs[1].data;
    float *dots = call->outputs[0].data, *squares = call->outputs[1].data;
    memset(dots, 0, (size_t)ms_elements(call->outputs) * sizeof *dots);
    *squares = 0;
    for (int64_t i = 0; i < ms_elements(call->inputs); i++) {
        dots[i / call->inputs[0].shape[1]] += x[i] * w[i % ms_elements(&call->inputs[1])];
        *squares += x[i] * x[i];
    }
    return MS_OK;
}

static ms_status moments_gradient(const ms_op_call *call, ms_error *err) {
    (void)err;
    const float *x = call->inputs[0].data, *w = call->inputs[1].data;
    const float *ddots = call->output_gradients[0].data, *dsquares = call->output_gradients[1].data;
    float *dx = call->input_gradients[0].data, *dw = call->input_gradients[1].data;
    int64_t weights = ms_elements(&call->inputs[1]);
    if (dw)
        memset(dw, 0, (size_t)weights * sizeof *dw);
    for (int64_t i = 0; i < ms_elements(call->inputs); i++) {
        float ddot = ddots[i / call->inputs[0].shape[1]];
        if (dx)
            dx[i] = ddot * w[i % weights] + 2 * *dsquares * x[i];
        if (dw)
            dw[i % weights] += ddot * x[i];
    }
    return MS_OK;
}

int luaopen_test_ops(lua_State *L) {
    ms_custom_op op = {.size = sizeof op,
                       .name = "moments",
                       .inputs = {"x", "w"},
                       .outputs = {"dots", "squares"},
                       .shapes = moments_shapes,
                       .kernel = moments,
                       .gradient = moments_gradient,
                       .placement = "...i, ...i -> ..., "};
    ms_lua_register_op(L, &op);
    ms_lua_register_op(L, &gate_op);
    op = gate_op;
    op.name = "bare_gate";
    op.placement = NULL;
    ms_lua_register_op(L, &op);
    op.name = "forward_gate";
    op.gradient = NULL;
    ms_lua_register_op(L, &op);
    return 0;
}
