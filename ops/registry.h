/* The ops that come with the library. */
#ifndef MS_REGISTRY_H
#define MS_REGISTRY_H

#include "vm/graph/op.h"

extern const ms_registry ms_builtin_ops;

#endif
