/* The ranks of a job, as a grid with named axes. */
#ifndef MS_MESH_H
#define MS_MESH_H

#include "vm/base/placement.h"

/* Ring 0 is all ranks. The mesh's groups have negative ids, leaving the positive ones to users. */
enum { MS_RING_WORLD = 0, MS_RING_TP = -1, MS_RING_DP = -2, MS_RING_PP = -3, MS_RING_MODEL = -4 /* tp x pp */ };

#endif
