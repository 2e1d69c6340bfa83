/* A round of a merge sort, with a thread for each element. */
#ifndef MS_CUDA_MERGE_CUH
#define MS_CUDA_MERGE_CUH

#include "kernels/cuda/kernel.cuh"

namespace ms {

/* `from` has `count` distinct elements, in sorted runs of `length`, a power of two. This moves element i to its place
 * in the merged pair of runs: up by the number that precede it in the other run. */
template <class T, class Precedes>
__device__ inline void merge_element(const T *from, T *to, int64_t i, int64_t count, int64_t length,
                                     Precedes precedes) {
    int64_t own = i & -length, other = own ^ length, low = other, high = lesser(other + length, count);
    T element = from[i];
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (precedes(from[middle], element))
            low = middle + 1;
        else
            high = middle;
    }
    to[lesser(own, other) + (i - own) + (low - other)] = element;
}

} // namespace ms
#endif
