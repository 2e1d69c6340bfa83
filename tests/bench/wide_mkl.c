/* Preloaded into PyTorch by `make bench WIDE_MKL=yes`. MKL asks this whether the processor is Intel's, and on any other
 * leaves AVX-512 unused. */
int mkl_serv_intel_cpu_true(void) {
    return 1;
}
