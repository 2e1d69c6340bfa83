/* Opens and closes interpreters. */
#include "bindings/embed/interp.h"

#include "bindings/lua/module.h"
#include "kernels/cpu/cpu.h"
#include "ops/registry.h"
#include "vm/ranks/lockstep.h"
#include "vm/ranks/network.h"

#include <stdlib.h>

enum { MAX_THREADS = 1024 };

static const char interp_key = 0, owner_key = 0; /* their addresses are keys in the registry */

const char *ms_version(void) {
    return MS_VERSION;
}

ms_interp *ms_interp_of(lua_State *L) {
    lua_rawgetp(L, LUA_REGISTRYINDEX, &interp_key);
    ms_interp *interp = lua_touserdata(L, -1);
    lua_pop(L, 1);
    return interp;
}

void ms_interp_enter(ms_interp *interp, ms_visit *visit) {
    ms_thread_env_reset(&visit->env);
    interp->turn++;
    visit->outer = interp->host;
    interp->host = &visit->env;
}

void ms_interp_leave(ms_interp *interp, const ms_visit *visit) {
    interp->host = visit->outer;
    ms_thread_env_restore(&visit->env);
}

static void write_text(void *user, ms_channel channel, const char *text, size_t length) {
    ms_interp *interp = user;
    if (interp->options.write) {
        ms_thread_env_swap(interp->host);
        interp->options.write(interp->options.user, channel == MS_NOTICE, text, length);
        ms_thread_env_swap(interp->host);
    } else if (channel == MS_OUTPUT) {
        fwrite(text, 1, length, stdout);
        fflush(stdout);
    }
}

static void *allocate_within_cap(void *user, void *block, size_t old_size, size_t size) {
    ms_ledger *ledger = user;
    size_t held = block ? old_size : 0, growth = size > held ? size - held : 0;
    void *moved = NULL;
    if (!ms_ledger_charge(ledger, growth))
        return NULL;
    if (size == 0)
        free(block);
    else
        moved = realloc(block, size);
    ms_ledger_refund(ledger, moved || size == 0 ? held + growth - size : growth);
    return moved;
}

static void collect_garbage(void *user) {
    lua_gc(((ms_interp *)user)->L, LUA_GCCOLLECT);
}

static void free_interp(ms_interp *interp) {
    ms_tensor_release(interp->ops.staging);
    ms_context_free(interp->ctx);
    ms_pool_free(&interp->ops.pool);
    free(interp);
}

static int l_free_guest(lua_State *L) {
    ms_interp **slot = lua_touserdata(L, 1);
    ms_lua_uninstall(L);
    if (*slot)
        free_interp(*slot);
    return 0;
}

typedef struct opening {
    ms_interp *interp;
    bool given_to_lua;
} opening;

/* Finalizers run newest first, so this one follows those of all our objects. */
static void give_to_lua(lua_State *L, opening *o) {
    ms_interp **slot = lua_newuserdatauv(L, sizeof(ms_interp *), 0);
    *slot = NULL;
    lua_createtable(L, 0, 1);
    lua_pushcfunction(L, l_free_guest);
    lua_setfield(L, -2, "__gc");
    lua_setmetatable(L, -2);
    lua_rawsetp(L, LUA_REGISTRYINDEX, &owner_key);
    *slot = o->interp;
    o->given_to_lua = true;
}

static int install(lua_State *L) {
    opening *o = lua_touserdata(L, 1);
    if (o->interp->options.lua)
        give_to_lua(L, o);
    lua_pushlightuserdata(L, o->interp);
    lua_rawsetp(L, LUA_REGISTRYINDEX, &interp_key);
    if (!o->interp->options.lua)
        ms_interp_open_libraries(L);
    ms_lua_install(L, o->interp->ctx);
    if (!o->interp->options.lua) /* only now: the stdlib keeps Lua's faster one, and sorts where the order matters */
        ms_interp_order_pairs(L);
    ms_interp_offer_ops(L);
    return 0;
}

ms_status ms_copy_sized(const void *given, void *out, size_t size, const char *type, ms_error *err) {
    size_t given_size = *(const size_t *)given;
    if (given_size < sizeof given_size)
        return ms_fail(err, MS_EINVAL, "the size in this %s is %zu; set it to sizeof(%s)", type, given_size, type);
    for (size_t i = size; i < given_size; i++)
        if (((const char *)given)[i] != 0)
            return ms_fail(err, MS_EINVAL, "this %s sets a field that Moonshard %s does not have", type, MS_VERSION);
    memset(out, 0, size);
    memcpy(out, given, given_size < size ? given_size : size);
    return MS_OK;
}

static ms_status read_options(const ms_options *given, ms_options *options, ms_error *err) {
    if (given)
        MS_TRY(ms_copy_sized(given, options, sizeof *options, "ms_options", err));
    if (options->threads < 0 || options->threads > MAX_THREADS)
        return ms_fail(err, MS_EINVAL, "%d threads were requested; use 1 to %d", options->threads, MAX_THREADS);
    if (!options->lua)
        return MS_OK;
    if (options->restricted || options->exit)
        return ms_fail(err, MS_EINVAL,
                       "`restricted` and `exit` change Lua's libraries, so they cannot be set along with `lua`");
    if (!lua_checkstack(options->lua, LUA_MINSTACK))
        return ms_no_memory(err);
    if (ms_interp_of(options->lua))
        return ms_fail(err, MS_EINVAL,
                       "this Lua state already has an interpreter; call ms_open once, and before require 'moonshard'");
    return MS_OK;
}

