/* Finds the linear layers of a logical program, and numbers and names the tensors that their products read. */
#include "vm/passes/fp8.h"

#include <stdio.h>
#include <string.h>

typedef struct trait {
    bool is_data;         /* it depends on the batch or, without one, on a feed */
    bool is_spared;       /* it depends on a stored variable that the request leaves out */
    bool feeds_a_layer;   /* a linear layer's input depends on it */
    const ms_var *weight; /* the first other stored variable that it depends on */
    int tensor;           /* its number, once it has one; no operand's is 0 */
} trait;

typedef struct marker {
    ms_lowering *l;
    const ms_fp8_request *request;
    trait *traits; /* by value id */
    int *uses;     /* by variable id: the layers so far that are named after it */
} marker;

static trait *trait_of(const marker *m, const ms_value *value) {
    return &m->traits[value->id];
}

static void trace_sources(const marker *m) {
    const ms_program *p = m->l->b.program;
    for (int i = 0; i < p->n_vars; i++) {
        const ms_var *var = p->vars[i];
        bool is_data = var->batched || (!var->persistable && m->l->batch_rows == 0);
        if (var->initial)
            *trait_of(m, var->initial) = (trait){.is_data = is_data, .is_spared = var->persistable && !is_data};
    }
    for (int i = 0; i < m->request->n_weights; i++) {
        const ms_var *var = p->vars[m->request->weights[i]->id];
        if (var->initial)
            *trait_of(m, var->initial) = (trait){.weight = var};
    }
    for (int at = 0; at < p->n_ops; at++) {
        const ms_op *op = p->ops[at];
        trait all = {0};
        for (int i = 0; i < op->n_in; i++) {
            trait in = op->in[i] ? *trait_of(m, op->in[i]) : (trait){0};
            all.is_data |= in.is_data;
            all.is_spared |= in.is_spared;
            all.weight = all.weight ? all.weight : in.weight;
        }
        for (int i = 0; i < op->n_out; i++)
            *trait_of(m, op->out[i]) = all;
    }
}

/* The gradient of a product of anything else is a sum over the batch, whose terms cannot be cast one by one. */
static bool is_layer(const marker *m, const ms_op *op) {
    if (!op->def->as_linear || op->in[1]->desc.ndim != 2 || ms_op_attr(op, "transpose_x")->i)
        return false;
    const trait *x = trait_of(m, op->in[0]), *y = trait_of(m, op->in[1]);
    return x->is_data && !y->is_data && (y->weight || y->is_spared);
}

static void trace_readers(const marker *m) {
    const ms_program *p = m->l->b.program;
    for (int at = p->n_ops - 1; at >= 0; at--) {
        const ms_op *op = p->ops[at];
        bool feeds = is_layer(m, op);
        for (int i = 0; i < op->n_out; i++)
            feeds |= trait_of(m, op->out[i])->feeds_a_layer;
        for (int i = 0; i < op->n_in && feeds; i++)
            if (op->in[i])
                trait_of(m, op->in[i])->feeds_a_layer = true;
    }
}

static bool is_chosen(const marker *m, const ms_op *op) {
    return is_layer(m, op) && trait_of(m, op->out[0])->feeds_a_layer && !trait_of(m, op->in[1])->is_spared &&
           op->out[0]->desc.dtype == m->request->dtype;
}

/* As "block1.mlp.up.weight#1 input", where the number counts the weight's layers. */
static int name_tensor(const marker *m, int tensor, const ms_var *weight, const char *role) {
    size_t size = strlen(weight->name) + strlen(role) + sizeof "#2147483647 ";
    char *name = ms_builder_alloc(&m->l->b, size);
    if (name)
        snprintf(name, size, "%s#%d %s", weight->name, m->uses[weight->id], role);
    m->l->out->fp8.names[tensor] = name;
    return tensor;
}

/* Layers that share an operand share its scale, and so its cast. */
static int tensor_of(const marker *m, const ms_value *operand, const ms_var *weight, const char *role) {
    trait *t = trait_of(m, operand);
    if (!t->tensor)
        t->tensor = name_tensor(m, m->l->out->fp8.count++, weight, role);
    return t->tensor;
}

static void mark(const marker *m, ms_op *op, int layer) {
    const ms_var *weight = trait_of(m, op->in[1])->weight;
    m->uses[weight->id]++;
    int x = tensor_of(m, op->in[0], weight, "input"), y = tensor_of(m, op->in[1], weight, "weight");
    const ms_attr *attrs =
        MS_ATTRS(MS_INT("transpose_y", ms_op_attr(op, "transpose_y")->i), MS_INT("x_tensor", x), MS_INT("y_tensor", y),
                 MS_INT("out_tensor", name_tensor(m, layer, weight, "gradient")));
    ms_change_op(&m->l->b, op, op->def->as_linear->name, attrs);
}

void ms_pass_mark_linears(ms_lowering *l, const ms_fp8_request *request) {
    enum { TENSORS_PER_LAYER = 3 };
    const ms_program *p = l->b.program;
    const marker m = {l, request, MS_BUILD_NEW(&l->b, trait, p->n_values), MS_BUILD_NEW(&l->b, int, p->n_vars)};
    if (!m.traits || !m.uses)
        return;
    trace_sources(&m);
    trace_readers(&m);
    int layers = 0;
    for (int at = 0; at < p->n_ops; at++)
        layers += is_chosen(&m, p->ops[at]);
    l->out->fp8 = (ms_fp8_tensors){
        .names = MS_BUILD_NEW(&l->b, const char *, TENSORS_PER_LAYER *layers), .count = layers, .gradients = layers};
    for (int at = 0, layer = 0; at < p->n_ops && l->b.status == MS_OK; at++)
        if (is_chosen(&m, p->ops[at]))
            mark(&m, p->ops[at], layer++);
}
