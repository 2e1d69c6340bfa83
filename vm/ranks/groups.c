/* The groups of a context: ring 0, the mesh's axes, and users' own rings. */
#include "vm/base/hash.h"
#include "vm/device/solo.h"
#include "vm/ranks/context.h"
#include "vm/ranks/lockstep.h"
#include "vm/ranks/network.h"

#include <stdio.h>
#include <stdlib.h>

static void append(ms_text *list, int number) {
    size_t used = strlen(list->text);
    if (used + 24 < sizeof list->text)
        snprintf(list->text + used, sizeof list->text - used, "%s%d", used ? ", " : "", number);
    else if (list->text[used - 1] != '.')
        snprintf(list->text + used, sizeof list->text - used, ", ...");
}

static ms_text ranks_str(const int *ranks, int size) {
    ms_text list = {""};
    for (int i = 0; i < size; i++)
        append(&list, ranks[i]);
    return list;
}

static ms_group *new_group(int id, int size) {
    ms_group *group = calloc(1, sizeof *group + sizeof(int) * (size_t)size);
    if (group)
        *group = (ms_group){.id = id, .size = size, .ranks = (int *)(group + 1)};
    return group;
}

static void free_group(ms_group *group) {
    if (group->device && group->device != group->host)
        group->device->ops->free(group->device);
    if (group->host)
        group->host->ops->free(group->host);
    free(group);
}

static ms_status connect_group(ms_context *ctx, ms_group *group, ms_error *err) {
    while (group->ranks[group->rank] != ctx->rank)
        group->rank++;
    if (group->size == 1)
        MS_TRY(ms_solo_comm(ctx->host, &group->host, err));
    else
        MS_TRY(ctx->network->ops->connect(ctx->network, group->id, group->ranks, group->size, &group->host, err));
    if (ctx->device->is_host) {
        group->device = group->host;
        return MS_OK;
    }
    if (group->size == 1)
        return ms_solo_comm(ctx->device, &group->device, err);
    return ctx->device->ops->connect(ctx->device, group->host, &group->device, err);
}

/* Takes over `group`, whose ranks are filled in, and puts it last. */
static ms_status add_group(ms_context *ctx, ms_group *group, ms_error *err) {
    ms_status status = connect_group(ctx, group, err);
    if (status != MS_OK) {
        free_group(group);
        return status;
    }
    ms_group **end = &ctx->groups;
    while (*end)
        end = &(*end)->next;
    *end = group;
    return MS_OK;
}

static void drop_groups(ms_context *ctx, ms_group **from) {
    while (*from) {
        ms_group *group = *from;
        *from = group->next;
        free_group(group);
    }
    ctx->mesh_epoch++;
    memset(ctx->ties, 0, sizeof ctx->ties);
}

static ms_status add_ring(ms_context *ctx, int id, ms_mesh_sizes sizes, ms_error *err) {
    ms_group *group = new_group(id, ms_ring_members(id, sizes, ctx->size, ctx->rank, NULL));
    if (!group)
        return ms_no_memory(err);
    ms_ring_members(id, sizes, ctx->size, ctx->rank, group->ranks);
    return add_group(ctx, group, err);
}

static ms_status add_mesh(ms_context *ctx, ms_mesh_sizes sizes, ms_error *err) {
    MS_TRY(add_ring(ctx, MS_RING_TP, sizes, err));
    MS_TRY(add_ring(ctx, MS_RING_DP, sizes, err));
    MS_TRY(add_ring(ctx, MS_RING_PP, sizes, err));
    MS_TRY(add_ring(ctx, MS_RING_MODEL, sizes, err));
    MS_TRY(add_ring(ctx, MS_RING_CP, sizes, err));
    MS_TRY(add_ring(ctx, MS_RING_EP, sizes, err));
    if (sizes.cp > 1)
        MS_TRY(add_ring(ctx, MS_RING_DP_CP, sizes, err));
    if (sizes.cp > 1 && sizes.ep > 1)
        MS_TRY(add_ring(ctx, MS_RING_EXPERT_DP_CP, sizes, err));
    return sizes.ep > 1 ? add_ring(ctx, MS_RING_EXPERT_DP, sizes, err) : MS_OK;
}

void ms_mesh_free(ms_context *ctx) {
    drop_groups(ctx, &ctx->groups);
}

ms_status ms_mesh_reset(ms_context *ctx, ms_error *err) {
    ms_mesh_free(ctx);
    const ms_mesh_sizes all_dp = {1, 1, 1, 1};
    MS_TRY(add_ring(ctx, MS_RING_WORLD, all_dp, err));
    return add_mesh(ctx, all_dp, err);
}

