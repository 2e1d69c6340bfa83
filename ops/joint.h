/* What joint ops are made of. See ms_joining. */
#ifndef MS_OPS_JOINT_H
#define MS_OPS_JOINT_H

#include "ops/common.h"

ms_status ms_launch_joint(const ms_launch *c, ms_error *err);
double ms_joint_flops(const ms_op *op);

/* A joint op's definition, without its attributes, which are its parts'. The rest are the fields of its ms_joining. */
#define MS_JOINT(op_name, ...)                                                                                         \
    .name = (op_name), .inputs = {{.name = "parts", .list = true}}, .outputs = {{.name = "out", .list = true}},        \
    .flags = MS_OP_INTERNAL, .infer = ms_infer_never, .flops = ms_joint_flops, .launch = ms_launch_joint,              \
    .joining = &(const ms_joining){__VA_ARGS__}, .pitched_inputs = MS_ALL_INPUTS, .pitched_outputs = MS_ALL_INPUTS

#endif
