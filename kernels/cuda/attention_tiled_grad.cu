/* The gradient of tiled attention. attention_tiled.cuh has the scheme.
 *
 * One kernel streams the keys past the queries, for dq and the bias's gradient. Another streams the queries past the
 * keys, for dk and dv. Each makes the scores again, which is seven products in place of five, but no two blocks add to
 * one number, so every sum has a fixed order. */
#include "kernels/cuda/attention_tiled.cuh"

using namespace ms;
using namespace ms::tiled;

namespace {

constexpr int64_t LEAST_QUERIES_OF_PART = 256;
constexpr int64_t MOST_BIAS_BLOCKS = 8; /* of a head in one launch, where its queries share their biases */

template <int SIZE>
using Backward = Shape<SIZE, SIZE == 64 ? 32 : 16, 4096 / SIZE>;

/* The columns of dk and dv that a block makes. Registers hold no more, so wider heads take two blocks. */
template <class S>
constexpr int KEY_COLUMNS = lesser(S::SIZE, 128);

/* What the first kernel leaves for the second about each query and head. It travels in the spare line of q's row. */
struct alignas(16) Note {
    float lse;   /* 0 in place of -infinity */
    float level; /* y . dy, which the softmax's gradient subtracts */
    Span seen;
};

struct QueryWork {
    Problem p;
    Schedule schedule;
    Note *notes; /* like lse */
    int first_block;
    bool through_cap; /* false makes the bias's gradient right under a cap, and dq wrong */
    float *bias_sums; /* the gradient, or [warps of a head, batch, heads, width] if queries share; may be NULL */
};

struct KeyWork {
    Problem p;
    Schedule schedule;
    const Note *notes;
    float *parts; /* [2, parts, batch, k_length, kv_heads, head_size], or NULL for dk and dv themselves */
};

/* Turns a patch's products q . k into its weights before dropout, and the products dy . v into the gradient of its
 * scores. note(r, c) is that of an element's query. */
template <bool KEYS_ARE_ROWS, int ROWS, int COLUMNS, class NoteOf>
__device__ inline void differentiate(const Problem &p, Patch<ROWS, COLUMNS> &scores, Patch<ROWS, COLUMNS> &slopes,
                                     Corner at, uint32_t visible, uint32_t kept, bool through_cap, float *board,
                                     NoteOf note) {
    if (p.a.dropout > 0)
        keep_only<KEYS_ARE_ROWS>(slopes, kept, 0);
    slopes.each([&](float &x, int r, int c) { x = fmaf(x, p.dropout_scale, -note(r, c).level); });
    if (p.adjusted) {
        adjust<KEYS_ARE_ROWS>(p, scores, at, board,
                              [&](int r, int c, float slope) { slopes.at[r][c] *= through_cap ? slope : 1; });
        scores.each([&](float &x, int r, int c) { x -= note(r, c).lse; });
    }
    if (__any_sync(ALL_LANES, visible != ALL_KEYS<(KEYS_ARE_ROWS ? ROWS : COLUMNS)>))
        keep_only<KEYS_ARE_ROWS>(scores, visible, -INFINITY);
    float to_exponent = p.unit * LOG2_E, of_lse = p.adjusted ? 0 : -LOG2_E;
    scores.each([&](float &x, int r, int c) {
        x = fast_exp2(fmaf(x, to_exponent, note(r, c).lse * of_lse));
        slopes.at[r][c] *= x;
    });
}

/* Adds the patch's gradient on the board to `sums`, the head's or the warp's own: one number for each score, key or
 * distance. */
MS_OUT_OF_LINE void add_bias_gradient(const ms_attention_args &a, Corner at, int queries, int keys, const float *board,
                                      float *sums) {
    const ms_score_bias &bias = a.bias;
    int skew = bias.by_distance, first = at.key + skew * ((int)a.q_length - 1 - at.query), pitch = keys + 4;
    int lines = lesser(queries, (int)a.q_length - at.query), key = lane_index();
    __syncwarp();
    if (bias.queries > 1) {
        for (int line = 0; line < lines; line++)
            if (key < keys && first + key - skew * line < bias.width)
                sums[(at.query + line) * bias.width + first + key - skew * line] = board[line * pitch + key];
        return;
    }
    for (int i = key - skew * (lines - 1); i < keys && first + i < bias.width; i += WARP) {
        float sum = 0;
#pragma unroll 4
        for (int line = 0; line < lines; line++)
            sum += (unsigned)(i + skew * line) < (unsigned)keys ? board[line * pitch + i + skew * line] : 0;
        sums[first + i] += sum;
    }
}

template <class T, class S>
__device__ inline float dot_of_rows(const Element *x, const Element *y) {
    float sum = 0, of_x[LINE], of_y[LINE];
#pragma unroll 2
    for (int i = 0; i < S::SIZE; i += LINE) {
        load((const T *)x + i, of_x);
        load((const T *)y + i, of_y);
#pragma unroll
        for (int j = 0; j < LINE; j++)
            sum = fmaf(of_x[j], of_y[j], sum);
    }
    return sum;
}

/* Makes the note of the lane's query. The block's rows of y pass through the stages. */
template <class T, class S>
__device__ inline Note take_note(const QueryWork &w, const QueryBlock<S> &block, const Element *dy, Element *stages) {
    static_assert(S::BLOCK * S::PITCH <= 2 * S::STAGE);
    const ms_attention_args &a = w.p.a;
    block.fetch_rows(w.p, stages, a.y, a.heads * a.head_size);
    int own = lane_index() % S::ROWS, query = block.first + own, offset = (warp_index() * S::ROWS + own) * S::PITCH;
    float lse = query < a.q_length ? a.lse[block.line(a, query)] : 0;
    wait_for_copies();
    __syncthreads();
    Note note = {lse == -INFINITY ? 0 : lse, dot_of_rows<T, S>(stages + offset, dy + offset), block.seen};
    if (query < a.q_length && lane_index() == own)
        w.notes[block.line(a, query)] = note;
    __syncthreads();
    return note;
}

template <class T, class S>
__global__ void __launch_bounds__(THREADS, 2) query_gradient(const __grid_constant__ QueryWork w) {
    const Problem &p = w.p;
    const ms_attention_args &a = p.a;
    Element *q = dynamic_shared<Element>(), *dy = q + S::BLOCK * S::PITCH, *stages = dy + S::BLOCK * S::PITCH;
    int own_rows = warp_index() * S::ROWS * S::PITCH;
    float *board = (float *)(stages + 2 * S::STAGE) + warp_index() * S::BOARD;
    Place place(w.schedule);
    if (p.skips(place, w.schedule))
        return;
    int index = w.schedule.blocks - 1 - place.block;
    QueryBlock<S> block(a, place.set, w.first_block + index, {}, stages);
    block.fetch_rows(p, q, a.q, a.q_pitch);
    block.fetch_rows(p, dy, a.dy, a.heads * a.head_size);
    Note own = take_note<T>(w, block, dy, stages), notes[S::ROWS / 8];
#pragma unroll
    for (int r = 0; r < S::ROWS / 8; r++) {
        notes[r].lse = __shfl_sync(ALL_LANES, own.lse, patch_row(r));
        notes[r].level = __shfl_sync(ALL_LANES, own.level, patch_row(r));
    }

    Patch<S::ROWS, S::SIZE> dq;
    block.sweep(p, stages, 0, 1, [&](int key, const Element *k, const Element *v, uint32_t visible) {
        uint32_t kept = a.dropout > 0 ? kept_keys<S::ROWS, S::COLUMNS>(p, block.mask_index + key) : 0;
        auto scores = dot_products<T, S>(q + own_rows, k), slopes = dot_products<T, S>(dy + own_rows, v);
        Corner at = {block.row, block.head, block.first, key};
        differentiate<false>(p, scores, slopes, at, visible, kept, w.through_cap, board,
                             [&](int r, int) -> const Note & { return notes[r]; });
        mix<T, S>(dq, slopes, k);
        if (w.bias_sums) {
            int64_t copy = a.bias.queries > 1 ? 0 : index * WARPS + warp_index();
            __syncwarp();
            slopes.each([&](float x, int r, int c) { board[patch_row(r) * (S::COLUMNS + 4) + patch_column(c)] = x; });
            add_bias_gradient(a, at, S::ROWS, S::COLUMNS, board,
                              w.bias_sums + (copy * w.schedule.sets + place.set) * a.bias.queries * a.bias.width);
        }
    });
    dq.each([&](float &x, int, int) { x *= a.scale; });
    write_rows<T, S>(p, block.rows(a, a.dq, a.q_pitch), block.first, 0, dq, q + own_rows);
}

/* The keys' kernel has no register to spare: it spills without this on sm_100, and with it on earlier GPUs. */
__device__ inline int uniform_from_sm_100(int value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
    return uniform(value);
#else
    return value;
#endif
}

/* A block of keys, which the queries that see them stream past, one head after another. */
template <class S>
struct KeyBlock {
    int row, kv_head;
    int first;    /* the warp's first key */
    Span keys;    /* that some query sees. Others may hold NaN */
    Span queries; /* that see some key */

