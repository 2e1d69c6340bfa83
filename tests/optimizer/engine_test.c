/* What a Lua script cannot see: the calls that a step makes of its device, and its dependence on threads. */
#include "kernels/cpu/cpu.h"
#include "vm/runtime/optimizer.h"

#include <criterion/criterion.h>
#include <math.h>
#include <stdio.h>

#define OK(call) cr_assert_eq(call, MS_OK, "%s", err.message)

enum { MOST_TENSORS = 40 };

static ms_error err;
static ms_device_ops real, spy;
static int allocations, syncs, uploads, copies;
static size_t pretended_free_bytes = SIZE_MAX;

static ms_status spy_alloc(ms_device *d, size_t bytes, void **out, ms_error *error) {
    allocations++;
    return real.alloc(d, bytes, out, error);
}

static ms_status spy_sync(ms_device *d, ms_error *error) {
    syncs++;
    return real.sync(d, error);
}

static ms_status spy_upload(ms_device *d, void *to, const void *from, size_t bytes, ms_error *error) {
    uploads++;
    return real.upload(d, to, from, bytes, error);
}

static ms_status spy_copy(ms_device *d, void *to, const void *from, size_t bytes, ms_error *error) {
    copies++;
    return real.copy(d, to, from, bytes, error);
}

static size_t spy_free_bytes(ms_device *d) {
    (void)d;
    return pretended_free_bytes;
}

typedef struct rig {
    ms_context *ctx;
    ms_scope *scope;
    ms_optimizer *optimizer;
    ms_parameter parameters[MOST_TENSORS];
    int count;
    int64_t size;
} rig;

static void bind_weights(rig *r, int i, ms_entry *entry) {
    ms_tensor *tensor;
    entry->whole = MS_DESC(MS_F32, r->size);
    OK(ms_tensor_new(r->ctx->device, &entry->whole, &tensor, &err));
    for (int64_t k = 0; k < r->size; k++)
        ((float *)tensor->data)[k] = sinf((float)(k + i));
    ms_entry_bind(entry, tensor);
    ms_tensor_release(tensor);
}

static ms_status set_up(rig *r, int threads, int count, int64_t size) {
    ms_device *cpu;
    OK(ms_cpu_open(&(ms_device_options){.threads = threads}, &cpu, &err));
    spy = real = *cpu->ops;
    spy.alloc = spy_alloc;
    spy.sync = spy_sync;
    spy.upload = spy_upload;
    spy.copy = spy_copy;
    spy.free_bytes = spy_free_bytes;
    cpu->ops = &spy;
    *r = (rig){.count = count, .size = size};
    OK(ms_context_new(NULL, cpu, NULL, &r->ctx, &err));
    OK(ms_scope_new(NULL, &r->scope, &err));
    for (int i = 0; i < count; i++) {
        char name[16];
        ms_entry *entry;
        snprintf(name, sizeof name, "p%d", i);
        OK(ms_scope_entry(r->scope, name, &entry, &err));
        bind_weights(r, i, entry);
        r->parameters[i] = (ms_parameter){entry->name, 1, 1};
    }
    const ms_optimizer_config config = {
        .parameters = r->parameters,
        .count = count,
        .rule = {MS_LAMB, .beta1 = 0.9, .beta2 = 0.999, .epsilon = 1e-6, .clip = 1, .divisor = 1},
        .loss_scale = 1,
        .rings = {MS_RING_DP, MS_RING_NONE, MS_RING_NONE, MS_RING_TP, MS_RING_WORLD},
        .alignment = MS_ALIGNMENT,
    };
    return ms_optimizer_new(r->ctx, r->scope, &config, &r->optimizer, &err);
}

static void tear_down(rig *r) {
    ms_optimizer_free(r->optimizer);
    ms_scope_release(r->scope);
    ms_context_free(r->ctx);
}

static ms_status step(rig *r, const ms_fault *fault) {
    OK(ms_optimizer_begin(r->optimizer, false, &err));
    for (int i = r->count - 1; i >= 0; i--) {
        for (int64_t k = 0; k < r->size; k++)
            ms_optimizer_gradient(r->optimizer, i)[k] = cosf((float)(3 * k + i));
        OK(ms_optimizer_ready(r->optimizer, i, &err));
    }
    const ms_hyper hyper = {.lr = 0.1, .weight_decay = 0.01, .update = true};
    return ms_optimizer_update(r->optimizer, &hyper, fault, NULL, &err);
}

static float *weights(const rig *r, int i) {
    return ms_scope_at(r->scope, i)->tensor->data;
}

Test(optimizer, a_step_neither_allocates_nor_waits_nor_moves_tensors) {
    rig r;
    OK(set_up(&r, 1, MOST_TENSORS, 33));
    allocations = syncs = uploads = copies = 0;
    for (int i = 0; i < 3; i++)
        OK(step(&r, NULL));
    cr_assert_eq(allocations + syncs + uploads + copies, 0);
    for (int i = 0; i < r.count; i++)
        cr_assert_eq((uintptr_t)ms_optimizer_gradient(r.optimizer, i) % MS_ALIGNMENT, 0);
    tear_down(&r);
}

Test(optimizer, the_result_has_the_same_bits_on_any_number_of_threads) {
    rig one, three;
    OK(set_up(&one, 1, 3, 300007));
    OK(set_up(&three, 3, 3, 300007));
    for (int i = 0; i < 2; i++) {
        OK(step(&one, NULL));
        OK(step(&three, NULL));
    }
    cr_assert_neq(weights(&one, 0)[1], sinf(1));
    for (int i = 0; i < one.count; i++)
        cr_assert_arr_eq(weights(&one, i), weights(&three, i), (size_t)one.size * sizeof(float));
    tear_down(&one);
    tear_down(&three);
}

Test(optimizer, a_raised_fault_skips_the_update) {
    rig r;
    ms_update_result result;
    OK(set_up(&r, 1, 1, 7));
    OK(step(&r, &(ms_fault){.raised = 1}));
    ms_optimizer_result(r.optimizer, &result);
    cr_assert(result.faulted && result.skipped && result.updates == 0);
    cr_assert_eq(weights(&r, 0)[1], sinf(1));
    tear_down(&r);
}

Test(optimizer, follows_a_parameter_to_new_storage_and_refuses_another_shape) {
    rig moved, still;
    OK(set_up(&moved, 1, 2, 7));
    OK(set_up(&still, 1, 2, 7));
    bind_weights(&moved, 1, ms_scope_at(moved.scope, 1));
    OK(step(&moved, NULL));
    OK(step(&still, NULL));
    cr_assert_arr_eq(weights(&moved, 1), weights(&still, 1), 7 * sizeof(float));

    moved.size = 5;
    bind_weights(&moved, 1, ms_scope_at(moved.scope, 1));
    cr_assert_eq(step(&moved, NULL), MS_ESHAPE);
    cr_assert_not_null(strstr(err.message, "'p1' as float32[7] on the cpu, but it is now float32[5]"));
    tear_down(&moved);
    tear_down(&still);
}

Test(optimizer, a_size_beyond_free_memory_is_refused_with_the_sizes) {
    rig r;
    pretended_free_bytes = 2 << 20;
    cr_assert_eq(set_up(&r, 1, 1, 1 << 18), MS_ENOMEM);
    cr_assert_not_null(strstr(err.message, "needs 3.0 MiB on the cpu (1.0 MiB of gradients, 2.0 MiB of moments"), "%s",
                       err.message);
    cr_assert_not_null(strstr(err.message, "2.0 MiB is free"));
    tear_down(&r);
}
