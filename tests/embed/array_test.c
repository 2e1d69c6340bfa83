#include "tests/embed/support.h"

#include <dlpack/dlpack.h>
#include <pthread.h>

/* Makes the tensor the global `x`. */
static void give(host *h, ms_tensor *tensor) {
    RUN(*h, "function keep(value) x = value end");
    OK(ms_call(h->interp, "keep", (ms_any[]){ms_any_tensor(tensor)}, 1, NULL, 0, &err));
}

/* Borrowed until the next ms_call. */
static ms_tensor *evaluate(host *h, const char *expression) {
    char code[256];
    ms_any result;
    snprintf(code, sizeof code, "function get() return %s end", expression);
    RUN(*h, code);
    OK(ms_call(h->interp, "get", NULL, 0, &result, 1, &err));
    return result.tensor;
}

static void expect_values(host *h, ms_tensor *tensor, const char *text) {
    give(h, tensor);
    h->output[0] = '\0';
    RUN(*h, "print(x.dtype, table.concat(x.shape, 'x'), table.concat(x:reshape { -1 }:totable(), ' '))");
    h->output[strlen(h->output) - 1] = '\0';
    cr_assert_str_eq(h->output, text);
}

static bool lend_and_expect(host *h, ms_array array, const char *text) {
    ms_tensor *tensor;
    ms_array view;
    OK(ms_lend(h->interp, &array, &tensor, &err));
    expect_values(h, tensor, text);
    OK(ms_view(tensor, &view, &err));
    ms_take_back(tensor);
    RUN_FAILS(*h, "x:sum()", MS_EINVAL, "taken back");
    return view.data == array.data;
}

Test(array, a_dense_buffer_is_lent_without_a_copy) {
    host h;
    open_host(&h);
    float values[] = {1, 2, 3, 4, 5, 6};
    cr_assert(lend_and_expect(&h, (ms_array){.data = values + 1, .ndim = 2, .shape = {2, 2}},
                              "float32\t2x2\t2.0 3.0 4.0 5.0"));
    cr_assert(lend_and_expect(&h, (ms_array){.data = values, .ndim = 2, .shape = {1, 2}, .strides = (int64_t[]){99, 1}},
                              "float32\t1x2\t1.0 2.0"));
    cr_assert(lend_and_expect(&h, (ms_array){.data = &(int64_t){-(1LL << 60) - 1}, .type = MS_INT64},
                              "int64\t\t-1152921504606846977"));
    cr_assert(lend_and_expect(
        &h, (ms_array){.data = (uint16_t[]){0x3f80, 0xc020}, .type = MS_BFLOAT16, .ndim = 1, .shape = {2}},
        "bfloat16\t2\t1.0 -2.5"));
    cr_assert(lend_and_expect(&h, (ms_array){.data = &(uint16_t){0x3e00}, .type = MS_FLOAT16}, "float16\t\t1.5"));
    ms_close(h.interp);
}

Test(array, strided_float64_unaligned_and_empty_buffers_are_converted) {
    host h;
    open_host(&h);
    double wide[] = {1, 2, 3, 4, 5, 6, 7, 8};
    int32_t whole[] = {1, 2, 3, 4, 5, 6};
    _Alignas(float) char bytes[5];
    memcpy(bytes + 1, &(float){2.5F}, sizeof(float));
    cr_assert_not(lend_and_expect(&h, (ms_array){.data = wide, .type = MS_FLOAT64, .ndim = 1, .shape = {2}},
                                  "float32\t2\t1.0 2.0"));
    lend_and_expect(
        &h,
        (ms_array){
            .data = wide + 4, .type = MS_FLOAT64, .ndim = 3, .shape = {2, 2, 2}, .strides = (int64_t[]){1, -4, 2}},
        "float32\t2x2x2\t5.0 7.0 1.0 3.0 6.0 8.0 2.0 4.0");
    lend_and_expect(
        &h, (ms_array){.data = whole, .type = MS_INT32, .ndim = 2, .shape = {3, 2}, .strides = (int64_t[]){1, 3}},
        "int32\t3x2\t1 4 2 5 3 6");
    lend_and_expect(&h, (ms_array){.data = whole, .type = MS_INT32, .ndim = 1, .shape = {3}, .strides = (int64_t[]){0}},
                    "int32\t3\t1 1 1");
    cr_assert_not(lend_and_expect(&h, (ms_array){.data = bytes + 1}, "float32\t\t2.5"));
    lend_and_expect(&h, (ms_array){.ndim = 1}, "float32\t0\t");
    ms_close(h.interp);
}