    __device__ KeyBlock(const KeyWork &w, const Place &place, void *room) {
        const ms_attention_args &a = w.p.a;
        int start = place.block * S::BLOCK;
        row = uniform(place.set / (unsigned)a.kv_heads);
        kv_head = uniform(place.set % (unsigned)a.kv_heads);
        first = uniform(start + warp_index() * S::ROWS);
        Span all = without_padding(a, row, {start, lesser(start + S::BLOCK, (int)a.k_length)}, room);
        const Note *notes = notes_of(w, 0);
#pragma unroll 4
        for (int query = threadIdx.x; query < a.q_length; query += THREADS) {
            Span seen = notes[query].seen.overlap(all);
            keys = keys.hull(seen);
            queries = queries.hull(seen.is_empty() ? Span() : Span{query, query + 1});
        }
        keys = block_hull(keys, room);
        queries = block_hull(queries, room);
    }

    __device__ const Note *notes_of(const KeyWork &w, int head) const {
        return w.notes + (row * w.p.a.heads + head) * w.p.a.q_length;
    }

    __device__ Rows rows(const ms_attention_args &a, const void *array, Span present) const {
        return rows_of(a, array, a.k_length, a.kv_pitch, row, kv_head, present);
    }

    __device__ static const Note &note_of(const Element *q, int i) {
        return *(const Note *)(q + i * S::PITCH + S::SIZE);
    }

