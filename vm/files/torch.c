/* Lists the tensors and settings in the object that torch.save pickled. */
#include "vm/files/torch_private.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef ms_pickle_value value;

typedef struct walk {
    ms_torch *file;
    ms_error *err;
    char name[MS_TORCH_MAX_NAME];
    const value *parents[MS_TORCH_MAX_DEPTH];
    int depth, visits, names;
} walk;

static bool is_object(const value *v, const char *class) {
    return v && v->kind == MS_PICKLE_OBJECT && strcmp(v->text, class) == 0;
}

static bool read_sizes(const value *list, int count, int64_t *out) {
    for (int i = 0; i < count; i++) {
        const value *size = ms_torch_item(list, i, MS_PICKLE_INTEGER);
        if (!size)
            return false;
        out[i] = size->integer;
    }
    return list && list->count == count;
}

/* The arguments are (storage, offset, shape, strides, requires_grad, hooks, dtype); the last only in version 3. */
static ms_status read_tensor(const ms_torch *file, const value *arguments, ms_torch_entry *entry, ms_error *err) {
    const value *storage = ms_torch_item(arguments, 0, MS_PICKLE_PERSISTENT);
    const value *offset = ms_torch_item(arguments, 1, MS_PICKLE_INTEGER);
    const value *shape = ms_torch_item(arguments, 2, MS_PICKLE_LIST);
    const value *dtype = ms_torch_item(arguments, 6, MS_PICKLE_GLOBAL);
    ms_torch_view *view = &entry->view;
    if (shape && shape->count > MS_MAX_DIMS)
        return ms_fail(err, MS_EIO, "it has more than %d dimensions, which is the limit", MS_MAX_DIMS);
    if (!storage || !offset || !shape || !read_sizes(shape, shape->count, view->dims) ||
        !read_sizes(ms_torch_item(arguments, 3, MS_PICKLE_LIST), shape->count, view->strides))
        return ms_fail(err, MS_EIO, "its description is damaged");
    view->storage = ms_torch_find_storage(file, storage);
    view->offset = offset->integer;
    view->ndim = shape->count;
    const ms_torch_type *type = dtype ? ms_torch_find_type(dtype->text) : file->storages[view->storage].type;
    if (!type)
        return ms_fail(err, MS_EIO, "tensors of %s cannot be read", dtype->text);
    entry->dtype = type->dtype;
    return ms_torch_check_view(file, view, type->bytes, err);
}

/* The arguments that rebuild a tensor, if `v` is one. A parameter, or a tensor with attributes, wraps them. */
static const value *tensor_arguments(const value *v) {
    if (is_object(v, "torch._utils._rebuild_parameter") || is_object(v, "torch._utils._rebuild_parameter_with_state"))
        v = ms_torch_item(v->arguments, 0, MS_PICKLE_OBJECT);
    if (!v || v->kind != MS_PICKLE_OBJECT)
        return NULL;
    const value *maker = v, *arguments = v->arguments;
    if (is_object(v, "torch._tensor._rebuild_from_type_v2")) {
        maker = ms_torch_item(arguments, 0, MS_PICKLE_GLOBAL);
        arguments = ms_torch_item(arguments, 2, MS_PICKLE_LIST);
    }
    static const char REBUILD[] = "torch._utils._rebuild_tensor";
    return maker && strncmp(maker->text, REBUILD, sizeof REBUILD - 1) == 0 ? arguments : NULL;
}

static ms_status add_entry(walk *w, const value *v, const value *tensor) {
    ms_torch *file = w->file;
    ms_torch_entry entry = {.name = ms_pool_string(&file->pool, w->name), .value = v};
    if (tensor && read_tensor(file, tensor, &entry, w->err) != MS_OK)
        return ms_wrap(w->err, "tensor '%s'", w->name);
    return entry.name && MS_PUSH(&file->pool, file->entries, file->entry_count, entry) ? MS_OK : ms_no_memory(w->err);
}

static ms_status visit(walk *w, const value *v, bool in_list);

