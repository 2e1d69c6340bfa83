/* The communicator of a group of one, whose collectives are copies. */
#ifndef MS_SOLO_H
#define MS_SOLO_H

#include "vm/device/transport.h"

ms_status ms_solo_comm(ms_device *device, ms_comm **out, ms_error *err); /* the device outlives it */

/* What any transport checks first: the peer, the reduction and the counts. */
ms_status ms_collective_check(const ms_comm *c, const ms_collective *call, ms_error *err);

#endif
