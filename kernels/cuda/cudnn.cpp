/* cuDNN's fused attention, with a graph cached for each problem. cuDNN is loaded on first use, so that the rest of the
 * back end runs where it is not installed. */
#include "kernels/cuda/cuda_kernels.h"

#define NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

#include <array>
#include <map>

namespace fe = cudnn_frontend;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;

void *fe::cudnn_dlhandle; /* the front end asks for this; it is set once */

namespace {

enum : int64_t { Q = 1, K, V, Y, LSE, DY, DQ, DK, DV, SEED, OFFSET };
constexpr size_t MAX_GRAPHS = 128;

/* The sizes, then the scale and the dropout rate. */
using Problem = std::tuple<std::array<int64_t, 11>, float, float>;

struct Plan {
    std::shared_ptr<fe::graph::Graph> graph; /* null if cuDNN refused */
    std::string refusal;
};

} // namespace

struct ms_cuda_fused {
    cudnnHandle_t handle = nullptr;
    std::string absence; /* why there is no handle */
    std::map<Problem, Plan> plans;
};

namespace {

void load_cudnn(ms_cuda *d, ms_cuda_fused &fused) {
    static const void *const library = fe::cudnn_dlhandle = dlopen("libcudnn.so.9", RTLD_NOW);
    if (!library) {
        fused.absence = "cuDNN is missing; add the folder of libcudnn.so.9 to LD_LIBRARY_PATH";
        return;
    }
    try {
        fe::detail::get_cuda_symbol(fe::detail::CudaLibrary::CUDART, "cudaMemsetAsync"); /* fail now, not mid-step */
        if (fe::detail::create_handle(&fused.handle) != CUDNN_STATUS_SUCCESS ||
            fe::detail::set_stream(fused.handle, d->stream) != CUDNN_STATUS_SUCCESS)
            fused.absence = "cuDNN did not start: " + fe::detail::get_last_error_string_();
    } catch (const std::runtime_error &problem) {
        fused.absence = problem.what();
    }
}

/* Declares a graph's tensors. cuDNN's order is [batch, heads, length, head_size], whatever the strides. */
struct Builder {
    const ms_attention_args &a;
    fe::graph::Graph &graph;

    Tensor input(int64_t id) const { return shape(graph.tensor(fe::graph::Tensor_attributes()), id); }

    void output(const Tensor &tensor, int64_t id) const { shape(tensor, id)->set_output(true); }

    Tensor shape(const Tensor &tensor, int64_t id) const {
        tensor->set_uid(id).set_name(std::to_string(id));
        if (id == SEED || id == OFFSET) {
            tensor->set_dim({1, 1, 1, 1}).set_stride({1, 1, 1, 1}).set_data_type(fe::DataType_t::INT64);
        } else if (id == LSE) {
            tensor->set_dim({a.batch, a.heads, a.q_length, 1}).set_stride({a.heads * a.q_length, a.q_length, 1, 1});
            tensor->set_data_type(fe::DataType_t::FLOAT);
        } else {
            bool of_keys = id == K || id == V || id == DK || id == DV;
            int64_t length = of_keys ? a.k_length : a.q_length;
            int64_t pitch = of_keys ? a.kv_pitch : id == Q || id == DQ ? a.q_pitch : a.heads * a.head_size;
            tensor->set_dim({a.batch, of_keys ? a.kv_heads : a.heads, length, a.head_size});
            tensor->set_stride({length * pitch, a.head_size, pitch, 1});
        }
        return tensor;
    }

    template <class Options>
    Options options() const {
        Options result;
        result.set_attn_scale(a.scale);
        if (a.causal && a.q_length == a.k_length)
            result.set_causal_mask(true);
        else if (a.causal)
            result.set_causal_mask_bottom_right(true);
        if (a.dropout > 0)
            result.set_dropout(a.dropout, input(SEED), input(OFFSET));
        return result;
    }

    void forward() const {
        auto [y, lse] =
            graph.sdpa(input(Q), input(K), input(V), options<fe::graph::SDPA_attributes>().set_generate_stats(true));
        output(y, Y);
        output(lse, LSE);
    }