/* `key` is NULL for an item that has no usable one, which is counted but not listed. */
static ms_status visit_child(walk *w, const value *key, const value *child, bool in_list) {
    if (++w->visits > MS_PICKLE_MAX_VALUES)
        return ms_fail(w->err, MS_EIO, "it expands to more than %d values, which is the limit", MS_PICKLE_MAX_VALUES);
    if (!key || (key->kind != MS_PICKLE_TEXT && key->kind != MS_PICKLE_INTEGER))
        return MS_OK;
    if (++w->names > MS_TORCH_MAX_NAMES)
        return ms_fail(w->err, MS_EIO, "it expands to more than %d names, which is the limit", MS_TORCH_MAX_NAMES);
    size_t length = strlen(w->name), room = sizeof w->name - length;
    const char *dot = length ? "." : "";
    int added = key->kind == MS_PICKLE_TEXT ? snprintf(w->name + length, room, "%s%s", dot, key->text)
                                            : snprintf(w->name + length, room, "%s%" PRId64, dot, key->integer);
    if ((size_t)added >= room)
        return ms_fail(w->err, MS_EIO, "the name '%.60s...' is longer than %d bytes, which is the limit", w->name,
                       MS_TORCH_MAX_NAME - 1);
    MS_TRY(visit(w, child, in_list));
    w->name[length] = '\0';
    return MS_OK;
}

static ms_status visit_children(walk *w, const value *v) {
    if (v->kind == MS_PICKLE_LIST) {
        for (int i = 0; i < v->count; i++) {
            ms_pickle_kind kind = v->items[i]->kind;
            bool holds = kind == MS_PICKLE_LIST || kind == MS_PICKLE_DICT || kind == MS_PICKLE_OBJECT;
            MS_TRY(visit_child(w, holds ? &(value){.kind = MS_PICKLE_INTEGER, .integer = i} : NULL, v->items[i], true));
        }
        return MS_OK;
    }
    if (is_object(v, "collections.OrderedDict")) {
        /* Its state is a module's bookkeeping. Python 2 passed the items as an argument. */
        const value *pairs = ms_torch_item(v->arguments, 0, MS_PICKLE_LIST);
        for (int i = 0; pairs && i < pairs->count; i++) {
            const value *pair = ms_torch_item(pairs, i, MS_PICKLE_LIST);
            bool whole = pair && pair->count == 2;
            MS_TRY(visit_child(w, whole ? pair->items[0] : NULL, whole ? pair->items[1] : NULL, false));
        }
    } else if (v->count == 0 && v->state && v->state->kind == MS_PICKLE_DICT) {
        v = v->state;
    }
    for (int i = 0; i < v->count; i += 2)
        MS_TRY(visit_child(w, v->items[i], v->items[i + 1], false));
    return MS_OK;
}

static ms_status visit(walk *w, const value *v, bool in_list) {
    const value *tensor = tensor_arguments(v);
    bool mapping = v->kind == MS_PICKLE_DICT || is_object(v, "collections.OrderedDict");
    if (tensor || !(mapping || in_list))
        MS_TRY(add_entry(w, v, tensor));
    if (tensor || !(mapping || v->kind == MS_PICKLE_LIST || v->kind == MS_PICKLE_OBJECT))
        return MS_OK;
    for (int i = 0; i < w->depth; i++)
        if (w->parents[i] == v)
            return MS_OK; /* a cycle adds nothing new */
    if (w->depth == MS_TORCH_MAX_DEPTH)
        return ms_fail(w->err, MS_EIO, "its values are nested more than %d deep, which is the limit",
                       MS_TORCH_MAX_DEPTH);
    w->parents[w->depth++] = v;
    MS_TRY(visit_children(w, v));
    w->depth--;
    return MS_OK;
}

ms_status ms_torch_open(const char *path, int64_t start, int64_t bytes, ms_torch **out, ms_error *err) {
    ms_torch *file = calloc(1, sizeof *file);
    if (!file)
        return ms_no_memory(err);
    *file = (ms_torch){.start = start, .bytes = bytes};
    file->path = ms_pool_string(&file->pool, path);
    ms_status status = file->path ? ms_torch_open_container(file, err) : ms_no_memory(err);
    if (status == MS_OK)
        status = visit(&(walk){.file = file, .err = err}, file->pickle.root, false);
    if (status != MS_OK) {
        ms_torch_close(file);
        return ms_wrap(err, "%s", path);
    }
    *out = file;
    return MS_OK;
}

void ms_torch_close(ms_torch *file) {
    if (!file)
        return;
    if (file->member)
        zip_fclose(file->member);
    if (file->zip)
        zip_discard(file->zip);
    if (file->stream)
        (void)fclose(file->stream);
    ms_pool_free(&file->pool);
    free(file);
}

const ms_torch_entry *ms_torch_entries(const ms_torch *file, int *count) {
    *count = file->entry_count;
    return file->entries;
}
