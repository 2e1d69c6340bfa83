/* Asks the real cuDNN, without a GPU, for an engine for each kind of problem that we would give it. */
#include "kernels/cuda/cudnn.h"

#include <stdio.h>

#define PROPERTIES(name, version, multiprocessors, shared_bytes)                                                       \
    "{\"deviceName\": \"" name "\", \"deviceVer\": " #version ", \"multiProcessorCount\": " #multiprocessors           \
    ", \"maxSharedMemoryPerBlockOptin\": " #shared_bytes ", \"driverVer\": 13000, \"warpSize\": 32,"                   \
    "\"maxSharedMemoryPerBlock\": 49152, \"reservedSharedMemoryPerBlock\": 1024, \"regsPerBlock\": 65536,"             \
    "\"maxRegistersPerSM\": 65536, \"maxCtasPerSM\": 32, \"maxThreadsPerBlock\": 1024, \"maxThreadsPerSM\": 2048,"     \
    "\"maxBlockSize\": [1024, 1024, 64], \"maxGridSize\": [2147483647, 65535, 65535],"                                 \
    "\"totalGlobalMem\": 85017493504, \"smClockRateKHz\": 1410000, \"memClockRateKHz\": 1593000,"                      \
    "\"l2CacheSize\": 41943040, \"pciDeviceId\": 0, \"isTccDriver\": 0, \"supportCoopLaunch\": 1, \"cudaDeviceId\": "  \
    "0}"

static const struct {
    int capability;
    const char *properties;
} gpus[] = {{80, PROPERTIES("NVIDIA A100-SXM4-80GB", 800, 108, 166912)},
            {90, PROPERTIES("NVIDIA H100 80GB HBM3", 900, 132, 232448)},
            {100, PROPERTIES("NVIDIA B200", 1000, 148, 232448)}};

typedef struct problem {
    const char *name;
    ms_cudnn_form form; /* on an H100 */
    ms_dtype dtype;
    int64_t batch, queries, keys, heads, kv_heads, head_size, window, gap;
    bool causal;
} problem;

static const problem problems[] = {
    {"GPT-2", MS_CUDNN_DENSE, MS_BF16, 32, 1024, 1024, 12, 12, 64, 0, 0, true},
    {"grouped heads in one array", MS_CUDNN_DENSE, MS_BF16, 4, 2048, 2048, 32, 8, 128, 0, 2048, true},
    {"a window", MS_CUDNN_DENSE, MS_F16, 1, 8192, 8192, 8, 2, 256, 1024, 0, true},
    {"a window with a memory", MS_CUDNN_DENSE, MS_BF16, 2, 96, 136, 2, 2, 40, 45, 8, true},
    {"BERT", MS_CUDNN_PADDED, MS_BF16, 32, 512, 512, 16, 16, 64, 0, 0, false},
    {"cross-attention", MS_CUDNN_PADDED, MS_F16, 3, 114, 512, 12, 12, 64, 0, 0, false},
    {"causal with padding", MS_CUDNN_PADDED, MS_BF16, 3, 136, 136, 2, 1, 8, 0, 8, true},
    {"GPT-2 on documents", MS_CUDNN_PACKED, MS_BF16, 64, 1024, 1024, 12, 12, 64, 0, 0, true},
    {"Llama on documents", MS_CUDNN_PACKED, MS_BF16, 1, 8192, 8192, 32, 8, 64, 0, 1024, true},
    {"documents with a window", MS_CUDNN_PACKED, MS_F16, 3, 136, 136, 2, 1, 128, 45, 0, true},
};

static ms_attention_args args_of(const problem *p) {
    static const bool given = true;
    return (ms_attention_args){.batch = p->batch,
                               .q_length = p->queries,
                               .k_length = p->keys,
                               .heads = p->heads,
                               .kv_heads = p->kv_heads,
                               .head_size = p->head_size,
                               .causal = p->causal,
                               .scale = 0.125f,
                               .dtype = p->dtype,
                               .q_pitch = p->heads * p->head_size + p->gap,
                               .kv_pitch = p->kv_heads * p->head_size + 2 * p->gap,
                               .key_start.data = p->form == MS_CUDNN_PACKED ? &given : NULL,
                               .key_mask = p->form == MS_CUDNN_PADDED ? &given : NULL,
                               .window = p->window};
}

static ms_status ask(int gpu, const ms_attention_args *a, bool backward, ms_cudnn_form form, ms_error *err) {
    ms_cudnn_call call = {.a = a, .backward = backward, .form = form, .slots = ms_cudnn_slots(a, form)};
    return ms_cudnn_check(gpus[gpu].properties, gpus[gpu].capability, &call, err);
}

/* Every axis is alike. */
typedef struct layer {
    const char *name;
    int axes;
    int64_t batch, groups, in, out;
    ms_conv_axis axis; /* x, y, taps, stride, dilation, low, circular */
} layer;