    /* Calls meet(at, q, dy, visible) for each patch of the tiles' `part` in which the warp's keys are seen. */
    template <class Meet>
    __device__ void sweep(const KeyWork &w, Element *stages, int part, int parts, Meet meet) const {
        const ms_attention_args &a = w.p.a;
        int group = w.p.group, tiles = (queries.count() + S::TILE - 1) / S::TILE;
        int share = (group * tiles + parts - 1) / parts, skipped = part * share, turn = greater(tiles, 1);
        uint32_t unmasked = unmasked_keys<S::ROWS>(a, row, first);
        stream_tiles<S>(
            stages, uniform_from_sm_100(greater(lesser(share, group * tiles - skipped), 0)),
            Corner{row, uniform_from_sm_100(kv_head * group + skipped / turn),
                   uniform_from_sm_100(queries.begin + skipped % turn * S::TILE), first},
            [&](Corner at) {
                bool is_last = at.query + S::TILE >= queries.end;
                return Corner{row, at.head + is_last, is_last ? queries.begin : at.query + S::TILE, first};
            },
            [&](Corner at, Element *stage) {
                Rows q = rows_of(a, a.q, a.q_length, a.q_pitch, row, at.head, queries);
                Rows dy = rows_of(a, a.dy, a.q_length, a.heads * a.head_size, row, at.head, queries);
                fetch<S, S::TILE>(w.p, stage, q, at.query);
                fetch<S, S::TILE>(w.p, stage + S::TILE * S::PITCH, dy, at.query);
                int query = at.query + threadIdx.x;
                if (threadIdx.x < S::TILE)
                    start_copy((void *)&note_of(stage, threadIdx.x), notes_of(w, at.head) + query,
                               query >= queries.end);
            },
            [&](Corner at, const Element *stage) {
#pragma unroll 1
                for (int i = 0; i < S::TILE; i += S::COLUMNS) {
                    Span seen = note_of(stage, i + lane_index() % S::COLUMNS).seen;
                    uint32_t visible = seen.bits<S::ROWS>(first) & unmasked;
                    if (__any_sync(ALL_LANES, visible))
                        meet(Corner{row, at.head, at.query + i, first}, stage + i * S::PITCH,
                             stage + (S::TILE + i) * S::PITCH, visible);
                }
            });
    }
};

template <class T, class S>
__global__ void __launch_bounds__(THREADS, 2) key_gradient(const __grid_constant__ KeyWork w) {
    constexpr int WIDTH = KEY_COLUMNS<S>, SLICES = S::SIZE / WIDTH;
    const Problem &p = w.p;
    const ms_attention_args &a = p.a;
    Element *k = dynamic_shared<Element>(), *v = k + S::BLOCK * S::PITCH, *stages = v + S::BLOCK * S::PITCH;
    int own_rows = warp_index() * S::ROWS * S::PITCH;
    float *board = (float *)(stages + 2 * S::STAGE) + warp_index() * S::BOARD;
    Place place(w.schedule);
    if (p.skips(place, w.schedule))
        return;
    int part = place.part / SLICES, parts = w.schedule.parts / SLICES, left = place.part % SLICES * WIDTH;
    KeyBlock<S> block(w, place, stages);
    fetch<S, S::BLOCK>(p, k, block.rows(a, a.k, block.keys), place.block * S::BLOCK);
    fetch<S, S::BLOCK>(p, v, block.rows(a, a.v, block.keys), place.block * S::BLOCK);

    Patch<S::ROWS, WIDTH> dk, dv;
    block.sweep(w, stages, part, parts, [&](Corner at, const Element *q, const Element *dy, uint32_t visible) {
        uint32_t kept = 0;
        if (a.dropout > 0) {
            int64_t index = ms_attention_mask_index(&a, at.row, at.head, at.query + lane_index() % S::COLUMNS);
            kept = kept_keys<S::COLUMNS, S::ROWS>(p, (uint64_t)(index + at.key));
        }
        auto weights = dot_products<T, S>(k + own_rows, q), slopes = dot_products<T, S>(v + own_rows, dy);
        differentiate<true>(p, weights, slopes, at, visible, kept, true, board,
                            [&](int, int c) -> const Note & { return block.note_of(q, patch_column(c)); });
        mix<T, S>(dk, slopes, q + left);
        if (a.dropout > 0)
            keep_only<true>(weights, kept, 0);
        mix<T, S>(dv, weights, dy + left);
    });

    auto finish = [&](Patch<S::ROWS, WIDTH> &sums, float factor, int which, void *array, Element *room) {
        sums.each([&](float &x, int, int) { x *= factor; });
        if (!w.parts)
            return write_rows<T, S>(p, block.rows(a, array, {0, (int)a.k_length}), block.first, left, sums, room);
        int64_t first = ((which * parts + part) * a.batch + block.row) * a.k_length + block.first;
#pragma unroll
        for (int r = 0; r < S::ROWS / 8; r++)
            if (block.first + patch_row(r) < a.k_length)
                write_part(w.parts + ((first + patch_row(r)) * a.kv_heads + block.kv_head) * a.head_size + left, sums,
                           r, (int)a.head_size - left);
    };
    finish(dk, a.scale, 0, a.dk, k + own_rows);
    finish(dv, p.dropout_scale, 1, a.dv, v + own_rows);
}

/* What the host needs to know about a type and a shape. */
struct Instance {
    void (*for_queries)(QueryWork);
    void (*for_keys)(KeyWork);
    int64_t block, slices;
    size_t shared_bytes;
};

class Gradient {
  public:
    Gradient(ms_cuda *device, const ms_attention_args &args, const Instance &chosen, const bool *done_rows,
             ms_error *error)
        : d(device), a(args), instance(chosen), err(error),
          problem(a, aligned(a.q, a.k, a.v, a.y, a.dy, a.dq, a.dk, a.dv), done_rows) {}

