#include "vm/text/nanogpt.h"

#include "vm/files/pickle.h"

#include <string.h>

static ms_status find_size(const char *path, ms_pool *pool, int64_t *size, ms_error *err) {
    ms_pickle pickle;
    MS_TRY(ms_unpickle_file(path, MS_PICKLE_MAX_VALUES, pool, &pickle, err));
    for (int i = 0; pickle.root->kind == MS_PICKLE_DICT && i + 1 < pickle.root->count; i += 2) {
        const ms_pickle_value *key = pickle.root->items[i], *value = pickle.root->items[i + 1];
        if (key->kind == MS_PICKLE_TEXT && strcmp(key->text, "vocab_size") == 0 && value->kind == MS_PICKLE_INTEGER) {
            *size = value->integer;
            return MS_OK;
        }
    }
    return ms_fail(err, MS_EDATA,
                   "'%s' has no integer 'vocab_size', which nanoGPT's meta.pkl needs; fix or remove the file", path);
}

ms_status ms_nanogpt_vocabulary(const char *path, int64_t *size, ms_error *err) {
    ms_pool pool = {0};
    ms_status status = find_size(path, &pool, size, err);
    ms_pool_free(&pool);
    return status;
}
