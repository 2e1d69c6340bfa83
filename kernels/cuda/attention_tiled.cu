/* Tiled attention, forward. attention_tiled.cuh has the scheme.
 *
 * A few queries, as in decoding, would leave most of a block and of the GPU idle. So a block then takes all the heads
 * that share its keys, the keys are cut into parts, and a second kernel merges those in order. */
#include "kernels/cuda/attention_tiled.cuh"

using namespace ms;
using namespace ms::tiled;

namespace {

constexpr int64_t FEW_QUERIES = 16, LEAST_KEYS_OF_PART = 128;

/* Weights are relative to a score that was once the row's largest, and may grow to 2^SLACK before that is renewed. */
constexpr float SLACK = 6;

template <int SIZE>
using Forward = Shape<SIZE, SIZE <= 128 ? 32 : 16, SIZE == 64 ? 64 : 32>;

/* The blocks with the narrowest heads that a multiprocessor's shared memory holds, and so its registers should. */
#if defined(__CUDA_ARCH__) && (__CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000)
constexpr int NARROW_BLOCKS = 3;
#else
constexpr int NARROW_BLOCKS = 2;
#endif

struct Work {
    Problem p;
    Schedule schedule;
    Packing packing;
    float *parts; /* [lines of lse, parts, head_size + 2]: the sums, the score they are relative to, and the total */
};

/* The softmax of a lane's rows so far. */
template <class S>
struct Softmax {
    static constexpr int COUNT = S::ROWS / 8;
    float top[COUNT], total[COUNT] = {}; /* the total is of this lane's columns only */
    Patch<S::ROWS, S::SIZE> sums;

    __device__ Softmax() {
#pragma unroll
        for (float &x : top)
            x = -INFINITY;
    }

    /* Each row decides for itself, so that its bits do not depend on its neighbours. */
    __device__ void make_room_for(Patch<S::ROWS, S::COLUMNS> &scores, float to_exponent) {
        float largest[COUNT] = {}, shrink[COUNT];
        scores.each([&](float x, int r, int c) { largest[r] = c == 0 ? x : fmaxf(largest[r], x); });
        auto has_outgrown = [&](int r) { return (largest[r] - top[r]) * to_exponent > SLACK; };
        bool any = false;
#pragma unroll
        for (int r = 0; r < COUNT; r++)
            any |= has_outgrown(r);
        if (!__any_sync(ALL_LANES, any))
            return;
#pragma unroll
        for (int r = 0; r < COUNT; r++) {
            largest[r] = row_reduce(largest[r], Max());
            shrink[r] = has_outgrown(r) ? fast_exp2((top[r] - largest[r]) * to_exponent) : 1;
            top[r] = has_outgrown(r) ? largest[r] : top[r];
            total[r] *= shrink[r];
        }
        sums.each([&](float &x, int r, int) { x *= shrink[r]; });
    }

    __device__ float shift(int r) const {
        return top[r] == -INFINITY ? 0 : top[r];
    }

