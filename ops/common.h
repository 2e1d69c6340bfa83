/* What the op files share: checks for shape rules, labels for placement rules, pieces of gradients and of launches. */
#ifndef MS_OPS_COMMON_H
#define MS_OPS_COMMON_H

#include "vm/graph/builder.h"

/* The attributes that ms_random_key_of reads. */
/* clang-format off */
#define MS_STREAM_ATTRS {.name = "name", .type = MS_ATTR_STRING}, {.name = "seed", .type = MS_ATTR_INT}
/* clang-format on */

/* Shape rules. `slot` names the input in the message. */
ms_status ms_need_float(const char *slot, const ms_desc *x, ms_error *err);
ms_status ms_need_ids(const char *slot, const ms_desc *x, ms_error *err); /* int64 or int32 */
ms_status ms_need_ndim(const char *slot, const ms_desc *x, int least, const char *form, ms_error *err);
ms_status ms_need_dtype_of(const char *slot, const ms_desc *x, const char *other, const ms_desc *y, ms_error *err);
ms_status ms_need_desc(const char *slot, const ms_desc *x, const ms_desc *expected, ms_error *err);
ms_status ms_need_axes(const ms_attr *axes, const ms_desc *x, ms_error *err); /* of x, each once */
ms_status ms_need_rate(const ms_attr *rate, ms_error *err);                   /* 0 <= rate < 1 */

ms_status ms_infer_same(const ms_op_def *def, ms_infer *c, ms_error *err);  /* output 0 is like input 0 */
ms_status ms_infer_never(const ms_op_def *def, ms_infer *c, ms_error *err); /* for an op that a pass puts together */

/* Sets the dimensions of *out from a list attribute, as they are written. */
ms_status ms_read_shape(const ms_attr *shape, ms_desc *out, ms_error *err);

/* The dtype that holds values of both. A scalar does not widen a tensor of its own kind. */
ms_dtype ms_promote(const ms_desc *x, const ms_desc *y);

/* x without its last dimension. */
static inline ms_desc ms_rows_of(const ms_desc *x, ms_dtype dtype) {
    ms_desc rows = *x;
    rows.dtype = dtype;
    rows.dims[--rows.ndim] = 0;
    return rows;
}

static inline int64_t ms_last_dim(const ms_desc *x) {
    return x->dims[x->ndim - 1];
}

/* For an op whose first attribute is an axis of input 0: that dimension. */
static inline int ms_op_axis(const ms_op *op) {
    return ms_axis_of(op->attrs[0].i, &op->in[0]->desc);
}

/* Placement rules. Dimension d usually has label d + 1, which leaves those from MS_SPARE_LABEL on. */
enum { MS_SPARE_LABEL = MS_MAX_DIMS + 1 };
void ms_label_leading(ms_labels labels, int count);
void ms_place_leading(ms_rule *r, int count); /* the first `count` dimensions of all inputs and outputs go together */
void ms_place_except(ms_rule *r, int axis);   /* likewise all of them but one; `axis` may be negative */
void ms_place_elementwise(ms_rule *r);        /* inputs broadcast to output 0 */
void ms_place_linear(ms_rule *r);             /* element-wise, and linear in input 0 */
void ms_mark_product(ms_rule *r, int input, int factor);   /* linear in `input`, which `factor` multiplies */
void ms_mark_quotient(ms_rule *r, int input, int divisor); /* likewise */

/* Gradients and expansions. Like ms_emit, these take and give NULL once the builder has failed. */
ms_value *ms_apply(ms_builder *b, const char *type, ms_value *x);
ms_value *ms_apply2(ms_builder *b, const char *type, ms_value *x, ms_value *y);
ms_value *ms_emit_scalar(ms_builder *b, ms_dtype dtype, double value);
ms_value *ms_emit_scale(ms_builder *b, ms_value *x, double scale);
ms_value *ms_emit_where(ms_builder *b, ms_value *condition, ms_value *x, ms_value *y);
ms_value *ms_emit_masked(ms_builder *b, ms_value *condition, ms_value *x);       /* x where it holds, else 0 */
ms_value *ms_emit_reshape(ms_builder *b, ms_value *x, const ms_desc *shape);     /* x itself if it has that shape */
ms_value *ms_emit_column(ms_builder *b, ms_value *x, const ms_desc *rows);       /* as rows' shape, but ending in 1 */
ms_value *ms_emit_sum_to(ms_builder *b, ms_value *x, const ms_desc *shape);      /* undoes a broadcast from `shape` */
ms_value *ms_emit_along(ms_builder *b, const char *type, ms_value *x, int axis); /* a reduction that keeps its axis */

void ms_grad_identity(ms_grad *g);

/* Whether only output 0 has a gradient. Otherwise fails the builder: the other outputs are by-products. */
bool ms_only_first_flows(ms_grad *g);

/* Launches. */
static inline int64_t ms_gap_of(const ms_arg *x) {
    return x->pitch && x->desc.ndim ? x->pitch - ms_last_dim(&x->desc) : 0;
}

ms_strided ms_strided_from(const ms_arg *x, int axis, int64_t position); /* x from there on */
ms_map_args ms_map_into(ms_function fn, const ms_arg *out);              /* the inputs and parameters are left to set */
ms_strided ms_broadcast_of(const ms_arg *x, const ms_desc *to);          /* with its pitch */
ms_status ms_copy_strided(const ms_launch *c, const ms_desc *shape, ms_strided to, ms_strided from, ms_error *err);

/* Kernels read int64 ids, so int32 ones are widened into a workspace of ms_ids_workspace bytes. */
size_t ms_ids_workspace(const ms_value *ids);
ms_status ms_wide_ids(const ms_launch *c, const ms_arg *ids, const int64_t **out, ms_error *err);
/* Raises the op's fault for an id outside [0, limit). */
ms_status ms_check_ids(const ms_launch *c, const int64_t *ids, int64_t count, int64_t limit, ms_error *err);

#endif
