/* A custom op as a Lua C module: out = x / (width + |x|).
 *     cc -shared -fPIC softsign.c $(pkg-config --cflags moonshard) -o softsign.so
 *     moonshard run -n 2 softsign_train.lua
 * A host would pass the same definition to ms_register_op. */
#include <math.h>
#include <moonshard_lua.h>

/* The output starts with x's type and shape, so there is only checking to do. */
static ms_status shapes(const ms_op_call *call, ms_error *err) {
    double width = call->attributes[0].number;
    if (call->inputs[0].type != MS_FLOAT32)
        return MS_FAIL(err, MS_EDTYPE, "x must be float32");
    if (!(width > 0))
        return MS_FAIL(err, MS_EINVAL, "width must be above 0, not %g", width);
    return MS_OK;
}

static ms_status kernel(const ms_op_call *call, ms_error *err) {
    (void)err;
    const float *x = call->inputs[0].data, width = (float)call->attributes[0].number;
    float *out = call->outputs[0].data;
    for (int64_t i = 0, count = ms_elements(&call->inputs[0]); i < count; i++)
        out[i] = x[i] / (width + fabsf(x[i]));
    return MS_OK;
}

static ms_status gradient(const ms_op_call *call, ms_error *err) {
    (void)err;
    const float *x = call->inputs[0].data, *dout = call->output_gradients[0].data;
    float *dx = call->input_gradients[0].data, width = (float)call->attributes[0].number;
    for (int64_t i = 0, count = ms_elements(&call->inputs[0]); i < count; i++) {
        float divisor = width + fabsf(x[i]);
        dx[i] = dout[i] * width / (divisor * divisor);
    }
    return MS_OK;
}

int luaopen_softsign(lua_State *L) {
    const ms_custom_op op = {.size = sizeof op,
                             .name = "softsign",
                             .inputs = {"x"},
                             .outputs = {"out"},
                             .attributes = {{.name = "width", .fallback = ms_any_number(1)}},
                             .shapes = shapes,
                             .kernel = kernel,
                             .gradient = gradient,
                             .placement = "... -> ..."}; /* any dimension may be split */
    ms_lua_register_op(L, &op);
    return 1;
}