static ms_status negate(ms_interp *interp, void *user, const ms_any *args, int n_args, ms_error *error) {
    (void)interp, (void)args, (void)n_args, (void)error;
    *(double *)user *= -1;
    return MS_OK;
}

static ms_status change_and_view(ms_interp *interp, void *user, const ms_any *args, int n_args, ms_error *error) {
    (void)n_args;
    ms_array view;
    *(double *)user = 7;
    ms_status status = ms_view(args[0].tensor, &view, error);
    return status != MS_OK ? status : ms_return(interp, ms_any_number(*(float *)view.data), error);
}

Test(array, a_view_of_a_converted_loan_is_current_until_its_interpreter_closes) {
    host h;
    open_host(&h);
    double wide = 1;
    ms_tensor *lent;
    OK(ms_lend(h.interp, &(ms_array){.data = &wide, .type = MS_FLOAT64}, &lent, &err));
    OK(ms_register(h.interp, "change_and_view", change_and_view, &wide, &err));
    give(&h, lent);
    RUN(h, "assert(x:item() == 1 and change_and_view(x) == 7)");
    ms_close(h.interp);
    FAILS(ms_view(lent, &(ms_array){0}, &err), MS_EINVAL, "its interpreter was closed");
    open_host(&h); /* perhaps at the same address */
    FAILS(ms_call(h.interp, "print", (ms_any[]){ms_any_tensor(lent)}, 1, NULL, 0, &err), MS_EINVAL, "another");
    ms_close(h.interp);
    ms_take_back(lent);
}

Test(array, a_loan_follows_its_buffer_whether_or_not_it_is_converted) {
    host h;
    open_host(&h);
    RUN(h, LINE_FITTING);
    float narrow[] = {1, 2};
    double wide[] = {3, 4};
    ms_tensor *lent[2];
    ms_any loss;
    OK(ms_lend(h.interp, &(ms_array){.data = narrow, .ndim = 1, .shape = {2}}, &lent[0], &err));
    OK(ms_lend(h.interp, &(ms_array){.data = wide, .type = MS_FLOAT64, .ndim = 1, .shape = {2}}, &lent[1], &err));
    give(&h, lent[1]);
    RUN(h, "row, copy = x[2], ms.tensor(x)");
    narrow[1] = 0;
    wide[1] = 1;
    OK(ms_call(h.interp, "step", (ms_any[]){ms_any_tensor(lent[0]), ms_any_tensor(lent[1])}, 2, &loss, 1, &err));
    cr_assert_eq(loss.number, 5);
    OK(ms_register(h.interp, "negate", negate, &wide[1], &err));
    RUN(h, "assert(math.abs(trainer:param('w'):item() - 0.3) < 1e-6)\n"
           "assert(row:item() == 1) negate() assert(row:item() == -1 and copy[2]:item() == 4)");
    ms_take_back(lent[0]);
    ms_take_back(lent[1]);
    ms_close(h.interp);
}

