#include "vm/files/background.h"

#include "vm/base/thread_env.h"
#include "vm/files/checkpoint.h"

#include <signal.h>
#include <string.h>

typedef struct ms_background_task {
    const char *path; /* to remove; else NULL */
    ms_stored_tensor *tensor;
    const char *data, *weight;
    size_t first_digit;
    struct ms_background_task *next;
} task;

static ms_status add(ms_background *b, task given, ms_error *err) {
    task *t = MS_NEW(&b->pool, task, 1);
    if (!t)
        return ms_no_memory(err);
    *t = given;
    *(b->last ? &b->last->next : &b->first) = t;
    b->last = t;
    return MS_OK;
}

ms_status ms_background_add_tensor(ms_background *b, ms_stored_tensor *tensor, const void *data, const char *weight,
                                   ms_error *err) {
    if (weight && !(weight = ms_pool_string(&b->pool, weight)))
        return ms_no_memory(err);
    MS_TRY(add(b, (task){.tensor = tensor, .data = data, .weight = weight, .first_digit = b->n_digits}, err));
    b->n_digits += ((size_t)tensor->bytes + MS_BLOCK_BYTES - 1) / MS_BLOCK_BYTES * MS_CHECKSUM_DIGITS;
    return MS_OK;
}

ms_status ms_background_add_removal(ms_background *b, const char *path, ms_error *err) {
    const char *own = ms_pool_string(&b->pool, path);
    return own ? add(b, (task){.path = own}, err) : ms_no_memory(err);
}

static ms_status write_tensor(ms_background *b, const task *t, ms_error *err) {
    char *digits = b->digits + t->first_digit;
    for (size_t at = 0, all = (size_t)t->tensor->bytes; at < all; at += MS_BLOCK_BYTES, digits += MS_CHECKSUM_DIGITS) {
        if (b->cancelled)
            return ms_fail(err, MS_EINTERRUPT, "writing '%s' was cancelled", b->shard.file.path);
        size_t bytes = all - at < MS_BLOCK_BYTES ? all - at : MS_BLOCK_BYTES;
        if (t->weight && !ms_weights_are_finite(t->data + at, bytes, t->tensor->desc.dtype))
            return ms_fail(err, MS_EDATA,
                           "'%s' is not finite, and this save would replace good checkpoints; resume from those, or "
                           "save to an empty folder",
                           t->weight);
        ms_checksum(t->data + at, bytes, digits);
        MS_TRY(ms_safetensors_append(&b->shard, t->tensor, t->data + at, bytes, err));
    }
    return MS_OK;
}

static ms_status do_tasks(ms_background *b, ms_error *err) {
    for (const task *t = b->first; t; t = t->next)
        MS_TRY(t->path ? ms_remove(t->path, err) : write_tensor(b, t, err));
    return b->shard.file.path ? ms_safetensors_commit(&b->shard, err) : MS_OK;
}

static ms_status write_receipt(ms_background *b, ms_error *err) {
    bool failed = b->error.code != MS_OK;
    const char *text = failed ? b->error.message : b->digits;
    MS_TRY(ms_file_write(&b->receipt, 0, failed ? "-" : "+", 1, err));
    MS_TRY(ms_file_write(&b->receipt, 1, text, strlen(text), err));
    return ms_file_commit(&b->receipt, err);
}

static void *work(void *user) {
    ms_background *b = user;
    ms_thread_env env; /* for the language of errors */
    ms_thread_env_reset(&env);
    ms_error err;
    if (do_tasks(b, &err) != MS_OK)
        b->error = err;
    ms_file_close(&b->shard.file); /* on a full disk, this makes room for the receipt */
    if (b->receipt.path && write_receipt(b, &err) != MS_OK && b->error.code == MS_OK)
        b->error = err;
    ms_file_close(&b->receipt);
    ms_thread_env_restore(&env);
    b->done = true;
    return NULL;
}

ms_status ms_background_start(ms_background *b, ms_error *err) {
    if (!(b->digits = MS_NEW(&b->pool, char, b->n_digits + 1)))
        return ms_no_memory(err);
    sigset_t all, before; /* the host's signals stay with its own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    b->started = pthread_create(&b->thread, NULL, work, b) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return b->started ? MS_OK : ms_fail(err, MS_ENOMEM, "cannot start a thread to write a save; raise `ulimit -u`");
}

void ms_background_wait(ms_background *b) {
    if (b->started)
        pthread_join(b->thread, NULL);
    b->started = false;
}

void ms_background_reset(ms_background *b) {
    b->cancelled = true;
    ms_background_wait(b);
    ms_safetensors_close(&b->shard);
    ms_file_close(&b->receipt);
    ms_pool_free(&b->pool);
    *b = (ms_background){0};
}
