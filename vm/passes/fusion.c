#include "vm/passes/fusion.h"

#include <string.h>

enum { NEAR = 48 }; /* places in the list: about those of an attention layer's backward pass */

void *ms_fusion_alloc(ms_fusion *f, size_t bytes) {
    void *memory = f->o.l->b.status == MS_OK ? ms_pool_alloc(&f->pool, bytes) : NULL;
    if (!memory)
        ms_builder_fail(&f->o.l->b, MS_ENOMEM, "out of memory");
    return memory;
}

bool ms_begin_fusion(ms_lowering *l, ms_fusion *f) {
    *f = (ms_fusion){.o.l = l, .last_barrier = -1};
    f->gradient = MS_FUSION_NEW(f, ms_port *, l->b.program->n_values);
    if (!f->gradient || !ms_open_order(l, &f->o)) {
        ms_pool_free(&f->pool);
        return false;
    }
    for (int i = 0; i < l->out->n_ports; i++)
        if (l->out->ports[i].kind == MS_PORT_GRADIENT)
            f->gradient[l->out->ports[i].value->id] = &l->out->ports[i];
    return true;
}

void ms_end_fusion(ms_fusion *f) {
    ms_push_ops(&f->o, 0, f->o.ops.count);
    ms_pool_free(&f->pool);
}

bool ms_are_neighbours(const ms_fusion *f, int first, int second) {
    const ms_op *a = f->o.ops.at[first], *b = f->o.ops.at[second];
    return second - first <= NEAR && first > f->last_barrier && ms_run_together(a, b) &&
           a->source.layer == b->source.layer && !((a->source.role ^ b->source.role) & MS_BACKWARD);
}

ms_op *ms_new_fused_op(ms_fusion *f, const ms_op_def *def, int n_in, int n_out, const ms_op *like) {
    ms_builder *b = &f->o.l->b;
    ms_op *op = MS_BUILD_NEW(b, ms_op, 1);
    ms_value **slots = MS_BUILD_NEW(b, ms_value *, n_in + n_out);
    if (!op || !slots)
        return NULL;
    *op = (ms_op){.def = def,
                  .in = slots,
                  .out = slots + n_in,
                  .n_in = n_in,
                  .n_out = n_out,
                  .attrs = like->attrs,
                  .source = like->source,
                  .phase = like->phase,
                  .segment = like->segment};
    return op;
}

bool ms_same_extents(const ms_value *a, const ms_value *b) {
    if (a->desc.ndim != b->desc.ndim || a->batch_dim != b->batch_dim || a->tally != b->tally ||
        memcmp(a->whole, b->whole, (size_t)a->desc.ndim * sizeof *a->whole) != 0)
        return false;
    for (int axis = 0; axis < MS_MAX_AXES; axis++) {
        ms_placement p = a->placement[axis], q = b->placement[axis];
        if ((p.kind == MS_SPLIT || q.kind == MS_SPLIT) && !ms_same_placement(p, q))
            return false;
    }
    return true;
}