ms_status ms_mesh_init(ms_context *ctx, ms_mesh_sizes s, ms_error *err) {
    char sizes[96];
    snprintf(sizes, sizeof sizes, "tp = %d, cp = %d, ep = %d, pp = %d", s.tp, s.cp, s.ep, s.pp);
    if (s.tp < 1 || s.cp < 1 || s.ep < 1 || s.pp < 1)
        return ms_fail(err, MS_EINVAL, "%s: each must be at least 1", sizes);
    if (!ms_mesh_fits(s, ctx->size))
        return ms_fail(err, MS_ELAYOUT, "%s: their product does not divide the job's %d ranks", sizes, ctx->size);
    ms_group *world;
    MS_TRY(ms_find_group(ctx, MS_RING_WORLD, &world, err));
    ms_text what;
    snprintf(what.text, sizeof what.text, "calling ms.init with %s", sizes);
    MS_TRY(ms_handshake_group(ctx, world, ms_hash_string(0, what.text), what.text,
                              "every rank must call ms.init at the same point, with the same sizes", err));
    MS_TRY(ms_context_set_deadline(ctx, ctx->deadline, err));
    drop_groups(ctx, &world->next);
    return add_mesh(ctx, s, err);
}

static ms_group *find(const ms_context *ctx, int ring_id) {
    ms_group *group = ctx->groups;
    while (group && group->id != ring_id)
        group = group->next;
    return group;
}

ms_status ms_find_group(ms_context *ctx, int ring_id, ms_group **out, ms_error *err) {
    ms_group *group = find(ctx, ring_id);
    if (group) {
        *out = group;
        return MS_OK;
    }
    if (!ctx->groups)
        return ms_fail(err, MS_EINVAL, "this process has not joined the other ranks yet; call ms.init first");
    ms_text list = {""};
    for (group = ctx->groups; group; group = group->next)
        if (group->id >= 0)
            append(&list, group->id);
    return ms_fail(err, MS_EINVAL,
                   "there is no ring %d; use a mesh group or one of the rings that exist (%s), or make it first",
                   ring_id, list.text);
}

static ms_status check_members(const ms_context *ctx, int ring_id, const int *ranks, int size, ms_error *err) {
    bool included = false;
    for (int i = 0; i < size; i++) {
        if (ranks[i] < 0 || ranks[i] >= ctx->size)
            return ms_fail(err, MS_EINVAL, "ring %d names rank %d, but this job has ranks 0 to %d", ring_id, ranks[i],
                           ctx->size - 1);
        for (int j = 0; j < i; j++)
            if (ranks[j] == ranks[i])
                return ms_fail(err, MS_EINVAL, "ring %d names rank %d twice", ring_id, ranks[i]);
        included |= ranks[i] == ctx->rank;
    }
    if (!included)
        return ms_fail(err, MS_EINVAL, "rank %d is not among the members of ring %d (%s); only members make a ring",
                       ctx->rank, ring_id, ranks_str(ranks, size).text);
    return MS_OK;
}

ms_status ms_make_group(ms_context *ctx, int ring_id, const int *ranks, int size, ms_group **out, ms_error *err) {
    if (ring_id < MS_FIRST_RING_ID || ring_id > MS_LAST_RING_ID)
        return ms_fail(err, MS_EINVAL, "ring_id %d is out of range; use 1 to %d", ring_id, MS_LAST_RING_ID);
    MS_TRY(check_members(ctx, ring_id, ranks, size, err));
    size_t bytes = sizeof *ranks * (size_t)size;
    ms_group *group = find(ctx, ring_id);
    if (group && (group->size != size || memcmp(group->ranks, ranks, bytes) != 0))
        return ms_fail(err, MS_EINVAL, "ring %d already has ranks %s, not %s; use another ring_id", ring_id,
                       ranks_str(group->ranks, group->size).text, ranks_str(ranks, size).text);
    if (!group) {
        char what[sizeof(ms_text) + 64];
        snprintf(what, sizeof what, "making ring %d from ranks %s", ring_id, ranks_str(ranks, size).text);
        const ms_group members = {.size = size, .ranks = (int *)ranks};
        MS_TRY(ms_handshake_group(ctx, &members, ms_hash_bytes(ms_hash_string(0, what), ranks, bytes), what,
                                  "members must make their rings in the same order, from the same list", err));
        group = new_group(ring_id, size);
        if (!group)
            return ms_no_memory(err);
        memcpy(group->ranks, ranks, bytes);
        MS_TRY(add_group(ctx, group, err));
    }
    *out = group;
    return MS_OK;
}

ms_status ms_tie_group(ms_context *ctx, uint64_t holders, ms_group **out, ms_error *err) {
    const ms_group *pp = find(ctx, MS_RING_PP);
    int ranks[64], size = 0, index = 0;
    for (int r = 0; r < pp->size && r < MS_COUNT(ranks); r++)
        if (holders >> r & 1)
            ranks[size++] = pp->ranks[r];
    *out = NULL;
    if (size < 2)
        return MS_OK;
    while (index < MS_MOST_TIES && ctx->ties[index] && ctx->ties[index] != holders)
        index++;
    if (index == MS_MOST_TIES)
        return ms_fail(err, MS_ELAYOUT, "parameters are shared by more than %d different sets of stages", MS_MOST_TIES);
    ctx->ties[index] = holders;
    return holders >> pp->rank & 1 ? ms_make_group(ctx, MS_FIRST_TIE_RING - index, ranks, size, out, err) : MS_OK;
}
