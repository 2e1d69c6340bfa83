/* The placement rule of a host's op, such as "...i, i -> ...i". The dimensions under "..." have the labels from 1, from
 * their end, and the letters those that follow. */
#include "bindings/embed/op.h"

#include "ops/common.h"

#include <ctype.h>

typedef struct parser {
    const char *at;
    char letters[MS_MAX_LABELS - MS_SPARE_LABEL + 1]; /* those of the inputs */
    bool leading;                                     /* whether an input has "..." */
} parser;

static bool take(parser *p, const char *word) {
    p->at += strspn(p->at, " ");
    if (strncmp(p->at, word, strlen(word)) != 0)
        return false;
    p->at += strlen(word);
    return true;
}

static ms_status parse_pattern(parser *p, bool is_output, ms_pattern *out, ms_error *err) {
    out->leading = take(p, "...");
    if (out->leading && is_output && !p->leading)
        return ms_fail(err, MS_EINVAL, "an output has '...', but no input does");
    p->leading |= out->leading;
    for (; take(p, ""), isalpha((unsigned char)*p->at) || *p->at == '_'; p->at++) {
        char letter = *p->at;
        size_t index = strcspn(p->letters, (char[]){letter, 0});
        if (out->count == MS_MAX_DIMS || (letter != '_' && index == sizeof p->letters - 1))
            return ms_fail(err, MS_EINVAL, "it has more than %d letters", MS_MAX_DIMS);
        int8_t label = (int8_t)(letter == '_' ? 0 : MS_SPARE_LABEL + index);
        if (label && is_output && !p->letters[index])
            return ms_fail(err, MS_EINVAL, "'%c' is in no input; write '_' for it", letter);
        if (label && memchr(out->labels, label, (size_t)out->count))
            return ms_fail(err, MS_EINVAL, "an operand has '%c' twice; write '_' for both", letter);
        if (label)
            p->letters[index] = letter;
        out->labels[out->count++] = label;
    }
    return MS_OK;
}

ms_status ms_parse_rule(ms_host_op *op, ms_error *err) {
    parser p = {.at = op->given.placement};
    bool fits = true;
    for (int i = 0; i < op->n_in + op->n_out && fits; i++) {
        fits = i == 0 || take(&p, i == op->n_in ? "->" : ",");
        if (fits && parse_pattern(&p, i >= op->n_in, &op->patterns[i], err) != MS_OK)
            return ms_wrap(err, "placement '%s'", op->given.placement);
    }
    if (!fits || *p.at)
        return ms_fail(err, MS_EINVAL,
                       "placement '%s' must describe %d input(s), then '->' and %d output(s), as in '...i, i -> ...i'",
                       op->given.placement, op->n_in, op->n_out);
    return MS_OK;
}

static int8_t label_of(const ms_pattern *pattern, const ms_desc *x, int d) {
    int leading = x->ndim - pattern->count;
    return (int8_t)(d < leading ? leading - d : pattern->labels[d - leading]);
}

/* The size of each label: that of the inputs' dimensions, where a 1 under "..." stretches. -1 if no input has it. */
static void measure(const ms_host_op *op, const ms_desc *const *in, int64_t sizes[MS_MAX_LABELS]) {
    for (int label = 0; label < MS_MAX_LABELS; label++)
        sizes[label] = -1;
    for (int i = 0; i < op->n_in; i++)
        for (int d = 0; d < in[i]->ndim; d++) {
            int64_t *size = &sizes[label_of(&op->patterns[i], in[i], d)];
            *size = *size == -1 || *size == 1 ? in[i]->dims[d] : *size;
        }
}

ms_status ms_check_rule(const ms_host_op *op, const ms_desc *const *in, const ms_desc *out, ms_error *err) {
    int64_t sizes[MS_MAX_LABELS];
    for (int pass = 0; pass < 2; pass++) /* the numbers of dimensions, and then their sizes */
        for (int i = 0; i < op->n_in + op->n_out; i++) {
            bool is_input = i < op->n_in;
            const ms_desc *x = is_input ? in[i] : &out[i - op->n_in];
            const ms_pattern *pattern = &op->patterns[i];
            bool fits = pattern->leading ? x->ndim >= pattern->count : x->ndim == pattern->count;
            if (pass == 1 && i == 0)
                measure(op, in, sizes);
            for (int d = 0; pass == 1 && d < x->ndim; d++) {
                int8_t label = label_of(pattern, x, d);
                fits &= !label || x->dims[d] == sizes[label] || (is_input && label < MS_SPARE_LABEL && x->dims[d] == 1);
            }
            if (!fits)
                return ms_fail(err, MS_ESHAPE, "%s is %s, which does not fit the op's rule '%s'%s%s",
                               is_input ? op->given.inputs[i] : op->given.outputs[i - op->n_in], ms_shape_str(x).text,
                               op->given.placement, i ? " when the first input is " : "",
                               i ? ms_shape_str(in[0]).text : "");
        }
    return MS_OK;
}

static void label(const ms_pattern *pattern, const ms_value *x, const int64_t *sizes, ms_labels out) {
    for (int d = 0; x && d < x->desc.ndim; d++) {
        int8_t name = label_of(pattern, &x->desc, d);
        out[d] = (int8_t)(x->desc.dims[d] == sizes[name] ? name : 0);
    }
}

/* A gradient has the labels of what it is the gradient of, so that of a broadcast input comes out as a partial sum. */
void ms_place_host_op(ms_rule *r) {
    const ms_op *call = r->op;
    const ms_host_op *op = ms_host_op_of(call->def);
    const ms_pattern *inputs = op->patterns, *outputs = op->patterns + op->n_in;
    bool backward = ms_is_backward(call->def);
    const ms_desc *in[MS_OP_OPERANDS];
    int64_t sizes[MS_MAX_LABELS];
    for (int i = 0; i < op->n_in; i++)
        in[i] = &call->in[i]->desc;
    measure(op, in, sizes);
    for (int i = 0; i < call->n_in; i++)
        label(i < op->n_in ? &inputs[i] : &outputs[(i - op->n_in) % op->n_out], call->in[i], sizes, r->in[i]);
    for (int i = 0; i < call->n_out; i++)
        label(backward ? &inputs[i] : &outputs[i], call->out[i], sizes, r->out[i]);
    if (backward)
        r->additive = (MS_BIT(op->n_out) - 1) << op->n_in;
}
