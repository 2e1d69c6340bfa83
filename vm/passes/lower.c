/* Runs the passes, and finds the program's ports: where its values come from and go to. */
#include "vm/passes/fp8.h"
#include "vm/passes/passes.h"

#include <inttypes.h>
#include <string.h>

void ms_add_port(ms_lowering *l, ms_port_kind kind, int index, const ms_var *var, ms_value *value) {
    ms_port port = {.kind = kind, .index = index, .var = var, .value = value};
    if (value && value->producer)
        port.source = value->producer->source;
    if (l->b.status == MS_OK && !MS_PUSH(&l->b.program->pool, l->out->ports, l->out->n_ports, port))
        ms_builder_fail(&l->b, MS_ENOMEM, "out of memory");
}

/* The working copy's variable for one of the request's. */
static ms_var *own(const ms_lowering *l, const ms_var *var) {
    return l->b.program->vars[var->id];
}

static ms_value *value_of(ms_lowering *l, const ms_var *var) {
    ms_value *value = NULL;
    if (l->b.status == MS_OK)
        l->b.status = ms_read_var(l->b.program, own(l, var), &value, l->b.err);
    return value;
}

static void add_results(ms_lowering *l, const ms_request *request) {
    const ms_program *p = l->b.program;
    for (int i = 0; i < request->n_fetches; i++)
        ms_add_port(l, MS_PORT_FETCH, i, own(l, request->fetches[i]), value_of(l, request->fetches[i]));
    if (request->scored)
        ms_add_port(l, MS_PORT_SCORED, 0, own(l, request->scored), value_of(l, request->scored));
    /* Earlier versions go to the scope too in a per-rank program, where ops may look for them. */
    for (int i = 0; !l->layout && i < p->n_values; i++) {
        ms_value *value = p->values[i];
        if (value->producer && value->var && value->var->persistable && value != value->var->current)
            ms_add_port(l, MS_PORT_STORE, 0, value->var, value);
    }
    for (int i = 0; i < p->n_vars && l->b.status == MS_OK; i++)
        if (p->vars[i]->persistable && p->vars[i]->current != p->vars[i]->initial) {
            ms_value *value = p->vars[i]->current;
            if (value->producer->def->flags & MS_OP_VIEW) /* perhaps of a variable that this run also writes */
                value = ms_emit(&l->b, "assign", MS_IN(value), NULL);
            ms_add_port(l, MS_PORT_STORE, 0, p->vars[i], value);
            if (l->b.status == MS_OK)
                l->out->ports[l->out->n_ports - 1].last = true;
        }
}

static void add_gradients(ms_lowering *l, const ms_request *request, ms_value *loss) {
    ms_var **trainable = MS_BUILD_NEW(&l->b, ms_var *, request->n_trainable);
    if (!trainable)
        return;
    for (int i = 0; i < request->n_trainable; i++)
        trainable[i] = own(l, request->trainable[i]);
    ms_value *scale = request->scale_loss ? ms_new_value(l->b.program, &(ms_desc){.dtype = MS_F32}) : NULL;
    if (scale)
        ms_add_port(l, MS_PORT_LOSS_SCALE, 0, NULL, scale);
    else if (request->scale_loss)
        ms_builder_fail(&l->b, MS_ENOMEM, "out of memory");
    ms_pass_backward(l, loss, scale, trainable, request->n_trainable);
}

static void add_feed(ms_lowering *l, int index, const ms_var *var, const int *readers) {
    const ms_desc *desc = var->initial ? &var->initial->desc : NULL;
    if (!var->initial && var->current)
        ms_builder_fail(&l->b, MS_EINVAL, "'%s' is fed, but %s writes it before any op reads it", var->name,
                        ms_title_of(var->current->producer));
    if (!desc || !readers[var->initial->id])
        return;
    if (l->layout && var->batched && (desc->ndim == 0 || desc->dims[0] != l->batch_rows))
        ms_builder_fail(&l->b, MS_ESHAPE,
                        "feed '%s' has shape %s, but the batch has %" PRId64 " rows; mark it with ms.unbatched",
                        var->name, ms_shape_str(desc).text, l->batch_rows);
    ms_add_port(l, MS_PORT_FEED, index, var, var->initial);
}

/* After pruning, so that only what is read has to exist. */
static void add_inputs(ms_lowering *l, const ms_request *request) {
    const ms_program *p = l->b.program;
    const int *readers = ms_count_readers(l);
    bool *fed = MS_BUILD_NEW(&l->b, bool, p->n_vars);
    if (!readers || !fed)
        return;
    for (int i = 0; i < request->n_feeds; i++) {
        fed[request->feeds[i]->id] = true;
        add_feed(l, i, own(l, request->feeds[i]), readers);
    }
    for (int i = 0; i < p->n_vars; i++) {
        const ms_var *var = p->vars[i];
        if (fed[i] || !var->initial || !readers[var->initial->id])
            continue;
        if (!var->persistable)
            ms_builder_fail(&l->b, MS_EINVAL, "variable '%s' is read, but no op writes it; put it in the feed",
                            var->name);
        ms_add_port(l, MS_PORT_LOAD, 0, var, var->initial);
    }
}

