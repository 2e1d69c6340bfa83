#include "vm/passes/pipeline.h"

int ms_frame_count(const ms_pipeline *pipeline, int stage) {
    int count = 1;
    for (const ms_action *a = pipeline->actions; a < pipeline->actions + pipeline->n_actions; a++)
        if (a->stage == stage && a->frame >= count)
            count = a->frame + 1;
    return count;
}

int ms_box_count(const ms_pipeline *pipeline) {
    int count = 0;
    for (const ms_action *a = pipeline->actions; a < pipeline->actions + pipeline->n_actions; a++) {
        count = a->inbox >= count ? a->inbox + 1 : count;
        count = a->outbox >= count ? a->outbox + 1 : count;
    }
    return count;
}

void ms_layer_flops(const ms_program *p, double *flops, int count) {
    for (int at = 0; at < p->n_ops; at++)
        if (p->ops[at]->source.layer < count)
            flops[p->ops[at]->source.layer] += ms_op_cost(p->ops[at]).flops;
}

static bool reads_batch(const ms_op *op, const bool *batched) {
    for (int i = 0; i < op->n_in; i++)
        if (op->in[i] && batched[op->in[i]->id])
            return true;
    return false;
}

/* An op on the batch runs on its own stage. Any other is also repeated wherever its result is read. */
static void spread_needs(const ms_program *p, const ms_pipeline *pipeline, bool *batched, bool *needs) {
    size_t stages = (size_t)pipeline->n_stages;
    for (int i = 0; i < p->n_vars; i++)
        if (p->vars[i]->batched && p->vars[i]->initial)
            batched[p->vars[i]->initial->id] = true;
    for (int at = 0; at < p->n_ops; at++)
        for (int i = 0; i < p->ops[at]->n_out; i++)
            batched[p->ops[at]->out[i]->id] = reads_batch(p->ops[at], batched);
    for (int at = p->n_ops - 1; at >= 0; at--) {
        const ms_op *op = p->ops[at];
        for (int i = 0; i < op->n_in; i++) {
            if (!op->in[i] || batched[op->in[i]->id])
                continue;
            bool *need = &needs[(size_t)op->in[i]->id * stages];
            need[ms_stage_of_layer(pipeline, op->source.layer)] = true;
            for (int o = 0; o < op->n_out && !batched[op->out[o]->id]; o++)
                for (size_t s = 0; s < stages; s++)
                    need[s] |= needs[(size_t)op->out[o]->id * stages + s];
        }
    }
}

ms_status ms_find_holders(const ms_program *p, const ms_pipeline *pipeline, bool *holds, ms_error *err) {
    size_t stages = (size_t)pipeline->n_stages;
    ms_pool pool = {0};
    bool *batched = MS_NEW(&pool, bool, p->n_values), *needs = MS_NEW(&pool, bool, (size_t)p->n_values *stages);
    if (batched && needs) {
        spread_needs(p, pipeline, batched, needs);
        for (int i = 0; i < p->n_vars; i++)
            for (size_t s = 0; p->vars[i]->persistable && p->vars[i]->initial && s < stages; s++)
                holds[(size_t)i * stages + s] = needs[(size_t)p->vars[i]->initial->id * stages + s];
    }
    ms_pool_free(&pool);
    return batched && needs ? MS_OK : ms_no_memory(err);
}
