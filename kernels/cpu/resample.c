/* Pooling and interpolation along one axis. A thread works out the links of a piece of the axis once, and applies them
 * to all of its rows. Vectors run along the last axis, so they permute when that is the one that is resampled. */
#include "kernels/formulas/resample.h"
#include "kernels/cpu/table.h"
#include "kernels/cpu/vector.h"

enum { PIECE = 256 };

typedef struct plan {
    const ms_resample_args *a;
    int64_t most; /* positions that one may read */
} plan;

/* Link t of the piece's position o is at t * PIECE + o. Spare ones have no weight, and repeat a position, so that
 * `from` never falls as o rises. */
typedef struct links {
    int64_t first, count, depth;
    ms_stretch read;
    int32_t *from, *tap; /* `from` counts from read.begin */
    float *weight;
} links;

/* The results so far of up to PIECE neighbours in memory. */
typedef struct results {
    _Alignas(ms_vector) float value[PIECE];
    int32_t *taps; /* theirs, unless the map is transposed or has none */
    int64_t at, count;
} results;

static void find_links(const ms_resample_args *a, links *l) {
    l->read = (ms_stretch){ms_read_by(a, l->first).begin, ms_read_by(a, l->first + l->count - 1).end};
    l->depth = 0;
    for (int64_t o = 0; o < l->count; o++) {
        ms_stretch read = ms_read_by(a, l->first + o);
        l->depth = ms_greater(l->depth, read.end - read.begin);
    }
    for (int64_t o = 0; o < l->count; o++) {
        ms_stretch read = ms_read_by(a, l->first + o);
        for (int64_t t = 0, i = read.begin; t < l->depth; t++, i++) {
            ms_link link = i < read.end ? ms_link_of(a, l->first + o, i) : (ms_link){0};
            l->from[t * PIECE + o] = (int32_t)ms_greater(ms_lesser(i, read.end - 1) - l->read.begin, 0);
            l->tap[t * PIECE + o] = link.tap;
            l->weight[t * PIECE + o] = link.weight;
        }
    }
}

MS_FORMULA void begin(const ms_resample_args *a, int64_t row, int64_t o, int64_t column, int64_t count, results *y) {
    y->at = (row * a->y_count + o) * a->inner + column, y->count = count;
    y->taps = a->taps && !a->transposed ? ms_taps_at(a, row, o) + column : NULL;
    for (int64_t i = 0; i < count; i += MS_LANES)
        ms_store(y->value + i, ms_splat(a->map.how == MS_RESAMPLE_MAX ? -INFINITY : 0));
    if (y->taps && a->map.how == MS_RESAMPLE_MAX)
        memset(y->taps, -1, (size_t)count * sizeof *y->taps);
}

/* Takes one link into each result. `step` is 1 if each has its own weight and tap, and 0 if they share them. `chosen`
 * has the saved taps when the map picks. */
MS_FORMULA void take(ms_resampling how, const float *restrict x, const int32_t *chosen, const float *restrict weight,
                     const int32_t *restrict tap, int64_t step, results *y) {
    float *restrict value = y->value;
    int32_t *taps = y->taps;
    int64_t count = y->count;
    if (taps && how == MS_RESAMPLE_MAX) {
#pragma omp simd
        for (int64_t i = 0; i < count; i++) {
            float best = value[i], next = x[i];
            int32_t best_tap = taps[i], next_tap = tap[i * step];
            bool wins = ms_beats(next, best, best_tap) & (weight[i * step] != 0);
            value[i] = wins ? next : best;
            taps[i] = wins ? next_tap : best_tap;
        }
    } else if (chosen) {
#pragma omp simd
        for (int64_t i = 0; i < count; i++) {
            uint32_t mask = -(uint32_t)((chosen[i] == tap[i * step]) & (weight[i * step] != 0));
            value[i] += ms_bits_float(ms_float_bits(x[i]) & mask);
        }
    } else {
#pragma omp simd
        for (int64_t i = 0; i < count; i++)
            value[i] += weight[i * step] * ms_bits_float(ms_float_bits(x[i]) & -(uint32_t)(weight[i * step] != 0));
    }
}