    template <class T>
    __device__ void add(const Problem &p, Patch<S::ROWS, S::COLUMNS> &scores, uint32_t kept, const Element *v) {
        float to_exponent = p.unit * LOG2_E;
        make_room_for(scores, to_exponent);
        /* Neither way has a branch before its product, which the exponentials can then overlap. */
        if (!p.adjusted && p.a.dropout == 0) {
            scores.each([&](float &x, int r, int) {
                x = fast_exp2(fmaf(x, to_exponent, -shift(r) * to_exponent));
                total[r] += x;
            });
            return mix<T, S>(sums, scores, v);
        }
        /* A bias may be so large that only the difference survives scaling. */
        scores.each([&](float &x, int r, int) {
            x = fast_exp2((x - shift(r)) * to_exponent);
            total[r] += x;
        });
        keep_only<false>(scores, kept, 0);
        mix<T, S>(sums, scores, v);
    }
};

template <class T, class S>
__global__ void __launch_bounds__(THREADS, S::SIZE == 64 ? NARROW_BLOCKS : 2) attend(const __grid_constant__ Work w) {
    const Problem &p = w.p;
    const ms_attention_args &a = p.a;
    Element *q = dynamic_shared<Element>(), *stages = q + S::BLOCK * S::PITCH;
    Element *own_q = q + warp_index() * S::ROWS * S::PITCH;
    float *board = (float *)(stages + 2 * S::STAGE) + warp_index() * S::BOARD;
    Place place(w.schedule);
    if (p.skips(place, w.schedule))
        return;
    QueryBlock<S> block(a, place.set, w.schedule.blocks - 1 - place.block, w.packing, stages);
    block.fetch_rows(p, q, a.q, a.q_pitch);

    Softmax<S> softmax;
    auto meet = [&](int key, const Element *k, const Element *v, uint32_t visible) {
        uint32_t kept = a.dropout > 0 ? kept_keys<S::ROWS, S::COLUMNS>(p, block.mask_index + key) : ~0U;
        auto scores = dot_products<T, S>(own_q, k);
        if (p.adjusted)
            adjust<false>(p, scores, {block.row, block.head, block.first, key}, board, [](int, int, float) {});
        if (__any_sync(ALL_LANES, visible != ALL_KEYS<S::COLUMNS>))
            keep_only<false>(scores, visible, -INFINITY);
        softmax.template add<T>(p, scores, kept, v);
    };
    block.sweep(p, stages, place.part, w.schedule.parts, meet);

    Rows y = block.rows(a, a.y, a.heads * a.head_size);
    float shares[S::ROWS / 8];
#pragma unroll
    for (int r = 0; r < S::ROWS / 8; r++) {
        float total = row_reduce(softmax.total[r], Sum()), top = softmax.top[r] * p.unit;
        shares[r] = total == 0 ? 0 : __fdividef(p.dropout_scale, total);
        if (!y.has(block.first + patch_row(r)))
            continue;
        int64_t line = block.line(a, block.first + patch_row(r));
        if (w.parts) {
            float *part = w.parts + (line * w.schedule.parts + place.part) * (a.head_size + 2);
            write_part(part, softmax.sums, r, y.size);
            if (patch_column(0) == 0) {
                part[y.size] = top;
                part[y.size + 1] = total;
            }
        } else if (patch_column(0) == 0) {
            a.lse[line] = top + logf(total);
        }
    }
    if (w.parts)
        return;
    softmax.sums.each([&](float &x, int r, int) { x *= shares[r]; });
    write_rows<T, S>(p, y, block.first, 0, softmax.sums, own_q);
}

/* A thread takes one element of y. */
__global__ void __launch_bounds__(THREADS) merge_parts(const __grid_constant__ Work w) {
    const ms_attention_args &a = w.p.a;
    int64_t size = a.head_size, line = thread_index() / size, column = thread_index() % size;
    if (line >= a.batch * a.heads * a.q_length)
        return;
    const float *first = w.parts + line * w.schedule.parts * (size + 2), *end = first + w.schedule.parts * (size + 2);
    float top = -INFINITY, total = 0, sum = 0;
    for (const float *part = first; part < end; part += size + 2)
        top = fmaxf(top, part[size]);
    top = top == -INFINITY ? 0 : top;
    for (const float *part = first; part < end; part += size + 2) {
        float weight = fast_exp(part[size] - top);
        total += weight * part[size + 1];
        sum += weight * part[column];
    }
    int64_t query = line % a.q_length, head = line / a.q_length % a.heads, row = line / a.q_length / a.heads;
    store_float(a.y, a.dtype, ((row * a.q_length + query) * a.heads + head) * size + column,
                total == 0 ? 0 : sum * w.p.dropout_scale / total);
    if (column == 0)
        a.lse[line] = top + logf(total);
}

template <class T, class S>
ms_status run(ms_cuda *d, const ms_attention_args &a, const bool *done_rows, ms_error *err) {
    size_t shared_bytes = S::template shared_bytes<1>(a);
    if (shared_bytes > d->shared_limit)
        return ms_cuda_plain_attention(&d->base, &a, err);
    bool are_few = a.q_length <= FEW_QUERIES;
    Packing packing;
    if (are_few && !a.bias.data) { /* a patch has the biases of one head */
        packing = {(unsigned)(a.heads / a.kv_heads), 0};
        while (1 << packing.bits < a.q_length)
            packing.bits++;
    }
    int64_t sets = a.batch * a.heads / packing.heads;
    int64_t blocks = ceil_div(((int64_t)(packing.heads - 1) << packing.bits) + a.q_length, S::BLOCK);
    int64_t parts = are_few && !done_rows ? parts_to_fill(d, sets * blocks, a.k_length, LEAST_KEYS_OF_PART) : 1;
    Schedule schedule(d, sets, blocks, parts, 2 * a.k_length * a.head_size);
    Work work = {Problem(a, aligned(a.q, a.k, a.v, a.y), done_rows), schedule, packing, nullptr};
    if (parts == 1)
        return launch(d, err, attend<T, S>, schedule.grid(shared_bytes), work);
    int64_t lines = a.batch * a.heads * a.q_length;
    MS_TRY(ms_cuda_scratch(d, sizeof(float) * (size_t)(lines * parts * (a.head_size + 2)), (void **)&work.parts, err));
    MS_TRY(launch(d, err, attend<T, S>, schedule.grid(shared_bytes), work));
    return launch(d, err, merge_parts, {blocks_for(lines * a.head_size, THREADS), THREADS}, work);
}

} // namespace

ms_status ms_cuda_tiled_attention(ms_device *device, const ms_attention_args *a, const bool *done_rows, ms_error *err) {
    return with_instance(*a, [&](auto type, auto size) {
        return run<decltype(type), Forward<decltype(size)::value>>(ms_cuda_of(device), *a, done_rows, err);
    });
}