static const layer layers[] = {
    {"a U-Net's first layer", 2, 16, 1, 3, 32, {256, 256, 3, 1, 1, 1, false}},
    {"a U-Net's periodic layer", 2, 16, 1, 128, 64, {64, 64, 3, 1, 1, 1, true}},
    {"its transpose, with y wrapped", 2, 16, 1, 128, 64, {64, 66, 3, 1, 1, 2, false}},
    {"a U-Net's way up", 2, 16, 1, 64, 128, {64, 32, 2, 2, 1, 0, false}},
    {"a U-Net's head", 2, 16, 1, 32, 1, {256, 256, 1, 1, 1, 0, false}},
    {"a block with a halo at one end", 2, 2, 1, 32, 32, {65, 64, 3, 1, 1, 1, false}},
    {"a ViT's patches", 2, 32, 1, 3, 768, {224, 14, 16, 16, 1, 0, false}},
    {"a ResNet's stem", 2, 32, 1, 3, 64, {224, 112, 7, 2, 1, 3, false}},
    {"depthwise", 2, 8, 96, 1, 1, {56, 56, 7, 1, 1, 3, false}},
    {"a causal dilated line", 1, 4, 1, 64, 64, {4096, 4096, 2, 1, 64, 64, false}},
    {"a volume", 3, 2, 1, 32, 32, {64, 64, 3, 1, 1, 1, false}},
    {"a cropped volume in groups", 3, 1, 3, 5, 7, {19, 7, 3, 2, 2, -1, false}},
    {"a proof", 2, 2, 1, 16, 16, {6, 6, 3, 1, 1, 1, false}},
};

static ms_cudnn_conv call_of(const layer *l, ms_dtype dtype, ms_conv_kind kind) {
    ms_conv_args a = {.batch = l->batch, .groups = l->groups, .in = l->in, .out = l->out, .dtype = dtype};
    for (int i = 0; i < MS_CONV_AXES; i++)
        a.axes[i] = i < MS_CONV_AXES - l->axes ? (ms_conv_axis){1, 1, 1, 1, 1, 0, false} : l->axis;
    return (ms_cudnn_conv){.a = ms_conv_core(a), .kind = kind};
}

/* Gives the number of failures. A y of another size must be refused, or cuDNN's answers say nothing of our sizes. */
static int ask_conv(int gpu, const layer *l, ms_dtype dtype, ms_conv_kind kind) {
    static const char *const results[] = {
        [MS_CONV_FOR_X] = "x", [MS_CONV_FOR_Y] = "y", [MS_CONV_FOR_WEIGHT] = "weight"};
    ms_cudnn_conv call = call_of(l, dtype, kind), wrong = call;
    wrong.a.axes[MS_CONV_AXES - 1].y++;
    ms_error err;
    bool took_wrong = ms_cudnn_check_conv(gpus[gpu].properties, gpus[gpu].capability, &wrong, &err) == MS_OK;
    if (!took_wrong && ms_cudnn_check_conv(gpus[gpu].properties, gpus[gpu].capability, &call, &err) == MS_OK)
        return 0;
    printf("FAILED %s, for %s in %s, on sm_%d: %s\n", l->name, results[kind], ms_dtype_name(dtype),
           gpus[gpu].capability, took_wrong ? "cuDNN took a y that is too long" : err.message);
    return 1;
}

int main(void) {
    int asked = 0, failed = 0;
    ms_error err;
    for (int gpu = 0; gpu < MS_COUNT(gpus); gpu++)
        for (int i = 0; i < 2 * MS_COUNT(problems); i++) {
            const problem *p = &problems[i / 2];
            bool backward = i % 2;
            ms_attention_args a = args_of(p);
            ms_cudnn_form form = ms_cudnn_form_of(&a, backward, gpus[gpu].capability);
            if (form == MS_CUDNN_NONE && gpus[gpu].capability != 90)
                continue;
            asked++;
            if (form != p->form || ask(gpu, &a, backward, form, &err) != MS_OK) {
                printf("FAILED %s, %s, on sm_%d: %s\n", p->name, backward ? "backward" : "forward",
                       gpus[gpu].capability, form == p->form ? err.message : "we would not ask");
                failed++;
            }
        }
    ms_attention_args odd = args_of(&problems[0]);
    odd.head_size = 12;
    if (ask(1, &odd, false, MS_CUDNN_DENSE, &err) == MS_OK) {
        printf("FAILED: cuDNN took heads of size 12, so its answers say nothing\n");
        failed++;
    }
    for (int gpu = 0; gpu < MS_COUNT(gpus); gpu++)
        for (const layer *l = layers; l < layers + MS_COUNT(layers); l++)
            for (ms_dtype dtype = MS_F32; dtype <= MS_F16; dtype++)
                for (ms_conv_kind kind = 0; kind < MS_CONV_KINDS; kind++, asked++)
                    failed += ask_conv(gpu, l, dtype, kind);
    printf("%d graphs, %d failed\n", asked, failed);
    return failed > 0;
}
