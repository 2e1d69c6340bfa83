/* Softmax and its gradient. Contiguous lines get a block each; strided ones a thread each, so that either way
 * neighbouring threads read neighbouring elements. */
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/kernel.cuh"
#include "kernels/formulas/lines.h"

using namespace ms;

namespace {

constexpr int MOST_THREADS = 512;

/* A thread's share of one line: elements begin, begin + step, ... before end. */
struct Share {
    int64_t begin, step, end;
    bool with_block;

    __device__ float total(float x) const { return with_block ? block_sum(x) : x; }
    __device__ float largest(float x) const { return with_block ? block_max(x) : x; }
};

__device__ void forward(const ms_softmax_args &a, const Share &s) {
    float top = -INFINITY, sum = 0;
    for (int64_t i = s.begin; i < s.end; i += s.step)
        top = fmaxf(top, load_float(a.x, a.dtype, i));
    top = s.largest(top);
    for (int64_t i = s.begin; i < s.end; i += s.step)
        sum += expf(load_float(a.x, a.dtype, i) - top);
    sum = s.total(sum);
    float log_sum = logf(sum), share = 1 / sum;
    for (int64_t i = s.begin; i < s.end; i += s.step) {
        float shifted = load_float(a.x, a.dtype, i) - top;
        store_float(a.y, a.dtype, i, a.log ? shifted - log_sum : expf(shifted) * share);
    }
}

__device__ void gradient(const ms_softmax_args &a, const Share &s) {
    float sum = 0;
    for (int64_t i = s.begin; i < s.end; i += s.step)
        sum += load_float(a.dy, a.dtype, i) * (a.log ? 1 : load_float(a.y, a.dtype, i));
    sum = s.total(sum);
    for (int64_t i = s.begin; i < s.end; i += s.step) {
        float dy = load_float(a.dy, a.dtype, i), y = load_float(a.y, a.dtype, i);
        store_float(a.dx, a.dtype, i, a.log ? dy - expf(y) * sum : y * (dy - sum));
    }
}

__global__ void __launch_bounds__(MOST_THREADS) softmax(const __grid_constant__ ms_softmax_args a, bool is_gradient) {
    bool with_block = a.inner == 1;
    int64_t first = with_block ? blockIdx.x : thread_index(), step = with_block ? gridDim.x : thread_count();
    for (int64_t line = first; line < a.outer * a.inner; line += step) {
        int64_t start = ms_line_start(line, a.count, a.inner);
        Share share = {start + (with_block ? threadIdx.x : 0), with_block ? blockDim.x : a.inner,
                       start + a.count * a.inner, with_block};
        if (is_gradient)
            gradient(a, share);
        else
            forward(a, share);
    }
}

ms_status run(ms_device *device, const ms_softmax_args &a, bool is_gradient, ms_error *err) {
    unsigned threads = a.inner == 1 ? threads_for(a.count, 8, MOST_THREADS) : 128;
    return launch(ms_cuda_of(device), err, softmax,
                  {blocks_for(a.outer * a.inner, a.inner == 1 ? 1 : threads), threads}, a, is_gradient);
}

} // namespace

ms_status ms_cuda_softmax(ms_device *device, const ms_softmax_args *a, ms_error *err) {
    return run(device, *a, false, err);
}

ms_status ms_cuda_softmax_grad(ms_device *device, const ms_softmax_args *a, ms_error *err) {
    return run(device, *a, true, err);
}