/* Of `size` elements of 4 bytes. Neighbours mostly lie within two vectors, where a permutation beats a gather. */
MS_FORMULA void gather(const void *source, int64_t size, const int32_t *from, int64_t count, void *gathered) {
    (void)size;
    for (int64_t i = 0; i < count; i += MS_LANES) {
        int64_t end = ms_lesser(i + MS_LANES, count);
#if MS_LANES == 16 && defined(__AVX512F__)
        if (from[end - 1] - from[i] < 2 * MS_LANES) {
            const float *near = (const float *)source + from[i];
            uint64_t inside = ((uint64_t)1 << ms_lesser(size - from[i], 2 * MS_LANES)) - 1;
            __m512i places = _mm512_sub_epi32(_mm512_loadu_si512(from + i), _mm512_set1_epi32(from[i]));
            __m512 low = _mm512_maskz_loadu_ps((__mmask16)inside, near);
            __m512 high = _mm512_maskz_loadu_ps((__mmask16)(inside >> MS_LANES), near + MS_LANES);
            _mm512_storeu_ps((float *)gathered + i, _mm512_permutex2var_ps(low, places, high));
            continue;
        }
#endif
        for (int64_t j = i; j < end; j++)
            memcpy((float *)gathered + j, (const float *)source + from[j], sizeof(float));
    }
}

static void along_last_axis(const ms_resample_args *a, const links *l, int64_t row, float *buffer) {
    _Alignas(ms_vector) float gathered[PIECE];
    _Alignas(ms_vector) int32_t taps[PIECE];
    results y;
    int64_t start = row * a->x_count + l->read.begin, size = ms_greater(l->read.end - l->read.begin, 0);
    const float *x = ms_cpu_read(a->x, a->dtype, start, size, buffer);
    begin(a, row, l->first, 0, l->count, &y);
    for (int64_t at = 0; at < l->depth * PIECE; at += PIECE) {
        gather(x, size, l->from + at, l->count, gathered);
        const int32_t *chosen = y.taps;
        if (a->taps && a->transposed) {
            gather(ms_taps_at(a, row, l->read.begin), size, l->from + at, l->count, taps);
            chosen = taps;
        }
        take(a->map.how, gathered, chosen, l->weight + at, l->tap + at, 1, &y);
    }
    ms_cpu_emit(&a->y, y.at, y.count, y.value);
}

static void along_earlier_axis(const ms_resample_args *a, const links *l, int64_t row, float *buffer) {
    results y;
    for (int64_t o = 0; o < l->count; o++)
        for (int64_t column = 0; column < a->inner; column += PIECE) {
            begin(a, row, l->first + o, column, ms_lesser(PIECE, a->inner - column), &y);
            for (int64_t at = o; at < l->depth * PIECE; at += PIECE) {
                int64_t i = l->read.begin + l->from[at], start = (row * a->x_count + i) * a->inner + column;
                const int32_t *chosen = a->taps && a->transposed ? ms_taps_at(a, row, i) + column : y.taps;
                take(a->map.how, ms_cpu_read(a->x, a->dtype, start, y.count, buffer), chosen, l->weight + at,
                     l->tap + at, 0, &y);
            }
            ms_cpu_emit(&a->y, y.at, y.count, y.value);
        }
}

static void resample_rows(const void *context, ms_cpu_part part) {
    const plan *p = context;
    const ms_resample_args *a = p->a;
    int64_t room = p->most * PIECE;
    links l = {.weight = part.scratch, .from = (void *)(part.scratch + room), .tap = (void *)(part.scratch + 2 * room)};
    for (; l.first < a->y_count; l.first += PIECE) {
        l.count = ms_lesser(PIECE, a->y_count - l.first);
        find_links(a, &l);
        for (int64_t row = part.begin; row < part.end; row++)
            (a->inner == 1 ? along_last_axis : along_earlier_axis)(a, &l, row, part.scratch + 3 * room);
    }
}

ms_status MS_CPU_KERNEL(resample)(ms_device *d, const ms_resample_args *a, ms_error *err) {
    plan p = {.a = a};
    for (int64_t o = 0; o < a->y_count; o++) {
        ms_stretch read = ms_read_by(a, o);
        p.most = ms_greater(p.most, read.end - read.begin);
    }
    MS_TRY(ms_cpu_reserve(d, 0, 3 * p.most * PIECE + ms_greater(a->x_count, PIECE), err));
    ms_cpu_for(d, a->outer, a->y_count * a->inner * (p.most + 1) / 2 + 10, resample_rows, &p);
    return MS_OK;
}
