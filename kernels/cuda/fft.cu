/* Fourier transforms. The lines are copied to fp32 scratch memory, where cuFFT may destroy them and one plan reaches
 * them all, and are scaled on the way back. Both copies keep neighbours together. */
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/fft_plans.h"
#include "kernels/cuda/kernel.cuh"
#include "kernels/formulas/fft.h"

using namespace ms;

namespace {

constexpr int THREADS = 256;

/* A thread takes one position of the scratch lines. */
template <bool RESULT>
__global__ void __launch_bounds__(THREADS, 2) copy_lines(const __grid_constant__ ms_fft_args a, float *lines) {
    ms_fft_side side = ms_fft_side_of(&a, RESULT);
    int64_t count = a.outer * a.inner;
    for (int64_t i = thread_index(); i < count * side.length; i += thread_count()) {
        int64_t k = a.inner > 1 ? i / count : i % side.length, line = a.inner > 1 ? i % count : i / side.length;
        int64_t at = (line / a.inner * side.stored + k) * a.inner + line % a.inner;
        for (int part = 0; part < side.parts; part++) {
            float value = 0;
            if (k < side.stored)
                value = RESULT ? lines[i * side.parts + part] : load_float(a.x, a.dtype, at * side.parts + part);
            if (side.is_half)
                value = ms_fft_weigh(&a, k, part, value);
            if (!RESULT)
                lines[i * side.parts + part] = value;
            else if (k < side.stored)
                store_float(a.y, a.dtype, at * side.parts + part, value * a.scale);
        }
    }
}

size_t aligned_bytes(int64_t floats) {
    return ms_aligned((size_t)floats * sizeof(float));
}

} // namespace

ms_status ms_cuda_fft(ms_device *device, const ms_fft_args *a, ms_error *err) {
    ms_cuda *d = ms_cuda_of(device);
    int64_t count = a->outer * a->inner;
    if (count == 0)
        return MS_OK;
    ms_fft_side from = ms_fft_side_of(a, false), to = ms_fft_side_of(a, true);
    size_t in_bytes = aligned_bytes(count * from.length * from.parts);
    size_t out_bytes = aligned_bytes(count * to.length * to.parts), work_bytes = 0;
    ms_cufft_plan *plan = nullptr;
    MS_TRY(ms_cufft_find(d, a, &plan, &work_bytes, err));
    void *scratch;
    MS_TRY(ms_cuda_scratch(d, in_bytes + out_bytes + work_bytes, &scratch, err));
    float *in = (float *)scratch, *out = (float *)((char *)scratch + in_bytes);
    MS_TRY(launch(d, err, copy_lines<false>, {blocks_for(count * from.length, THREADS), THREADS}, *a, in));
    MS_TRY(ms_cufft_run(d, plan, in, out, (char *)out + out_bytes, err));
    return launch(d, err, copy_lines<true>, {blocks_for(count * to.length, THREADS), THREADS}, *a, out);
}