/* Only now: until the ops are final, a carry would keep them from being fused or moved. */
static void carry_gradients(const ms_lowered *out) {
    for (int i = 0; i < out->n_ports; i++)
        if (out->ports[i].kind == MS_PORT_GRADIENT)
            out->ports[i].value->carry = MS_CARRY_SUM;
}

static void keep_pipeline(ms_lowering *l, const ms_pipeline *pipeline) {
    ms_pool *pool = &l->b.program->pool;
    ms_pipeline *copy = ms_pool_copy(pool, pipeline, sizeof *copy);
    if (copy) {
        copy->layer_stage = NULL;
        copy->stage_rank = ms_pool_copy(pool, pipeline->stage_rank, (size_t)pipeline->n_stages * sizeof(int));
        copy->actions = ms_pool_copy(pool, pipeline->actions, (size_t)pipeline->n_actions * sizeof(ms_action));
    }
    if (!copy || !copy->stage_rank || !copy->actions)
        ms_builder_fail(&l->b, MS_ENOMEM, "out of memory");
    l->out->pipeline = copy;
    l->out->microbatches = pipeline->microbatches;
    l->microbatched = true;
}

/* Gives each of the batch's axes its ranks' rows, and returns this rank's place among all of theirs. */
static int share_rows(ms_lowering *l) {
    int stride = ms_batch_ranks(l->mesh), start = 0;
    for (ms_axis *axis = l->mesh->axes; axis < l->mesh->axes + l->mesh->count; axis++) {
        int64_t *first_row = axis->kind == MS_AXIS_BATCH ? MS_BUILD_NEW(&l->b, int64_t, axis->size + 1) : NULL;
        if (!first_row)
            continue;
        stride /= axis->size;
        for (int r = 0; r <= axis->size; r++)
            first_row[r] = l->layout->first_row[start + r * stride] - l->layout->first_row[start];
        axis->first_row = first_row;
        start += axis->rank * stride;
    }
    return start;
}

/* Weights or rows then travel between the ranks that share the batch. */
static bool splits_a_variable_by_batch(const ms_program *p) {
    for (int i = 0; i < p->n_vars; i++)
        for (int k = 0; k < p->vars[i]->splits.count; k++)
            for (const ms_axis *axis = p->mesh.axes; axis < p->mesh.axes + p->mesh.count; axis++)
                if (axis->kind == MS_AXIS_BATCH && axis->size > 1 && !strcmp(axis->name, p->vars[i]->splits.at[k].axis))
                    return true;
    return false;
}

/* An axis that finishes its gradients in the program has collectives in every microbatch, even an empty one. */
static bool meets_in_each_microbatch(const ms_mesh *mesh) {
    for (const ms_axis *axis = mesh->axes; axis < mesh->axes + mesh->count; axis++)
        if (axis->kind == MS_AXIS_STORAGE && axis->size > 1)
            return true;
    return false;
}

static void measure_batch(ms_lowering *l) {
    const ms_layout *layout = l->layout;
    ms_lowered *out = l->out;
    out->microbatches = 1;
    if (!layout || !layout->first_row)
        return;
    const int64_t *first = layout->first_row, limit = layout->micro_batch_size;
    int ranks = ms_batch_ranks(l->mesh), own = share_rows(l);
    int64_t most = 0;
    for (int d = 0; d < ranks; d++)
        most = first[d + 1] - first[d] > most ? first[d + 1] - first[d] : most;
    l->batch_rows = first[ranks];
    l->microbatched = limit > 0 && (most > limit || layout->reproducible);
    l->most_rows = limit > 0 && most > limit ? limit : most;
    out->rows = out->micro_rows = first[own + 1] - first[own];
    if (!l->microbatched)
        return;
    int64_t counted = meets_in_each_microbatch(l->mesh) || splits_a_variable_by_batch(l->b.program) ? most : out->rows;
    /* A kernel's padding may follow the size of a full microbatch, even on a rank that has only the short one. */
    out->micro_rows = out->rows > limit || layout->reproducible ? l->most_rows : out->rows;
    out->microbatches = counted > limit ? (int)((counted + limit - 1) / limit) : 1;
}

static void read_layout(ms_lowering *l) {
    l->mesh = &l->b.program->mesh;
    if (l->layout)
        *l->mesh = l->layout->mesh;
    measure_batch(l);
    if (l->layout && l->layout->pipeline)
        keep_pipeline(l, l->layout->pipeline);
}