Test(array, every_use_of_a_buffer_that_was_taken_back_is_an_error_and_the_next_step_works) {
    host h;
    open_host(&h);
    RUN(h, LINE_FITTING);
    float *values = memcpy(malloc(2 * sizeof(float)), (float[]){1, 2}, 2 * sizeof(float));
    ms_tensor *lent;
    OK(ms_lend(h.interp, &(ms_array){.data = values, .ndim = 1, .shape = {2}}, &lent, &err));
    give(&h, ms_retain(lent));
    RUN(h, "row, shaped, copy = x[2], x:reshape { 2, 1 }, x + 0 assert(step(x, x) == 2.5)\n"
           "holder = ms.Trainer { model = function() return ms.sum(x) end } assert(holder:evaluate({}).loss == 3)");
    ms_take_back(lent);
    values[0] = values[1] = 100;
    free(values);

    const char *const uses[] = {"step(x, x)", "trainer:step(trainer.last_batch)",
                                "row:item()", "shaped:totable()",
                                "x:bytes()",  "ms.print(x)",
                                "y = x + 1",  "trainer:set_param('w', x:rows(1, 1))"};
    for (size_t i = 0; i < sizeof uses / sizeof *uses; i++)
        RUN_FAILS(h, uses[i], MS_EINVAL, ": the host has taken back the buffer");
    ms_array view;
    FAILS(ms_view(lent, &view, &err), MS_EINVAL, "taken back");
    FAILS(ms_copy_out(h.interp, lent, &(ms_array){.data = (float[2]){0}, .ndim = 1, .shape = {2}}, &err), MS_EINVAL,
          "taken back");
    RUN(h, "assert(step(copy, copy) == 0.625 and holder:evaluate({}).loss == 3)");
    ms_close(h.interp);
    ms_release(lent);
}

Test(array, a_tensor_is_copied_out_in_any_type_and_layout) {
    host h;
    open_host(&h);
    ms_tensor *x = evaluate(&h, "ms.tensor({ { 1, 2 }, { 3, 4.5 } }, 'bfloat16')");
    double wide[6] = {9, 9, 9, 9, 9, 9};
    OK(ms_copy_out(
        h.interp, x,
        &(ms_array){.data = wide, .type = MS_FLOAT64, .ndim = 2, .shape = {2, 2}, .strides = (int64_t[]){1, 3}}, &err));
    cr_assert_arr_eq(wide, ((double[]){1, 3, 9, 2, 4.5, 9}), sizeof wide);
    int32_t whole[4];
    OK(ms_copy_out(h.interp, x, &(ms_array){.data = whole, .type = MS_INT32, .ndim = 2, .shape = {2, 2}}, &err));
    cr_assert_arr_eq(whole, ((int32_t[]){1, 2, 3, 4}), sizeof whole);
    FAILS(ms_copy_out(h.interp, x, &(ms_array){.data = whole, .ndim = 1, .shape = {4}}, &err), MS_ESHAPE,
          "is [2, 2], but");
    OK(ms_copy_out(h.interp, evaluate(&h, "ms.tensor(16777217, 'int32')"),
                   &(ms_array){.data = wide, .type = MS_FLOAT64}, &err));
    cr_assert_eq(wide[0], 16777217);
    ms_close(h.interp);
}

Test(array, a_bad_description_or_a_strangers_tensor_is_refused) {
    host h, other;
    open_host(&h);
    open_host(&other);
    float value = 0;
    ms_tensor *t = NULL;
    FAILS(ms_lend(h.interp, &(ms_array){.data = &value, .type = 7}, &t, &err), MS_EDTYPE, "not an ms_type");
    FAILS(ms_lend(h.interp, &(ms_array){.data = &value, .ndim = 9}, &t, &err), MS_ESHAPE, "not 9");
    FAILS(ms_lend(h.interp, &(ms_array){.data = &value, .ndim = 1, .shape = {-1}}, &t, &err), MS_ESHAPE, "[-1]");
    FAILS(ms_lend(h.interp, &(ms_array){.ndim = 1, .shape = {2}}, &t, &err), MS_EINVAL, "no data");
    FAILS(ms_lend(h.interp, &(ms_array){.data = &value, .ndim = 1, .shape = {3}, .strides = &(int64_t){INT64_MAX}}, &t,
                  &err),
          MS_EINVAL, "stride");
    FAILS(ms_lend(h.interp, &(ms_array){.data = &value, .on_gpu = true}, &t, &err), MS_EDEVICE, "ms.init");
    cr_assert_null(t);
    FAILS(ms_call(h.interp, "print", (ms_any[]){ms_any_tensor(evaluate(&other, "ms.ones { 2 }"))}, 1, NULL, 0, &err),
          MS_EINVAL, "belongs to another interpreter");
    ms_close(h.interp);
    ms_close(other.interp);
}

