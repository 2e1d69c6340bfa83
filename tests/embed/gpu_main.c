/* A host with its own CUDA stream and buffers, for a GPU or the stand-in. It finds CUDA's functions through the back
 * end that MOONSHARD_CUDA_OBJECT names, so it builds without the toolkit. */
#include "tests/embed/expect.h"
#include "tests/embed/ops.h"

#include <dlfcn.h>
#include <dlpack/dlpack.h>
#include <math.h>

enum {
    NON_BLOCKING = 1,
    TO_GPU = 1,
    TO_HOST = 2,
    WITHIN_GPU = 3,
    NOT_READY = 600,
    ROWS = 6,
    WIDTH = 4,
    COUNT = ROWS * WIDTH
};

static struct {
    int (*cudaGetDeviceCount)(int *), (*cudaSetDevice)(int), (*cudaGetDevice)(int *);
    int (*cudaStreamCreateWithFlags)(void **, unsigned), (*cudaStreamQuery)(void *), (*cudaStreamDestroy)(void *);
    int (*cudaMalloc)(void **, size_t), (*cudaFree)(void *),
        (*cudaMemcpyAsync)(void *, const void *, size_t, int, void *);
} cuda;

static void *stream;
static int gpu, gpu_launches;

static void open_cuda(void) {
    const char *path = getenv("MOONSHARD_CUDA_OBJECT");
    void *object = path ? dlopen(path, RTLD_NOW) : NULL;
    EXPECT(object);
#define FIND(name) EXPECT((*(void **)&cuda.name = dlsym(object, #name)) != NULL)
    FIND(cudaGetDeviceCount), FIND(cudaSetDevice), FIND(cudaGetDevice);
    FIND(cudaStreamCreateWithFlags), FIND(cudaStreamQuery), FIND(cudaStreamDestroy);
    FIND(cudaMalloc), FIND(cudaFree), FIND(cudaMemcpyAsync);
    EXPECT(cuda.cudaGetDeviceCount(&gpu) == 0 &&
           cuda.cudaSetDevice(--gpu) == 0); /* not the one that rank 0 would pick */
    EXPECT(cuda.cudaStreamCreateWithFlags(&stream, NON_BLOCKING) == 0);
}

/* It does not wait, so only work on the same stream is sure to see the values. */
static void *upload(const void *values, size_t bytes) {
    void *memory = NULL;
    EXPECT(cuda.cudaMalloc(&memory, bytes) == 0 && cuda.cudaMemcpyAsync(memory, values, bytes, TO_GPU, stream) == 0);
    return memory;
}

static void download(void *values, const void *memory, size_t bytes) {
    int state = cuda.cudaMemcpyAsync(values, memory, bytes, TO_HOST, stream);
    while (state == 0 && cuda.cudaStreamQuery(stream) == NOT_READY)
        continue;
    EXPECT(state == 0);
}

static ms_status copy(const ms_op_call *call, const ms_array *to, const ms_array *from, ms_error *error) {
    size_t bytes = (size_t)ms_elements(from) * sizeof(float);
    gpu_launches += from->on_gpu;
    if (!from->on_gpu)
        memcpy(to->data, from->data, bytes);
    else if (call->cuda_stream != stream || cuda.cudaMemcpyAsync(to->data, from->data, bytes, WITHIN_GPU, stream) != 0)
        return MS_FAIL(error, MS_EDEVICE, "the copy failed");
    return MS_OK;
}

static ms_status pass_on(const ms_op_call *call, ms_error *error) {
    return copy(call, call->outputs, call->inputs, error);
}

static ms_status pass_back(const ms_op_call *call, ms_error *error) {
    return copy(call, call->input_gradients, call->output_gradients, error);
}

