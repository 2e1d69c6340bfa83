/* The inside of an interpreter. */
#ifndef MS_INTERP_H
#define MS_INTERP_H

#include "bindings/embed/moonshard_lua.h"
#include "vm/base/thread_env.h"
#include "vm/graph/op.h"
#include "vm/ranks/context.h"

/* A host's stay inside a public call. */
typedef struct ms_visit {
    ms_thread_env env;
    ms_thread_env *outer;
} ms_visit;

/* The host's ops, in front of the built-in ones. */
typedef struct ms_custom_ops {
    ms_registry registry;
    const ms_op_def **defs;
    ms_pool pool;
    ms_tensor *staging; /* host memory for the operands of a CPU kernel in a GPU's run */
    ms_error fault;     /* what the kernel that raised the run's fault said */
} ms_custom_ops;

struct ms_interp {
    lua_State *L; /* the main thread */
    ms_context *ctx;
    ms_options options;
    ms_custom_ops ops;
    ms_thread_env *host; /* the host's, while it is inside a call */
    uint64_t turn;       /* grows whenever the host has had control, and so may have changed what it lends */
    lua_State *caller;   /* of the callback that is running */
    bool warns;          /* Lua's warn("@on") */

    /* interrupt.c */
    atomic_bool asked, poked;
    atomic_bool insistent;      /* while it is set, an interrupt is raised again whenever a script catches it */
    void (*attend)(void *user); /* called once for each ms_interp_poke; it must not touch Lua */
    void *attend_user;
    bool interrupted; /* the error in flight came from ms_interrupt */
};

/* interp.c */

/* Takes over `network` (NULL for one rank), also on failure. `cores` is the default thread count, or 0. */
ms_status ms_interp_open(ms_network *network, int cores, const ms_options *options, ms_interp **out, ms_error *err);
ms_interp *ms_interp_of(lua_State *L); /* NULL if there is none. Never raises */

/* Makes an interpreter of one rank, which has run nothing yet, one of the network's. Takes it over, also on failure. */
ms_status ms_interp_connect(ms_interp *interp, ms_network *network, ms_error *err);

/* Copies a struct that starts with its size, from a caller built against an older or a newer header. */
ms_status ms_copy_sized(const void *given, void *out, size_t size, const char *type, ms_error *err);

/* Every public call that computes lies between these, and a callback between two ms_thread_env_swap(interp->host). */
void ms_interp_enter(ms_interp *interp, ms_visit *visit);
void ms_interp_leave(ms_interp *interp, const ms_visit *visit);

/* libraries.c: opens Lua's standard libraries in a state of our own, as far as the options allow. May raise. */
void ms_interp_open_libraries(lua_State *L);

/* pairs.c: replaces the global `pairs`. May raise. */
void ms_interp_order_pairs(lua_State *L);

/* run.c */

/* Calls `body` with `data` as a light userdata, and turns whatever it raises into *err. Calls may nest. */
ms_status ms_interp_protect(ms_interp *interp, lua_CFunction body, void *data, ms_error *err);

/* The same on any of its threads, leaving `n_results` values there if it succeeds. */
ms_status ms_interp_push(ms_interp *interp, lua_State *L, lua_CFunction body, void *data, int n_results, ms_error *err);

/* interrupt.c */
void ms_interp_poke(ms_interp *interp); /* as safe as ms_interrupt */
void ms_interp_forget_interrupt(ms_interp *interp);
void ms_interp_watch_coroutines(lua_State *L); /* so that those made from now on can be interrupted. May raise */

/* array.c */
ms_status ms_interp_check_tensor(const ms_interp *interp, const ms_tensor *tensor, ms_error *err);
ms_array ms_array_of(const ms_desc *desc, void *data, bool on_gpu);
ms_status ms_desc_of(const ms_array *array, ms_desc *out, ms_error *err); /* of the tensor that would hold it */

/* An MS_ADOPTED tensor over the array's memory if that can be, and otherwise a converted copy. */
ms_status ms_adopt_array(ms_interp *interp, const ms_array *array, ms_tensor **out, ms_error *err);

/* op.c: puts what moonshard_lua.h calls into the registry. May raise. */
void ms_interp_offer_ops(lua_State *L);

#endif