static ms_status open_host(ms_interp *interp, int cores, ms_device **out, ms_error *err) {
    ms_device_options wanted = {.threads = interp->options.threads};
    if (wanted.threads == 0 && !getenv("OMP_NUM_THREADS"))
        wanted.threads = cores;
    MS_TRY(ms_cpu_open(&wanted, out, err));
    (*out)->ledger = (ms_ledger){.limit = interp->options.memory, .reclaim = collect_garbage, .user = interp};
    return MS_OK;
}

static ms_status open_context(ms_interp *interp, ms_network *network, int cores, const ms_options *given,
                              ms_error *err) {
    const ms_options *options = &interp->options;
    ms_device *host = NULL;
    ms_status status = read_options(given, &interp->options, err);
    if (status == MS_OK)
        status = open_host(interp, cores, &host, err);
    if (status != MS_OK) {
        if (network)
            network->ops->free(network);
        return status;
    }
    interp->ops.registry.parent = &ms_builtin_ops;
    ms_context *ctx;
    MS_TRY(ms_context_new(&interp->ops.registry, host, network, &ctx, err));
    interp->ctx = ctx;
    ctx->write = write_text;
    ctx->write_user = interp;
    ctx->restricted = options->restricted;
    interp->insistent = options->restricted;
    ctx->gpu_memory = options->gpu_memory;
    ctx->gpu_stream = options->cuda_stream;
    return options->deadline != 0 ? ms_context_set_deadline(ctx, options->deadline, err) : MS_OK;
}

static ms_status open_lua(ms_interp *interp, ms_error *err) {
    lua_State *L = interp->options.lua;
    if (L) {
        lua_rawgeti(L, LUA_REGISTRYINDEX, LUA_RIDX_MAINTHREAD);
        interp->L = lua_tothread(L, -1);
        lua_pop(L, 1);
        return MS_OK;
    }
    L = interp->L = luaL_newstate();
    ms_ledger *ledger = &interp->ctx->host->ledger;
    if (!L || !ms_ledger_charge(ledger, (size_t)lua_gc(L, LUA_GCCOUNT) * 1024 + (size_t)lua_gc(L, LUA_GCCOUNTB)))
        return ms_no_memory(err);
    if (ledger->limit)
        lua_setallocf(L, allocate_within_cap, ledger);
    return MS_OK;
}

static void close_interp(ms_interp *interp) {
    if (interp->L && !interp->options.lua)
        lua_close(interp->L);
    free_interp(interp);
}

ms_status ms_interp_open(ms_network *network, int cores, const ms_options *options, ms_interp **out, ms_error *err) {
    opening o = {.interp = calloc(1, sizeof *o.interp)};
    if (!o.interp) {
        if (network)
            network->ops->free(network);
        return ms_no_memory(err);
    }
    ms_thread_env host;
    ms_thread_env_reset(&host);
    bool opened = open_context(o.interp, network, cores, options, err) == MS_OK && open_lua(o.interp, err) == MS_OK &&
                  ms_interp_protect(o.interp, install, &o, err) == MS_OK;
    if (opened)
        *out = o.interp;
    else if (!o.given_to_lua)
        close_interp(o.interp);
    ms_thread_env_restore(&host);
    return opened ? MS_OK : err->code;
}

ms_status ms_open(const ms_options *options, ms_interp **out, ms_error *err) {
    return ms_interp_open(NULL, 0, options, out, err);
}

/* The ranks share the cores, so the CPU is opened again with fewer threads. */
ms_status ms_interp_connect(ms_interp *interp, ms_network *network, ms_error *err) {
    ms_context *ctx = interp->ctx;
    ms_device *host = NULL;
    if (open_host(interp, network->cores, &host, err) != MS_OK) {
        network->ops->free(network);
        return err->code;
    }
    ms_mesh_free(ctx);
    ms_device_release(ctx->host);
    ctx->host = ctx->device = host;
    host->deadline = ctx->deadline;
    return ms_context_connect(ctx, network, err);
}

void ms_close(ms_interp *interp) {
    if (!interp || interp->options.lua)
        return;
    ms_visit visit;
    ms_interp_enter(interp, &visit);
    close_interp(interp);
    ms_thread_env_restore(&visit.env);
}

int ms_rank(const ms_interp *interp) {
    return interp->ctx->rank;
}

int ms_world_size(const ms_interp *interp) {
    return interp->ctx->size;
}

lua_State *ms_lua_state(const ms_interp *interp) {
    return interp->L;
}

ms_status ms_join(ms_interp *interp, ms_status status, ms_outcome *outcome, ms_error *err) {
    ms_visit visit;
    ms_ending ending;
    ms_interp_enter(interp, &visit);
    status = ms_end_together(interp->ctx, status, &ending, err);
    ms_interp_leave(interp, &visit);
    *outcome = (ms_outcome){.rank = ending.rank, .unanimous = ending.unanimous, .complete = ending.complete};
    return status;
}