static ms_interp *open_on(const char *device) {
    static const ms_custom_op same = {.size = sizeof same,
                                      .name = "same",
                                      .inputs = {"x"},
                                      .outputs = {"out"},
                                      .placement = "... -> ...",
                                      .kernel = pass_on,
                                      .cuda_kernel = pass_on,
                                      .gradient = pass_back,
                                      .cuda_gradient = pass_back};
    static const char script[] =
        "ms = require 'moonshard'\n"
        "function model(batch)\n"
        "  local x = ms.cast(batch.x, ms.compute_dtype())\n"
        "  local y = ms.same(ms.gate(ms.nn.linear('in', x, 4), ms.param('gain', { 4 }, { init = 1 }), { limit = 50 "
        "}))\n"
        "  return ms.mse_loss(y, x), { y = y } end\n"
        "function start(device, dtype) ms.init { device = device, seed = 1 }\n"
        "  trainer = ms.Trainer { model = model, dtype = dtype, micro_batch_size = 4, optimizer = ms.optim.sgd { lr = "
        "0.5 } } end\n"
        "function step(x) kept = x return trainer:step({ x = ms.from_rows(x) }).loss end\n"
        "function predict(x) return trainer:predict({ x = x }).y, x:rows(2, 2):sum():item() end";
    ms_interp *interp = NULL;
    ms_options options = {.size = sizeof options, .threads = 1, .cuda_stream = stream, .gpu_memory = 64 << 20};
    EXPECT_OK(ms_open(&options, &interp, &err));
    EXPECT_OK(ms_register_op(interp, &gate_op, &err));
    EXPECT_OK(ms_register_op(interp, &same, &err));
    EXPECT_OK(ms_run_string(interp, script, &err));
    EXPECT_OK(ms_call(interp, "start", (ms_any[]){ms_any_text(device)}, 1, NULL, 0, &err));
    return interp;
}

static ms_status step(ms_interp *interp, const ms_array *x, double *loss) {
    ms_tensor *lent = NULL;
    ms_any result = {0};
    EXPECT_OK(ms_lend(interp, x, &lent, &err));
    ms_status status = ms_call(interp, "step", (ms_any[]){ms_any_tensor(lent)}, 1, &result, 1, &err);
    ms_take_back(lent);
    *loss = result.number;
    return status;
}

static void compare_step(ms_interp *on_cpu, ms_interp *on_gpu, ms_array x, size_t bytes, double tolerance) {
    double want, got;
    EXPECT_OK(step(on_cpu, &x, &want));
    x.data = upload(x.data, bytes);
    x.on_gpu = true;
    EXPECT_OK(step(on_gpu, &x, &got));
    printf("loss %.7f on the CPU, %.7f on the GPU\n", want, got);
    EXPECT(fabs(got - want) <= tolerance * want && cuda.cudaFree(x.data) == 0);
}

static void free_upload(DLManagedTensor *managed) {
    EXPECT(cuda.cudaFree(managed->dl_tensor.data) == 0);
    managed->dl_tensor.data = NULL;
}

/* From a DLPack tensor on the GPU into every other element of a float64 buffer there. */
static void compare_prediction(ms_interp *on_cpu, ms_interp *on_gpu, float *values) {
    double want[2 * COUNT] = {0}, got[2 * COUNT];
    ms_array to = {
        .data = want, .type = MS_FLOAT64, .ndim = 2, .shape = {ROWS, WIDTH}, .strides = (int64_t[]){2 * WIDTH, 2}};
    DLManagedTensor from = {
        .dl_tensor = {values, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, (int64_t[]){ROWS, WIDTH}, NULL, 0}};
    static const double zeros[2 * COUNT];
    ms_any results[2][2];
    for (int side = 0; side < 2; side++) {
        ms_interp *interp = side ? on_gpu : on_cpu;
        ms_tensor *x = NULL;
        if (side) {
            from.dl_tensor.data = upload(values, COUNT * sizeof *values);
            from.dl_tensor.device = (DLDevice){kDLCUDA, gpu + 1};
            from.deleter = free_upload;
            EXPECT(ms_from_dlpack(interp, &from, &x, &err) == MS_EDEVICE);
            from.dl_tensor.device.device_id = gpu;
            to.data = upload(zeros, sizeof zeros);
            to.on_gpu = true;
        }
        ms_array view;
        EXPECT_OK(ms_from_dlpack(interp, &from, &x, &err));
        EXPECT(ms_view(x, &view, &err) == MS_OK && view.data == from.dl_tensor.data && view.on_gpu == side);
        EXPECT_OK(ms_call(interp, "predict", (ms_any[]){ms_any_tensor(x)}, 1, results[side], 2, &err));
        EXPECT_OK(ms_copy_out(interp, results[side][0].tensor, &to, &err));
        ms_release(x);
        EXPECT_OK(ms_run_string(interp, "collectgarbage()", &err));
    }
    download(got, to.data, sizeof got);
    for (int i = 0; i < 2 * COUNT; i++)
        EXPECT(fabs(got[i] - want[i]) < 1e-5);
    EXPECT(want[0] != 0 && results[0][1].number == results[1][1].number);
    EXPECT(!from.dl_tensor.data && cuda.cudaFree(to.data) == 0);
}