static void count_deletion(DLManagedTensor *managed) {
    ++*(int *)managed->manager_ctx;
}

Test(dlpack, an_import_shares_memory_until_its_last_use_or_is_converted_at_once) {
    host h;
    open_host(&h);
    int deletions = 0;
    float values[] = {0, 1, 2, 3, 4};
    DLManagedTensor theirs = {{values, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, (int64_t[]){2, 2}, NULL, sizeof(float)},
                              &deletions,
                              count_deletion};
    ms_tensor *tensor;
    ms_array view;
    OK(ms_from_dlpack(h.interp, &theirs, &tensor, &err));
    OK(ms_view(tensor, &view, &err));
    cr_assert_eq(view.data, values + 1);
    expect_values(&h, tensor, "float32\t2x2\t1.0 2.0 3.0 4.0");
    ms_release(tensor);
    RUN(h, "x = x[2] collectgarbage()");
    cr_assert_eq(deletions, 0);
    RUN(h, "x = nil collectgarbage()");
    cr_assert_eq(deletions, 1);

    theirs.dl_tensor.strides = (int64_t[]){1, 2};
    OK(ms_from_dlpack(h.interp, &theirs, &tensor, &err));
    cr_assert_eq(deletions, 2);
    expect_values(&h, tensor, "float32\t2x2\t1.0 3.0 2.0 4.0");
    ms_release(tensor);

    theirs.dl_tensor.device.device_type = kDLMetal;
    FAILS(ms_from_dlpack(h.interp, &theirs, &tensor, &err), MS_EDEVICE, "device type 8");
    theirs.dl_tensor.dtype.code = kDLComplex;
    FAILS(ms_from_dlpack(h.interp, &theirs, &tensor, &err), MS_EDTYPE, "type code 5");
    ms_close(h.interp);
    cr_assert_eq(deletions, 2);
}

static void *run_deleter(void *managed) {
    ((DLManagedTensor *)managed)->deleter(managed);
    return NULL;
}

Test(dlpack, an_export_outlives_its_interpreter_and_a_loan) {
    host h;
    open_host(&h);
    DLManagedTensor *shared, *copied;
    ms_array view;
    ms_tensor *tensor = evaluate(&h, "ms.tensor({ { 1, 2, 3 }, { 4, 5, 6 } }, 'int32')");
    OK(ms_to_dlpack(h.interp, tensor, &shared, &err));
    OK(ms_view(tensor, &view, &err));
    float value = 7;
    OK(ms_lend(h.interp, &(ms_array){.data = &value}, &tensor, &err));
    OK(ms_to_dlpack(h.interp, tensor, &copied, &err));
    ms_take_back(tensor);
    value = 0;
    ms_close(h.interp);

    const DLTensor *t = &shared->dl_tensor;
    cr_assert(t->data == view.data && t->device.device_type == kDLCPU && t->dtype.code == kDLInt &&
              t->dtype.bits == 32);
    cr_assert(t->ndim == 2 && t->shape[0] == 2 && t->shape[1] == 3 && t->strides[0] == 3 && t->strides[1] == 1);
    cr_assert(((int32_t *)t->data)[5] == 6 && *(float *)copied->dl_tensor.data == 7);
    pthread_t thread;
    cr_assert_eq(pthread_create(&thread, NULL, run_deleter, shared), 0);
    run_deleter(copied);
    pthread_join(thread, NULL);
}
