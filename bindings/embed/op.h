/* A host's op, as the engine's definitions of it and of its gradient. */
#ifndef MS_EMBED_OP_H
#define MS_EMBED_OP_H

#include "bindings/embed/interp.h"

/* One operand's part of a placement rule: "...ij" has `leading` set, and two labels. */
typedef struct ms_pattern {
    bool leading;
    int count;
    ms_labels labels;
} ms_pattern;

typedef struct ms_host_op ms_host_op;

typedef struct ms_host_def {
    ms_op_def def;
    const ms_host_op *op;
} ms_host_def;

/* The gradient op reads the inputs, the outputs' gradients and, if it asks for them, the outputs, in that order. It
 * writes the inputs' gradients. */
struct ms_host_op {
    ms_host_def forward, backward;
    ms_custom_op given; /* its strings are our own */
    int n_in, n_out, n_attrs;
    ms_attr_def attrs[MS_OP_OPERANDS + 1];
    ms_pattern patterns[2 * MS_OP_OPERANDS]; /* the inputs', then the outputs' */
    ms_custom_ops *home;
};

static inline const ms_host_op *ms_host_op_of(const ms_op_def *def) {
    return ((const ms_host_def *)def)->op;
}

static inline bool ms_is_backward(const ms_op_def *def) {
    return def == &ms_host_op_of(def)->backward.def;
}

/* op_rule.c */
ms_status ms_parse_rule(ms_host_op *op, ms_error *err);
ms_status ms_check_rule(const ms_host_op *op, const ms_desc *const *in, const ms_desc *out, ms_error *err);
void ms_place_host_op(ms_rule *r);

/* op_launch.c */
ms_status ms_infer_host_op(const ms_op_def *def, ms_infer *c, ms_error *err);
size_t ms_host_op_workspace(const ms_op *call);
ms_status ms_launch_host_op(const ms_launch *c, ms_error *err);
ms_status ms_explain_host_op(const ms_op *op, ms_error *err);

#endif
