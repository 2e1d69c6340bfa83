/* Registering ops. Their results and gradients on every layout are in ops_test.lua. */
#include "tests/embed/ops.h"
#include "tests/embed/support.h"

static ms_status describe(const ms_op_call *call, ms_error *error) {
    (void)error;
    const ms_any *a = call->attributes;
    snprintf(call->user, 64, "%d %d %g %s, type %d", a[0].boolean, (int)a[1].integer, a[2].number, a[3].text,
             call->inputs[0].type);
    memset(call->outputs[0].data, 0, 2);
    return MS_OK;
}

Test(op, gets_its_attributes_and_16_bits_only_if_it_takes_them) {
    host h;
    open_host(&h);
    char seen[64], name[] = "show", text[] = "plain";
    ms_custom_op op = {.size = sizeof op,
                       .name = name,
                       .inputs = {"x"},
                       .outputs = {"out"},
                       .kernel = describe,
                       .user = seen,
                       .attributes = {{"flag", ms_any_boolean(true), false},
                                      {"count", ms_any_integer(0), true},
                                      {"rate", ms_any_number(0.5), false},
                                      {"mode", ms_any_text(text), false}}};
    OK(ms_register_op(h.interp, &op, &err));
    name[0] = 'S';
    op.flags = MS_TAKES_16_BITS;
    OK(ms_register_op(h.interp, &op, &err));
    name[0] = text[0] = '?';

    RUN(h, "x = ms.tensor(1, 'bfloat16') assert(ms.show(x, { count = 3 }).dtype == 'bfloat16')");
    cr_assert_str_eq(seen, "1 3 0.5 plain, type 0");
    RUN(h, "ms.op('Show', { x = x }, { flag = false, count = -1, rate = 2, mode = 'odd' })");
    cr_assert_str_eq(seen, "0 -1 2 odd, type 2");
    RUN_FAILS(h, "ms.show(x)", MS_EINVAL, "show: the attribute 'count' is missing");
    RUN_FAILS(h, "ms.show(x, { cuont = 1 })", MS_EINVAL, "did you mean 'count'?");
    RUN_FAILS(h, "ms.show(1, { count = 1 })", MS_EDTYPE, "x must hold floats, but is int64[]");
    RUN_FAILS(h, "ms.show()", MS_EINVAL, "the input 'x' is missing");
    ms_close(h.interp);
}

#define REFUSED(field, value, part)                                                                                    \
    do {                                                                                                               \
        ms_custom_op op = gate_op;                                                                                     \
        op.field = value;                                                                                              \
        FAILS(ms_register_op(h.interp, &op, &err), MS_EINVAL, part);                                                   \
    } while (0)

Test(op, a_bad_definition_is_refused_and_leaves_its_name_free) {
    host h, other;
    open_host(&h);
    REFUSED(size, 0, "sizeof(ms_custom_op)");
    REFUSED(name, NULL, "needs a name");
    REFUSED(name, "my op", "'my op' is not a valid name");
    REFUSED(name, "softmax", "there is an ms.softmax already");
    REFUSED(name, "fill_constant", "an op named 'fill_constant' already exists");
    REFUSED(inputs[1], "x", "'x' is used twice");
    REFUSED(outputs[0], NULL, "needs an input, an output and a kernel");
    REFUSED(kernel, NULL, "needs an input, an output and a kernel");
    REFUSED(flags, 64, "a flag that");
    REFUSED(attributes[0].fallback.kind, MS_NIL, "'scale' needs a fallback");
    REFUSED(placement, "...i -> ...i", "must describe 2 input(s)");
    REFUSED(placement, "...i, i -> ...i, i", "must describe");
    REFUSED(placement, "i..., i -> i", "must describe");
    REFUSED(placement, "i, i -> j", "'j' is in no input");
    REFUSED(placement, "i, i -> ...i", "no input does");
    REFUSED(placement, "ii, i -> i", "'i' twice");
    REFUSED(placement, "abcde, fghi -> a", "more than 8");
    OK(ms_register_op(h.interp, &gate_op, &err));
    REFUSED(user, NULL, "there is an ms.gate already");
    open_host(&other);
    RUN_FAILS(other, "ms.op 'gate'", MS_EINVAL, "unknown op 'gate'");
    ms_close(other.interp);
    ms_close(h.interp);
}
