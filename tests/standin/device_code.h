/* Included ahead of every .cu file, so that a C++ compiler accepts it: launches and the names that only nvcc has. */
#ifndef MS_STANDIN_DEVICE_CODE_H
#define MS_STANDIN_DEVICE_CODE_H

#define __shared__ static /* one block runs at a time */
#define __launch_bounds__(...)

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <math.h>
#include <string.h>

#include "tests/standin/launch.h"

namespace standin {

template <class To, class From>
inline To bits_as(From from) {
    To to{};
    memcpy((void *)&to, (const void *)&from, sizeof to < sizeof from ? sizeof to : sizeof from);
    return to;
}

/* A kernel's arguments as plain bytes, which is how CUDA copies them. */
template <class... Params>
struct Arguments {
    template <class Function, class... Earlier>
    void apply(Function function, const Earlier &...earlier) const {
        function(earlier...);
    }
};

template <class First, class... Rest>
struct Arguments<First, Rest...> {
    First first;
    Arguments<Rest...> rest;
    Arguments(const First &head, const Rest &...tail) : first(head), rest{tail...} {}

    template <class Function, class... Earlier>
    void apply(Function function, const Earlier &...earlier) const {
        rest.apply(function, earlier..., first);
    }
};

template <class... Params>
void call_kernel(const void *function, const void *arguments) {
    ((const Arguments<Params...> *)arguments)->apply((void (*)(Params...))function);
}

template <class... Params, class... Args>
cudaError_t launch_kernel(const cudaLaunchConfig_t *config, void (*kernel)(Params...), const Args &...args) {
    Arguments<Params...> arguments{static_cast<Params>(args)...};
    return launch(config, (const void *)kernel, &arguments, sizeof arguments, call_kernel<Params...>);
}

/* The value of lane `source`, or the caller's own if that is not in its segment of `width` lanes. */
template <class T>
inline T shuffle(unsigned mask, T value, int source, int width) {
    static_assert(sizeof(T) <= sizeof(uint64_t));
    unsigned present, own = lane();
    const uint64_t *offers = meet_warp(mask, bits_as<uint64_t>(value), &present);
    return source >= 0 && source / width == (int)own / width ? bits_as<T>(offers[source]) : value;
}

template <class T>
inline T replace(T *place, T value) {
    T old = *place;
    *place = value;
    return old;
}

} // namespace standin

#define cudaLaunchKernelEx standin::launch_kernel

/* ---- Threads working together ---- */

inline void __syncthreads(int line = __builtin_LINE()) {
    standin::meet_block(line, false);
}

inline int __syncthreads_or(int vote, int line = __builtin_LINE()) {
    return standin::meet_block(line, vote != 0) > 0;
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
    unsigned present, votes = 0;
    const uint64_t *offers = standin::meet_warp(mask, vote != 0, &present);
    for (int lane = 0; lane < standin::WARP_LANES; lane++)
        votes |= (unsigned)(offers[lane] & 1) << lane;
    return votes & present;
}

inline void __syncwarp(unsigned mask = ~0U) {
    __ballot_sync(mask, 0);
}

inline int __any_sync(unsigned mask, int vote) {
    return __ballot_sync(mask, vote) != 0;
}

template <class T>
inline T __shfl_sync(unsigned mask, T value, int source, int width = standin::WARP_LANES) {
    return standin::shuffle(mask, value, (int)standin::lane() / width * width + (source & (width - 1)), width);
}

template <class T>
inline T __shfl_xor_sync(unsigned mask, T value, int flip, int width = standin::WARP_LANES) {
    return standin::shuffle(mask, value, (int)standin::lane() ^ flip, width);
}

template <class T>
inline T __shfl_up_sync(unsigned mask, T value, unsigned distance, int width = standin::WARP_LANES) {
    return standin::shuffle(mask, value, (int)standin::lane() - (int)distance, width);
}

template <class T>
inline T __shfl_down_sync(unsigned mask, T value, unsigned distance, int width = standin::WARP_LANES) {
    return standin::shuffle(mask, value, (int)(standin::lane() + distance), width);
}

/* A thread gives way only where it meets others, so atomics are plain and fences do nothing. */

inline void __threadfence() {}

template <class T>
inline T atomicCAS(T *place, decltype(+*place) expected, decltype(+*place) value) {
    return standin::replace(place, *place == expected ? value : *place);
}

template <class T>
inline T atomicAdd(T *place, decltype(+*place) value) {
    return standin::replace(place, *place + value);
}

template <class T>
inline T atomicMin(T *place, decltype(+*place) value) {
    return standin::replace(place, value < *place ? value : *place);
}

template <class T>
inline T atomicMax(T *place, decltype(+*place) value) {
    return standin::replace(place, *place < value ? value : *place);
}

/* ---- Arithmetic ---- */

#define __expf(x) expf(x) /* macros, because glibc declares these names for itself */
#define __logf(x) logf(x)

inline float rsqrtf(float x) {
    return 1 / sqrtf(x);
}

inline float __fdividef(float x, float y) {
    return x / y;
}

inline unsigned __umulhi(unsigned x, unsigned y) {
    return (unsigned)((uint64_t)x * y >> 32);
}

inline int __ffs(int x) {
    return __builtin_ffs(x);
}

inline int __popc(unsigned x) {
    return __builtin_popcount(x);
}

inline unsigned __float_as_uint(float x) {
    return standin::bits_as<unsigned>(x);
}

inline float __uint_as_float(unsigned x) {
    return standin::bits_as<float>(x);
}

#endif
