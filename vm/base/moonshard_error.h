/* Status codes and errors. Public: installed beside moonshard.h. New codes are added at the end. */
#ifndef MOONSHARD_ERROR_H
#define MOONSHARD_ERROR_H

#include <stdio.h>

typedef enum ms_status {
    MS_OK = 0,
    MS_EINVAL,     /* a bad argument, option or attribute */
    MS_ESHAPE,     /* shapes that do not fit together */
    MS_EDTYPE,     /* an element type that the op does not take */
    MS_ELAYOUT,    /* a model or setting that this layout of ranks cannot run */
    MS_EDATA,      /* a bad value inside a tensor, such as an id outside the vocabulary */
    MS_ENOMEM,     /* host or device memory */
    MS_EIO,        /* files */
    MS_EDEVICE,    /* no such device, or its runtime failed */
    MS_EMISMATCH,  /* ranks disagree on what to run; nothing was started, so they can go on */
    MS_ECOMM,      /* a lost rank or a passed deadline; the job cannot go on */
    MS_EINTERRUPT, /* stopped on request, at a step boundary */
    MS_ELUA        /* a Lua error */
} ms_status;

typedef struct ms_error {
    ms_status code;
    char message[2048];
} ms_error;

/* For a host's own functions: `return MS_FAIL(err, MS_ESHAPE, "x has %d dimensions", ndim);` */
#define MS_FAIL(err, status, ...) (snprintf((err)->message, sizeof(err)->message, __VA_ARGS__), (err)->code = (status))

#endif
