/* Reads Python's pickle format, protocols 2 to 5, as data. Nothing is imported or called: an instruction that would
 * make an object leaves a record of its class, arguments and state. */
#ifndef MS_PICKLE_H
#define MS_PICKLE_H

#include "vm/base/error.h"
#include "vm/base/pool.h"

#include <stdint.h>

/* A value counts each time that it is put on the stack. */
enum { MS_PICKLE_MAX_BYTES = 100 << 20, MS_PICKLE_MAX_VALUES = 1 << 22 };

typedef enum ms_pickle_kind {
    MS_PICKLE_NONE,
    MS_PICKLE_BOOL,
    MS_PICKLE_INTEGER,
    MS_PICKLE_FLOAT,
    MS_PICKLE_TEXT,
    MS_PICKLE_OPAQUE, /* bytes, and integers beyond 64 bits */
    MS_PICKLE_LIST,   /* tuples and sets too */
    MS_PICKLE_DICT,
    MS_PICKLE_GLOBAL,
    MS_PICKLE_OBJECT,
    MS_PICKLE_PERSISTENT
} ms_pickle_kind;

/* Values may share children and form cycles, so a walk needs limits of its own. */
typedef struct ms_pickle_value {
    ms_pickle_kind kind;
    int count;
    struct ms_pickle_value **items; /* of a list; keys and values in turn, of a dict or an object */
    union {
        int64_t integer; /* a bool too */
        double number;
        const char *text; /* "module.name" for a global; an object's class, or "" if that is no global */
    };
    struct ms_pickle_value *arguments; /* of an object, or the id of a persistent value */
    struct ms_pickle_value *state;     /* of an object; may be NULL */
} ms_pickle_value;

typedef struct ms_pickle {
    ms_pickle_value *root;
    ms_pickle_value **persistent; /* references to data outside the pickle, whether or not the root reaches them */
    int persistent_count;
} ms_pickle;

/* Fills `to` with the next bytes, or fails. */
typedef ms_status ms_pickle_input(void *source, void *to, size_t bytes, ms_error *err);

/* Reads up to the pickle's last byte and no further. The values live in `pool`, also after a failure. */
ms_status ms_unpickle(ms_pickle_input *input, void *source, ms_pool *pool, ms_pickle *out, ms_error *err);

/* The same for a file, which errors name. `max_values` takes the place of MS_PICKLE_MAX_VALUES. */
ms_status ms_unpickle_file(const char *path, int max_values, ms_pool *pool, ms_pickle *out, ms_error *err);

#endif