static void follow_a_buffer(ms_interp *interp) {
    static const float before[] = {1, 2, 3, 4}, after[] = {5, 6, 7, 8};
    ms_array array = {.data = upload(before, sizeof before), .ndim = 2, .shape = {2, 2}, .on_gpu = true};
    ms_tensor *lent = NULL;
    EXPECT_OK(ms_lend(interp, &array, &lent, &err));
    EXPECT_OK(
        ms_run_string(interp, "function keep(x) row = x[2]:reshape { 2, 1 } assert(row:sum():item() == 7) end", &err));
    EXPECT_OK(ms_call(interp, "keep", (ms_any[]){ms_any_tensor(lent)}, 1, NULL, 0, &err));
    EXPECT(cuda.cudaMemcpyAsync(array.data, after, sizeof after, TO_GPU, stream) == 0);
    EXPECT_OK(ms_run_string(interp, "assert(row:sum():item() == 15)", &err));
    ms_take_back(lent);
    EXPECT(cuda.cudaFree(array.data) == 0 && ms_run_string(interp, "row:sum()", &err) == MS_EINVAL);
}

int main(void) {
    open_cuda();
    ms_interp *on_cpu = open_on("cpu"), *on_gpu = open_on("cuda");
    float values[COUNT], huge[COUNT];
    double wide[COUNT], loss;
    for (int i = 0; i < COUNT; i++) {
        wide[i] = values[i] = sinf((float)i);
        huge[i] = 1e6F * values[i];
    }
    const ms_array x = {.data = values, .ndim = 2, .shape = {ROWS, WIDTH}};
    for (int i = 0; i < 3; i++)
        compare_step(on_cpu, on_gpu, x, sizeof values, 1e-5);
    EXPECT(gpu_launches == 3 * 2 * 2); /* steps, microbatches, and both ways */
    compare_step(
        on_cpu, on_gpu,
        (ms_array){
            .data = wide, .type = MS_FLOAT64, .ndim = 2, .shape = {ROWS, WIDTH}, .strides = (int64_t[]){1, ROWS}},
        sizeof wide, 1e-5);

    EXPECT(ms_run_string(on_gpu, "step(kept)", &err) == MS_EINVAL && strstr(err.message, "taken back"));
    EXPECT(step(on_gpu, &(ms_array){.data = huge, .ndim = 2, .shape = {ROWS, WIDTH}}, &loss) == MS_EDATA &&
           strstr(err.message, "beyond the limit"));
    EXPECT(ms_run_string(on_gpu,
                         "ms.Trainer { model = function() return ms.param('w', { 1 << 25 }):sum() end }:evaluate {}",
                         &err) == MS_ENOMEM &&
           strstr(err.message, "the host allows"));
    compare_step(on_cpu, on_gpu, x, sizeof values, 1e-5);
    compare_prediction(on_cpu, on_gpu, values);
    follow_a_buffer(on_gpu);

    EXPECT_OK(ms_run_string(on_cpu, "start('cpu', 'bfloat16')", &err));
    EXPECT_OK(ms_run_string(on_gpu, "start('cuda', 'bfloat16')", &err));
    for (int i = 0; i < 2; i++)
        compare_step(on_cpu, on_gpu, x, sizeof values, 2e-2);

    ms_close(on_cpu);
    ms_close(on_gpu);
    int current = -1;
    EXPECT(cuda.cudaGetDevice(&current) == 0 && current == gpu);
    EXPECT(cuda.cudaStreamQuery(stream) == 0 && cuda.cudaStreamDestroy(stream) == 0);
    puts("a host's stream, buffers and ops agree with the CPU");
    return 0;
}
