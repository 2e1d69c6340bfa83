/* What decides the path that a GPU takes for an attention op, for a plan. */
#include "bindings/lua/graph.h"
#include "bindings/lua/job.h"
#include "kernels/formulas/attention_paths.h"
#include "vm/run/proofs.h"

enum { FIRST_GENERATION = 8, LAST_GENERATION = 12 };

typedef struct listener {
    ms_device base;
    int calls;
    ms_attention_args args; /* of the call with the most keys */
    double pairs;           /* of a query and a key, that lie under the diagonal, in all calls and heads */
} listener;

static ms_status hear(ms_device *device, const ms_attention_args *a, ms_error *err) {
    (void)err;
    listener *l = (listener *)device;
    if (l->calls++ == 0 || a->k_length > l->args.k_length)
        l->args = *a;
    double keys = (double)a->k_length - (a->causal ? (double)(a->q_length - 1) / 2 : 0);
    l->pairs += keys * (double)a->q_length * (double)(a->batch * a->heads);
    return MS_OK;
}

static void set_cudnn_forms(lua_State *L, const ms_attention_args *a, bool backward) {
    static const char *const names[] = {
        [MS_CUDNN_DENSE] = "dense", [MS_CUDNN_PADDED] = "padded", [MS_CUDNN_PACKED] = "packed"};
    lua_newtable(L);
    for (int generation = FIRST_GENERATION; generation <= LAST_GENERATION; generation++) {
        lua_pushstring(L, names[ms_cudnn_form_of(a, backward, 10 * generation)]); /* nil for none */
        lua_rawseti(L, -2, generation);
    }
    lua_setfield(L, -2, "cudnn");
}

void ms_lua_set_attention(lua_State *L, const ms_job *job, int at) {
    static const ms_kernels kernels = {.attention = hear, .attention_grad = hear};
    listener l = {0};
    ms_error err;
    ms_lua_try(L, ms_survey(job, at, &l.base, &kernels, &err), &err);
    if (l.calls == 0)
        return;
    const ms_attention_args *a = &l.args;
    lua_newtable(L);
    ms_lua_set_boolean(L, "backward", a->dy != NULL);
    ms_lua_set_integer(L, "rows", a->batch);
    ms_lua_set_integer(L, "queries", a->q_length);
    ms_lua_set_integer(L, "keys", a->k_length);
    ms_lua_set_integer(L, "queries_before", a->queries_before);
    ms_lua_set_number(L, "pairs", l.pairs);
    ms_lua_set_integer(L, "heads", a->heads);
    ms_lua_set_integer(L, "kv_heads", a->kv_heads);
    ms_lua_set_integer(L, "head_size", a->head_size);
    ms_lua_set_integer(L, "q_pitch", a->q_pitch);
    ms_lua_set_integer(L, "kv_pitch", a->kv_pitch);
    ms_lua_set_boolean(L, "causal", a->causal);
    ms_lua_set_boolean(L, "has_starts", a->key_start.data != NULL);
    ms_lua_set_boolean(L, "fits_tiles", ms_fits_tiles(a));
    set_cudnn_forms(L, a, a->dy != NULL);
    lua_setfield(L, -2, "attention");
}