/* Nothing here depends on which of a pipeline's ranks this is. */
static void run_common_passes(ms_lowering *l, const ms_request *request) {
    ms_value *loss = request->loss && request->n_trainable ? value_of(l, request->loss) : NULL;
    add_results(l, request);
    if (loss && request->fp8)
        ms_pass_mark_linears(l, request->fp8);
    if (loss)
        add_gradients(l, request, loss);
    ms_pass_prune(l, loss); /* gradients follow the placements of the forward values, so those stay for now */
    add_inputs(l, request);
    if (!l->layout || l->b.status != MS_OK)
        return;
    if (ms_is_reproducible(l))
        ms_choose_bin_width(l);
    ms_pass_unscored(l);
    ms_pass_place(l);
    ms_pass_prune(l, NULL);
    ms_pass_widen(l);
    if (ms_is_reproducible(l))
        ms_pass_bin(l);
    if (l->microbatched && l->b.status == MS_OK)
        ms_pass_microbatch(l);
    ms_pass_route(l);
    if (request->recompute || request->gather_again)
        ms_pass_recompute(l, request);
    ms_pass_regather(l);
    ms_pass_prune(l, NULL);
}

static void run_own_passes(ms_lowering *l, const ms_request *request) {
    bool may_round_differently = !ms_is_reproducible(l); /* what can be joined depends on the layout */
    if (l->layout && l->layout->pipeline)
        ms_pass_stage(l);
    if (l->layout)
        ms_pass_localize(l);
    if (l->layout && l->layout->pipeline)
        ms_pass_pack_boxes(l);
    if (l->layout) {
        ms_pass_common(l);
        ms_pass_head(l);
    }
    if (l->layout && may_round_differently)
        ms_pass_with_forward(l);
    if (request->fp8)
        ms_pass_cast_linears(l, request->fp8);
    ms_pass_fuse(l);
    if (may_round_differently)
        ms_pass_join(l);
    ms_pass_chain(l);
    carry_gradients(l->out);
    ms_pass_trim(l);
    if (l->layout)
        ms_pass_overlap(l);
}

/* Gives a clone what the common passes found. Its ports' sources, warnings and names borrow their text from `from`. */
static void copy_findings(ms_lowering *l, const ms_lowered *from) {
    const ms_program *p = l->b.program;
    for (int i = 0; i < from->program->n_values; i++) {
        ms_value *value = p->values[i], found = *from->program->values[i];
        found.producer = value->producer;
        found.var = value->var;
        found.like = found.like ? p->values[found.like->id] : NULL;
        *value = found;
    }
    for (const ms_port *port = from->ports; port < from->ports + from->n_ports; port++) {
        ms_add_port(l, port->kind, port->index, port->var ? own(l, port->var) : NULL, p->values[port->value->id]);
        if (l->b.status == MS_OK) {
            l->out->ports[l->out->n_ports - 1].source = port->source;
            l->out->ports[l->out->n_ports - 1].last = port->last;
        }
    }
    for (int i = 0; i < from->n_warnings; i++)
        if (!MS_PUSH(&l->b.program->pool, l->out->warnings, l->out->n_warnings, from->warnings[i]))
            ms_builder_fail(&l->b, MS_ENOMEM, "out of memory");
    l->out->left_partial = from->left_partial;
    l->out->fp8 = from->fp8;
    l->out->bin_width = from->bin_width;
}

static ms_status lower(ms_program *p, const ms_request *request, bool finish, ms_lowered *out, ms_error *err) {
    ms_lowered lowered = {0};
    MS_TRY(ms_program_clone(request->begun ? request->begun->program : p, false, &lowered.program, err));
    ms_lowering l = {.b = {.program = lowered.program, .err = err},
                     .out = &lowered,
                     .layout = request->layout,
                     .fetch_own_rows = request->fetch_own_rows,
                     .fetch_blocks = &request->fetch_blocks,
                     .logit_bytes = request->logit_bytes,
                     .reduce_dtype = request->reduce_dtype};
    read_layout(&l);
    if (request->begun)
        copy_findings(&l, request->begun);
    else
        run_common_passes(&l, request);
    if (finish && l.b.status == MS_OK)
        run_own_passes(&l, request);
    if (l.b.status != MS_OK) {
        ms_program_free(lowered.program);
        return l.b.status;
    }
    *out = lowered;
    return MS_OK;
}

ms_status ms_lower(ms_program *p, const ms_request *request, ms_lowered *out, ms_error *err) {
    return lower(p, request, true, out, err);
}

ms_status ms_begin_lowering(ms_program *p, const ms_request *request, ms_lowered *out, ms_error *err) {
    return lower(p, request, false, out, err);
}
