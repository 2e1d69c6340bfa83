#include "vm/base/mesh.h"

#include <string.h>

const char *const ms_ring_names[] = {[-MS_RING_WORLD] = "world",
                                     [-MS_RING_TP] = "tp",
                                     [-MS_RING_DP] = "dp",
                                     [-MS_RING_PP] = "pp",
                                     [-MS_RING_MODEL] = "model",
                                     [-MS_RING_CP] = "cp",
                                     [-MS_RING_EP] = "ep",
                                     [-MS_RING_DP_CP] = "dp_cp",
                                     [-MS_RING_EXPERT_DP] = "expert_dp",
                                     [-MS_RING_EXPERT_DP_CP] = "expert_dp_cp"};

/* A rank is a number of these digits, lowest first. A ring is the ranks that differ only in some of them. */
enum { TP = 1, CP = 2, EP = 4, EXPERT_DP = 8, PP = 16, DP = EP | EXPERT_DP };

static const int ring_digits[] = {[-MS_RING_WORLD] = TP | CP | DP | PP,
                                  [-MS_RING_TP] = TP,
                                  [-MS_RING_DP] = DP,
                                  [-MS_RING_PP] = PP,
                                  [-MS_RING_MODEL] = TP | PP,
                                  [-MS_RING_CP] = CP,
                                  [-MS_RING_EP] = EP,
                                  [-MS_RING_DP_CP] = DP | CP,
                                  [-MS_RING_EXPERT_DP] = EXPERT_DP,
                                  [-MS_RING_EXPERT_DP_CP] = EXPERT_DP | CP};

bool ms_mesh_fits(ms_mesh_sizes s, int ranks) {
    double product = (double)s.tp * s.cp * s.ep * s.pp;
    return s.tp > 0 && s.cp > 0 && s.ep > 0 && s.pp > 0 && product <= ranks && ranks % (int)product == 0;
}

int ms_ring_members(int ring_id, ms_mesh_sizes s, int ranks, int rank, int *members) {
    const int bases[] = {s.tp, s.cp, s.ep, ranks / (s.tp * s.cp * s.ep * s.pp), s.pp};
    int count = 1, first = rank;
    if (members)
        members[0] = 0;
    for (int digit = 0, stride = 1; digit < MS_COUNT(bases); stride *= bases[digit++]) {
        if (!(ring_digits[-ring_id] >> digit & 1))
            continue;
        first -= rank / stride % bases[digit] * stride;
        for (int i = count; members && i < count * bases[digit]; i++)
            members[i] = members[i - count] + stride;
        count *= bases[digit];
    }
    for (int i = 0; members && i < count; i++)
        members[i] += first;
    return count;
}

int ms_find_axis(const ms_mesh *mesh, const char *name) {
    for (int axis = 0; axis < mesh->count; axis++)
        if (strcmp(mesh->axes[axis].name, name) == 0)
            return axis;
    return -1;
}