    void backward() const {
        auto [dq, dk, dv] = graph.sdpa_backward(input(Q), input(K), input(V), input(Y), input(DY), input(LSE),
                                                options<fe::graph::SDPA_backward_attributes>());
        output(dq, DQ);
        output(dk, DK);
        output(dv, DV);
    }
};

Plan make_plan(cudnnHandle_t handle, const ms_attention_args &a, bool backward) {
    auto graph = std::make_shared<fe::graph::Graph>();
    graph->set_io_data_type(a.dtype == MS_BF16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    Builder builder{a, *graph};
    if (backward)
        builder.backward();
    else
        builder.forward();
    fe::error_t outcome = graph->build(handle, {fe::HeurMode_t::A});
    if (outcome.is_bad())
        return {nullptr, outcome.get_message()};
    return {graph, ""};
}

ms_status find_plan(ms_cuda *d, const ms_attention_args &a, bool backward, Plan **out, ms_error *err) {
    Problem problem{{backward, a.dtype, a.causal, a.batch, a.q_length, a.k_length, a.heads, a.kv_heads, a.head_size,
                     a.q_pitch, a.kv_pitch},
                    a.scale,
                    a.dropout};
    auto &plans = d->fused->plans;
    auto found = plans.find(problem);
    if (found == plans.end()) {
        if (plans.size() == MAX_GRAPHS) {
            MS_TRY(ms_cuda_wait(d, d->stream, err)); /* a graph owns the code of its kernels */
            plans.clear();
        }
        found = plans.emplace(problem, make_plan(d->fused->handle, a, backward)).first;
    }
    *out = &found->second;
    return MS_OK;
}

/* cuDNN reads its seed and offset from device memory. Ranks hold different rows and heads, and must not share masks. */
ms_status write_seed(ms_cuda *d, const ms_attention_args &a, void *seed, void *offset, ms_error *err) {
    uint64_t mixed = a.key.key;
    for (uint64_t part : {a.key.step, (uint64_t)a.first_row, (uint64_t)a.first_head}) {
        mixed = (mixed ^ part) * 0x9e3779b97f4a7c15U;
        mixed ^= mixed >> 32;
    }
    ms_map_args fill = {};
    fill.fn = MS_FN_FILL;
    fill.out.data = seed;
    fill.out.dtype = MS_I64;
    fill.a = (double)(mixed >> 11); /* what a double holds exactly */
    MS_TRY(ms_cuda_map(&d->base, &fill, err));
    return d->base.ops->zero(&d->base, offset, sizeof(int64_t), err);
}

ms_status execute(ms_cuda *d, const ms_attention_args &a, bool backward, fe::graph::Graph &graph, ms_error *err) {
    void *scratch = nullptr;
    MS_TRY(ms_cuda_scratch(d, MS_ALIGNMENT + (size_t)graph.get_workspace_size(), &scratch, err));
    std::unordered_map<int64_t, void *> arrays = {
        {Q, (void *)a.q}, {K, (void *)a.k}, {V, (void *)a.v}, {Y, a.y}, {LSE, a.lse}};
    if (backward)
        arrays.insert({{DY, (void *)a.dy}, {DQ, a.dq}, {DK, a.dk}, {DV, a.dv}});
    if (a.dropout > 0) {
        arrays.insert({{SEED, scratch}, {OFFSET, (char *)scratch + 16}});
        MS_TRY(write_seed(d, a, arrays[SEED], arrays[OFFSET], err));
    }
    fe::error_t outcome = graph.execute(d->fused->handle, arrays, (char *)scratch + MS_ALIGNMENT);
    if (outcome.is_bad())
        return ms_fail(err, MS_EDEVICE, "cuDNN: %s", outcome.get_message().c_str());
    return MS_OK;
}

ms_status attend(ms_cuda *d, const ms_attention_args &a, bool backward, ms_error *err) {
    MS_TRY(ms_cuda_enter(d, err));
    if (!d->fused) {
        d->fused = new ms_cuda_fused;
        load_cudnn(d, *d->fused);
    }
    if (!d->fused->absence.empty())
        return ms_fail(err, MS_EINVAL, "%s", d->fused->absence.c_str());
    Plan *plan = nullptr;
    MS_TRY(find_plan(d, a, backward, &plan, err));
    if (!plan->graph)
        return ms_fail(err, MS_EINVAL, "cuDNN refused: %s", plan->refusal.c_str());
    return execute(d, a, backward, *plan->graph, err);
}

} // namespace

ms_status ms_cuda_fused_attention(ms_cuda *d, const ms_attention_args *a, bool backward, ms_error *err) {
    try {
        return attend(d, *a, backward, err);
    } catch (const std::bad_alloc &) {
        return ms_no_memory(err);
    } catch (const std::exception &problem) {
        return ms_fail(err, MS_EDEVICE, "cuDNN: %s", problem.what());
    }
}

void ms_cuda_close_fused(ms_cuda *d) {
    if (!d->fused)
        return;
    d->fused->plans.clear();
    if (d->fused->handle)
        fe::detail::destroy_handle(d->fused->handle);
    delete d->fused;
    d->fused = nullptr;
}
