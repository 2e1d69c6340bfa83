/* Ops written in C. A host registers them with ms_register_op, and a Lua C module with moonshard_lua.h. */
#ifndef MOONSHARD_OP_H
#define MOONSHARD_OP_H

#include "moonshard.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { MS_OP_OPERANDS = 8 }; /* the most inputs of an op; likewise outputs, and attributes */

typedef struct ms_attribute {
    const char *name;
    ms_any fallback; /* its kind is the attribute's: a boolean, an integer, a number or text */
    bool required;
} ms_attribute;

/* What an op's functions get, in the order of its schema. The arrays are dense. In a kernel they are this rank's slices
 * of one microbatch, and may be empty; those to be written are uninitialised. New fields are added at the end. */
typedef struct ms_op_call {
    void *user;
    const ms_any *attributes;
    const ms_array *inputs;
    ms_array *outputs;
    const ms_array *output_gradients; /* for a gradient kernel to read */
    const ms_array *input_gradients;  /* for it to write; `data` is NULL for those that are not wanted */
    void *cuda_stream;                /* for a CUDA kernel to queue its work on */
} ms_op_call;

/* It must give the same result on every rank and each time, and may not use the interpreter. */
typedef ms_status ms_op_function(const ms_op_call *call, ms_error *err);

/* Only `size`, `name`, an input, an output and `kernel` are required. New fields are added at the end. */
typedef struct ms_custom_op {
    size_t size; /* sizeof(ms_custom_op) */
    const char *name;
    const char *inputs[MS_OP_OPERANDS], *outputs[MS_OP_OPERANDS]; /* names */
    ms_attribute attributes[MS_OP_OPERANDS];
    void *user;

    /* Checks the inputs, and sets the type and shape of each output, which start as the first input's. There is no
     * data yet. Without it, every input must be like the first, which holds floats. */
    ms_op_function *shapes;

    ms_op_function *kernel;

    /* Without it, differentiating through the op is an error. The outputs have no data unless the op asks for it. */
    ms_op_function *gradient;

    /* How the op may be split over ranks and microbatches, in the manner of einsum: "...i, i -> ...i". Dimensions with
     * the same letter are split together, and so are those under "...", which are aligned at their ends. "_" is a
     * dimension that the kernel needs whole. An output that lacks a dimension is the sum over it. Without a rule, the
     * inputs are gathered. */
    const char *placement;

    /* These get GPU memory. Without them, the operands are copied to the host and back. */
    ms_op_function *cuda_kernel, *cuda_gradient;

    uint64_t flags;
} ms_custom_op;

enum {
    MS_GRADIENT_READS_OUTPUTS = 1,
    MS_TAKES_16_BITS = 2 /* otherwise the functions see every float as MS_FLOAT32, and results are rounded once */
};

/* Adds the op as ms.NAME(inputs..., attributes), and for ms.op and append_op. Everything is copied. Every rank
 * registers the same ops. */
ms_status ms_register_op(ms_interp *interp, const ms_custom_op *op, ms_error *err);

static inline int64_t ms_elements(const ms_array *array) {
    int64_t count = 1;
    for (int d = 0; d < array->ndim; d++)
        count *= array->shape[d];
    return count;
}

#ifdef __cplusplus
}
#endif
#endif
