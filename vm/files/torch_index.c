#include "vm/files/torch_index.h"

#include "vm/files/torch_private.h"

#include <stdlib.h>
#include <string.h>

typedef ms_pickle_value value;
typedef ms_torch_index_item item;

enum { MAX_FIELDS = 32 };

#define damaged(err) ms_fail(err, MS_EIO, "its description is damaged")

/* An object's attribute or a dict's item, if it has that kind. `owner` may be NULL or something else. */
static const value *field(const value *owner, const char *name, ms_pickle_kind kind) {
    if (owner && owner->kind == MS_PICKLE_OBJECT) /* a class with slots has the state (None, fields) */
        owner = ms_torch_item(owner->state, 1, MS_PICKLE_DICT) ? owner->state->items[1] : owner->state;
    for (int i = 0; owner && owner->kind == MS_PICKLE_DICT && i < owner->count && i < 2 * MAX_FIELDS; i += 2)
        if (owner->items[i]->kind == MS_PICKLE_TEXT && strcmp(owner->items[i]->text, name) == 0)
            return owner->items[i + 1]->kind == kind ? owner->items[i + 1] : NULL;
    return NULL;
}

/* A field that is a torch.Size or a tuple. */
static bool read_sizes(const value *owner, const char *name, ms_torch_sizes *out) {
    const value *size = field(owner, name, MS_PICKLE_OBJECT);
    const value *list = size ? ms_torch_item(size->arguments, 0, MS_PICKLE_LIST) : field(owner, name, MS_PICKLE_LIST);
    *out = (ms_torch_sizes){0};
    if (!list || list->count > MS_MAX_DIMS)
        return false;
    int64_t elements = 1;
    for (; out->count < list->count; out->count++) {
        const value *number = ms_torch_item(list, out->count, MS_PICKLE_INTEGER);
        if (!number || number->integer < 0 || number->integer > MS_MAX_ELEMENTS / elements)
            return false;
        out->items[out->count] = number->integer;
        elements *= number->integer ? number->integer : 1;
    }
    return true;
}

static bool is_name(const value *v) {
    return v && v->kind == MS_PICKLE_TEXT && strnlen(v->text, MS_TORCH_MAX_NAME) < MS_TORCH_MAX_NAME;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const item *)a)->name, ((const item *)b)->name);
}

static int compare_places(const void *a, const void *b) {
    const ms_torch_sizes *left = &((const ms_torch_chunk *)a)->at, *right = &((const ms_torch_chunk *)b)->at;
    for (int d = 0; d < MS_MAX_DIMS; d++)
        if (left->items[d] != right->items[d])
            return left->items[d] < right->items[d] ? -1 : 1;
    return 0;
}

static item *find_item(const ms_torch_index *index, const value *name) {
    if (!is_name(name))
        return NULL;
    return bsearch(&(item){.name = name->text}, index->items, (size_t)index->count, sizeof(item), compare_names);
}

static ms_status read_chunks(const value *list, item *tensor, ms_error *err) {
    for (int i = 0; i < list->count; i++) {
        ms_torch_chunk *chunk = &tensor->chunks[tensor->chunk_count];
        if (!read_sizes(list->items[i], "offsets", &chunk->at) || !read_sizes(list->items[i], "sizes", &chunk->shape) ||
            chunk->at.count != tensor->shape.count || chunk->shape.count != tensor->shape.count)
            return damaged(err);
        bool empty = false;
        for (int d = 0; d < tensor->shape.count; d++) {
            if (chunk->at.items[d] + chunk->shape.items[d] > tensor->shape.items[d])
                return ms_fail(err, MS_EIO, "a chunk reaches outside it");
            empty |= chunk->shape.items[d] == 0;
        }
        tensor->chunk_count += !empty;
    }
    qsort(tensor->chunks, (size_t)tensor->chunk_count, sizeof *tensor->chunks, compare_places);
    return MS_OK;
}

/* `room` counts down the chunks that may still come. */
static ms_status read_item(ms_pool *pool, const value *about, item *out, int *room, ms_error *err) {
    const value *chunks = field(about, "chunks", MS_PICKLE_LIST);
    int count = chunks && chunks->count ? chunks->count : 1;
    *room -= count;
    if (*room < 0)
        return ms_fail(err, MS_EIO, "there are more than %d chunks, which is the limit", MS_TORCH_MAX_CHUNKS);
    out->chunks = MS_NEW(pool, ms_torch_chunk, count);
    if (!out->chunks)
        return ms_no_memory(err);
    if (!chunks) {
        out->chunk_count = 1;
        return MS_OK;
    }
    const value *properties = field(about, "properties", MS_PICKLE_OBJECT);
    const value *dtype = properties ? ms_torch_item(properties->state, 0, MS_PICKLE_GLOBAL) : NULL;
    dtype = dtype ? dtype : field(properties, "dtype", MS_PICKLE_GLOBAL); /* before PyTorch 2.3 */
    if (!dtype || strncmp(dtype->text, "torch.", 6) != 0 || !read_sizes(about, "size", &out->shape))
        return damaged(err);
    out->dtype = dtype->text + 6;
    return read_chunks(chunks, out, err);
}

