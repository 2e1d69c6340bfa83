/* Differentiation outside a Trainer's step: for scripts, models and the gradients of fused ops. */
#ifndef MS_BACKWARD_H
#define MS_BACKWARD_H

#include "vm/graph/builder.h"

/* Appends the gradient of `y`, which has one element. gradients[i] is the variable "<name>@GRAD" of wrt[i], or NULL if
 * that does not reach `y`. No gradient passes through `frozen`.
 *
 * Without a `caller` this is Paddle's append_backward. With one it is for a model: the gradients are more of its
 * forward ops, in the layer that `caller` names, so that a loss may depend on them. A variable in `wrt` is then
 * differentiated even if it stops other gradients. */
ms_status ms_append_gradients(ms_program *p, ms_var *y, ms_var *const *wrt, int n_wrt, ms_var *const *frozen,
                              int n_frozen, const ms_source *caller, ms_var **gradients, ms_error *err);

/* reaches[i]: whether a gradient flows from `loss` to wrt[i]. */
ms_status ms_reaches_loss(ms_program *p, ms_var *loss, ms_var *const *wrt, int n_wrt, bool *reaches, ms_error *err);

/* Emits plain ops that give the outputs of `op`, as ms_op_def's `expand` does. */
typedef bool (*ms_composer)(ms_builder *b, const ms_op *op, ms_value *const *in, ms_value **out);

/* The gradient of a fused op, as that of the plain ops which it stands for. */
void ms_grad_as_composed(ms_grad *g, ms_composer compose);

#endif
