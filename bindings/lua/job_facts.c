/* What a compiled program says of itself: for listings, profiles and plans. */
#include "bindings/lua/graph.h"
#include "bindings/lua/job.h"
#include "vm/graph/edit.h"
#include "vm/graph/routing.h"

static void append_integer(lua_State *L, size_t value) {
    lua_pushinteger(L, (lua_Integer)value);
    ms_lua_append(L);
}

static void set_pipeline_sizes(lua_State *L, const ms_lowered *lowered, const ms_memory_map *memory) {
    int stages = lowered->pipeline ? lowered->pipeline->n_stages : 0;
    lua_createtable(L, stages, 0);
    for (int stage = 0; stage < stages; stage++)
        append_integer(L, memory->frames[stage].bytes);
    lua_setfield(L, -2, "frame_bytes");
    lua_createtable(L, ms_crossing(stages, false), 0);
    for (int i = 0; i < ms_crossing(stages, false); i++)
        append_integer(L, lowered->box_bytes[i]);
    lua_setfield(L, -2, "box_bytes");
}

static void set_extra_sizes(lua_State *L, const ms_program *p) {
    size_t workspace = 0, constants = 0;
    for (int at = 0; at < p->n_ops; at++) {
        size_t own = p->ops[at]->def->workspace ? ms_aligned(p->ops[at]->def->workspace(p->ops[at])) : 0;
        workspace = own > workspace ? own : workspace;
    }
    for (int i = 0; i < p->n_constants; i++) {
        int first = 0;
        while (p->constants[first] != p->constants[i])
            first++;
        constants += first == i ? ms_desc_bytes(&p->constants[i]->desc) : 0;
    }
    ms_lua_set_integer(L, "workspace_bytes", (int64_t)workspace);
    ms_lua_set_integer(L, "constant_bytes", (int64_t)constants);
}

static void set_fp8_tensors(lua_State *L, const ms_fp8_tensors *tensors) {
    if (!tensors->history)
        return;
    lua_createtable(L, 0, 2);
    ms_lua_set_string(L, "history", tensors->history->name);
    ms_lua_set_strings(L, "names", tensors->names, tensors->count);
    lua_setfield(L, -2, "fp8");
}

/* job:summary(): ms.JobSummary */
int ms_lua_job_summary(lua_State *L) {
    const ms_job *job = ms_lua_check_job(L, 1);
    const ms_lowered *lowered = ms_job_lowered(job);
    lua_newtable(L);
    ms_lua_set_integer(L, "microbatches", lowered->microbatches);
    ms_lua_set_integer(L, "rows", lowered->rows);
    ms_lua_set_integer(L, "micro_rows", lowered->micro_rows);
    ms_lua_set_integer(L, "arena_bytes", (int64_t)ms_job_memory(job)->bytes);
    ms_lua_set_boolean(L, "sums_copies", lowered->left_partial != 0);
    set_pipeline_sizes(L, lowered, ms_job_memory(job));
    set_extra_sizes(L, lowered->program);
    set_fp8_tensors(L, &lowered->fp8);
    ms_lua_set_strings(L, "warnings", lowered->warnings, lowered->n_warnings);
    return 1;
}

/* A collective that is only started has `starts`. Its wait has that one's place in the list, as `waits_for`. */
static void set_overlap(lua_State *L, const ms_program *program, int at) {
    const ms_op *op = program->ops[at];
    if (op->wait)
        ms_lua_set_boolean(L, "starts", true);
    if (!op->start)
        return;
    while (program->ops[at] != op->start)
        at--;
    ms_lua_set_integer(L, "waits_for", at + 1);
}

/* job:program(): the ops that this rank runs, and their listing. */
int ms_lua_job_program(lua_State *L) {
    const ms_program *program = ms_job_lowered(ms_lua_check_job(L, 1))->program;
    lua_createtable(L, program->n_ops, 0);
    for (int i = 0; i < program->n_ops; i++) {
        ms_lua_push_op(L, program->ops[i]);
        set_overlap(L, program, i);
        lua_rawseti(L, -2, i + 1);
    }
    ms_lua_push_listing(L, program);
    return 2;
}

/* The bytes of those that grow with the microbatch. */
static int64_t batched_bytes(ms_value *const *values, int count) {
    double bytes = 0;
    for (int i = 0; i < count; i++)
        bytes += values[i] && values[i]->batch_dim >= 0 ? ms_expected_bytes(values[i]) : 0;
    return (int64_t)bytes;
}

static void set_traffic(lua_State *L, const ms_op *op) {
    const ms_value *whole = ms_op_is(op, "all_gather") || !op->n_in ? (op->n_out ? op->out[0] : NULL) : op->in[0];
    ms_lua_set_integer(L, "ring_id", ms_op_attr(op, "ring_id")->i);
    ms_lua_set_integer(L, "payload", (int64_t)ms_expected_bytes(whole));
    for (int axis = 0; axis < MS_MAX_AXES && op->n_in && op->n_out; axis++)
        if (op->in[0]->placement[axis].folded != op->out[0]->placement[axis].folded)
            ms_lua_set_boolean(L, "folds", true);
}

/* job:costs(): an ms.OpCost for each op that this rank runs. */
int ms_lua_job_costs(lua_State *L) {
    const ms_job *job = ms_lua_check_job(L, 1);
    const ms_program *program = ms_job_lowered(job)->program;
    lua_createtable(L, program->n_ops, 0);
    for (int i = 0; i < program->n_ops; i++) {
        const ms_op *op = program->ops[i];
        ms_cost cost = op->start ? (ms_cost){0} : ms_op_cost(op);
        lua_createtable(L, 0, 16);
        ms_lua_set_string(L, "type", op->def->name);
        ms_lua_set_string(L, "origin", op->source.origin);
        ms_lua_set_string(L, "scope", op->source.scope);
        ms_lua_set_boolean(L, "backward", op->source.role & MS_BACKWARD);
        ms_lua_set_integer(L, "layer", op->source.layer);
        ms_lua_set_integer(L, "part", op->phase == MS_BEFORE ? -1 : op->phase == MS_AFTER ? -2 : op->segment);
        ms_lua_set_number(L, "flops", cost.flops);
        ms_lua_set_integer(L, "bytes", (int64_t)cost.bytes);
        ms_lua_set_integer(L, "batched_bytes",
                           op->start ? 0 : batched_bytes(op->in, op->n_in) + batched_bytes(op->out, op->n_out));
        ms_lua_set_integer(L, "in_use", (int64_t)ms_job_memory(job)->in_use[i]);
        if (op->def->flops && op->n_in)
            ms_lua_set_string(L, "dtype", ms_dtype_name(op->in[op->n_in > 1 && op->in[1]]->desc.dtype));
        ms_lua_set_attention(L, job, i);
        if (op->def->flags & MS_OP_COMMUNICATES)
            set_traffic(L, op);
        set_overlap(L, program, i);
        lua_rawseti(L, -2, i + 1);
    }
    return 1;
}