static ms_status read_items(ms_torch_index *index, const value *by_name, ms_error *err) {
    int count = by_name->count / 2, room = MS_TORCH_MAX_CHUNKS;
    if (count > MS_TORCH_MAX_NAMES)
        return ms_fail(err, MS_EIO, "it has more than %d names, which is the limit", MS_TORCH_MAX_NAMES);
    index->items = MS_NEW(&index->pool, item, count);
    if (!index->items)
        return ms_no_memory(err);
    for (int i = 0; i < by_name->count; i += 2) {
        if (!is_name(by_name->items[i]))
            return ms_fail(err, MS_EIO, "a name is not text of at most %d bytes", MS_TORCH_MAX_NAME - 1);
        item *next = &index->items[index->count++];
        next->name = by_name->items[i]->text;
        if (read_item(&index->pool, by_name->items[i + 1], next, &room, err) != MS_OK)
            return ms_wrap(err, "'%s'", next->name);
    }
    qsort(index->items, (size_t)count, sizeof(item), compare_names);
    return MS_OK;
}

static ms_status read_place(const value *key, const value *place, const item *owner, ms_error *err) {
    const value *file = field(place, "relative_path", MS_PICKLE_TEXT);
    const value *start = field(place, "offset", MS_PICKLE_INTEGER), *bytes = field(place, "length", MS_PICKLE_INTEGER);
    const value *transforms = field(place, "transform_descriptors", MS_PICKLE_LIST);
    ms_torch_chunk wanted = {0};
    if (!is_name(file) || !start || !bytes || start->integer < 0 || bytes->integer <= 0 ||
        bytes->integer > INT64_MAX - start->integer || (owner->dtype && !read_sizes(key, "offset", &wanted.at)))
        return damaged(err);
    if (strchr(file->text, '/') || strspn(file->text, ".") == strlen(file->text))
        return ms_fail(err, MS_EIO, "the index places it in '%.200s', which is not a file of this folder", file->text);
    if (transforms && transforms->count > 0)
        return ms_fail(err, MS_EIO, "it is compressed or otherwise transformed; save it with no extensions");
    ms_torch_chunk *chunk = bsearch(&wanted, owner->chunks, (size_t)owner->chunk_count, sizeof wanted, compare_places);
    if (chunk)
        *chunk = (ms_torch_chunk){chunk->at, chunk->shape, file->text, start->integer, bytes->integer};
    return MS_OK;
}

static ms_status read_root(ms_torch_index *index, const value *root, ms_error *err) {
    const value *by_name = field(root, "state_dict_metadata", MS_PICKLE_DICT);
    const value *places = field(root, "storage_data", MS_PICKLE_DICT);
    const value *flattened = field(root, "mcore_data", MS_PICKLE_DICT);
    if (!by_name || !places)
        return ms_fail(err, MS_EIO, "this is not the index of a distributed checkpoint");
    MS_TRY(read_items(index, by_name, err));
    if (places->count / 2 > MS_TORCH_MAX_CHUNKS || (flattened && flattened->count / 2 > MS_TORCH_MAX_CHUNKS))
        return ms_fail(err, MS_EIO, "there are more than %d chunks, which is the limit", MS_TORCH_MAX_CHUNKS);
    for (int i = 0; i < places->count; i += 2) {
        const item *owner = find_item(index, field(places->items[i], "fqn", MS_PICKLE_TEXT));
        if (owner && read_place(places->items[i], places->items[i + 1], owner, err) != MS_OK)
            return ms_wrap(err, "'%s'", owner->name);
    }
    for (int i = 0; flattened && i < flattened->count; i += 2) {
        item *owner = find_item(index, flattened->items[i]);
        if (owner && !read_sizes(flattened->items[i + 1], "nd_reformulated_orig_global_shape", &owner->unflattened))
            owner->unflattened.count = 0;
    }
    return MS_OK;
}

ms_status ms_torch_read_index(const char *path, ms_torch_index *out, ms_error *err) {
    ms_pickle pickle;
    MS_TRY(ms_unpickle_file(path, MS_TORCH_INDEX_MAX_VALUES, &out->pool, &pickle, err));
    return read_root(out, pickle.root, err) == MS_OK ? MS_OK : ms_wrap(err, "'%s'", path);
}