    ms_status run() {
        if (instance.shared_bytes > d->shared_limit)
            return ms_cuda_plain_attention_grad(&d->base, &a, err);
        int64_t blocks = a.batch * a.kv_heads * key_blocks * instance.slices;
        int64_t parts = problem.done_rows ? 1 : parts_to_fill(d, blocks, group * a.q_length, LEAST_QUERIES_OF_PART);
        int64_t key_floats = parts > 1 ? 2 * parts * a.batch * a.k_length * a.kv_heads * a.head_size : 0;
        int64_t bias_floats = shares_bias ? bias_copies * heads * a.bias.width : 0;
        size_t note_bytes = sizeof(Note) * (size_t)(heads * a.q_length);
        MS_TRY(ms_cuda_scratch(d, note_bytes + sizeof(float) * (size_t)greater(key_floats, bias_floats),
                               (void **)&notes, err));
        partial = (float *)(notes + heads * a.q_length);
        if (a.bias.gradient)
            MS_TRY(run_bias());
        if (!a.bias.gradient || a.soft_cap > 0)
            MS_TRY(run_queries(0, query_blocks, true, nullptr));
        return run_keys(parts);
    }

  private:
    ms_cuda *d;
    const ms_attention_args &a;
    const Instance &instance;
    ms_error *err;
    Problem problem;
    int64_t heads = a.batch * a.heads, group = a.heads / a.kv_heads;
    int64_t query_blocks = ceil_div(a.q_length, instance.block), key_blocks = ceil_div(a.k_length, instance.block);
    bool shares_bias = a.bias.gradient && a.bias.queries == 1;
    int64_t bias_copies = WARPS * lesser(query_blocks, MOST_BIAS_BLOCKS);
    Note *notes = nullptr;
    float *partial = nullptr; /* of the bias's gradient, and later of dk and dv */

