# What Moonshard needs from conda-forge, for a user who is not root:
#   conda env create -f environment.yml && conda activate moonshard && make run
name: moonshard
channels: [conda-forge, nodefaults]
dependencies:
  - gcc=12 # which every nvcc since CUDA 12.0 accepts
  - gxx=12
  - conda-gcc-specs # has the compiler find the environment's headers and libraries
  - binutils
  - make
  - pkg-config
  - lua=5.4
  - luarocks>=3.12 # for its argparse, which has no package of its own
  - openmpi=5
  - openblas=*=openmp*
  - dlpack
  - fftw
  - jansson
  - libcurl
  - libedit
  - liblzma-devel
  - libutf8proc
  - libzip
  - openssl
  - pcre2
  - xxhash
  - zlib
  - zstd
  # For the tests
  - patchelf
  - xz