    ms_status run_queries(int64_t first, int64_t blocks, bool through_cap, float *bias_sums) const {
        Schedule schedule(d, heads, blocks, 1, ceil_div(2 * a.k_length * a.head_size, group));
        QueryWork work = {problem, schedule, notes, (int)first, through_cap, bias_sums};
        return launch(d, err, instance.for_queries, schedule.grid(instance.shared_bytes), work);
    }

    /* Where queries share their biases, each warp adds to a copy of its own, and launches in turn keep those few. */
    ms_status run_bias() const {
        float *sums = shares_bias ? partial : a.bias.gradient;
        int64_t floats = (shares_bias ? bias_copies : a.bias.queries) * heads * a.bias.width;
        MS_TRY(d->base.ops->zero(&d->base, sums, sizeof(float) * (size_t)floats, err));
        if (!shares_bias)
            return run_queries(0, query_blocks, false, sums);
        for (int64_t first = 0; first < query_blocks; first += MOST_BIAS_BLOCKS)
            MS_TRY(run_queries(first, lesser(query_blocks - first, MOST_BIAS_BLOCKS), false, sums));
        return ms_cuda_add_parts(d, sums, bias_copies, heads, a.bias.width, {a.bias.gradient, nullptr, MS_F32},
                                 a.bias.width, err);
    }

    ms_status run_keys(int64_t parts) const {
        Schedule schedule(d, a.batch * a.kv_heads, key_blocks, parts * instance.slices, 2 * a.q_length * a.head_size);
        KeyWork work = {problem, schedule, notes, parts > 1 ? partial : nullptr};
        MS_TRY(launch(d, err, instance.for_keys, schedule.grid(instance.shared_bytes), work));
        if (parts == 1)
            return MS_OK;
        int64_t rows = a.batch * a.k_length, width = a.kv_heads * a.head_size;
        MS_TRY(ms_cuda_add_parts(d, partial, parts, rows, width, {a.dk, nullptr, a.dtype}, a.kv_pitch, err));
        return ms_cuda_add_parts(d, partial + parts * rows * width, parts, rows, width, {a.dv, nullptr, a.dtype},
                                 a.kv_pitch, err);
    }
};

} // namespace

ms_status ms_cuda_tiled_attention_grad(ms_device *device, const ms_attention_args *a, const bool *done_rows,
                                       ms_error *err) {
    return with_instance(*a, [&](auto type, auto size) {
        using T = decltype(type);
        using S = Backward<decltype(size)::value>;
        Instance instance = {query_gradient<T, S>, key_gradient<T, S>, S::BLOCK, S::SIZE / KEY_COLUMNS<S>,
                             S::template shared_bytes<2>(*a)};
        return Gradient(ms_cuda_of(device), *a, instance, done_rows, err).run();
    });
}
