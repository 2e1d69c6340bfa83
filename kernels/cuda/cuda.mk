# The CUDA back end: $(BUILD)/libmoonshard_cuda.so, built when nvcc is found.
#   make cuda                   the shared object
#   make cuda CUDA_ARCHS=90     for one generation only, which compiles in half the time
#   make cudnn-frontend         fetches the headers that cuDNN's fused attention needs; later builds then include it
#   make cuda-spills            fails if any kernel spills registers
#   make gpu-tests              the programs of tests/gpu

NVCC ?= $(shell command -v nvcc)
CUDA_ARCHS ?= 80 90
CUDNN_FRONTEND_VERSION := 1.23.0
CUDNN_FRONTEND ?= build/cudnn-frontend/include

CUDA_LIBRARY := $(BUILD)/libmoonshard_cuda.so
CUDA_KERNEL_SOURCES := $(wildcard kernels/cuda/*.cu)
CUDA_HOST_SOURCES := $(wildcard kernels/cuda/*.c)

.PHONY: cuda cuda-spills cudnn-frontend gpu-tests

cudnn-frontend:
	python3 -m pip install --quiet --no-deps --only-binary=:all: --upgrade --target build/cudnn-frontend \
	    nvidia-cudnn-frontend==$(CUDNN_FRONTEND_VERSION)

ifeq ($(NVCC),)
cuda cuda-spills gpu-tests:
	@echo "$@: skipped, because nvcc was not found"
else
CUDA_HOME ?= $(abspath $(dir $(realpath $(NVCC)))..)
CUDA_OUT := $(BUILD)/cuda
CUDA_CPPFLAGS := -I. -D_GNU_SOURCE -isystem $(CUDA_HOME)/include
CUDA_LIBS := -lcublasLt -lcudart -ldl -lm
CUDA_OBJECTS := $(patsubst %,$(CUDA_OUT)/%.o,$(CUDA_KERNEL_SOURCES) $(CUDA_HOST_SOURCES) $(wildcard vm/base/*.c))
CUDA_NEWEST := $(lastword $(CUDA_ARCHS))
NVCCFLAGS := -std=c++17 -O3 -lineinfo -I. -Xptxas -v -Werror all-warnings \
    -Xcompiler -fPIC,-fvisibility=hidden,-fno-strict-aliasing,-fno-exceptions,-Wall,-Wextra \
    $(foreach arch,$(CUDA_ARCHS),-gencode arch=compute_$(arch),code=sm_$(arch)) \
    -gencode arch=compute_$(CUDA_NEWEST),code=compute_$(CUDA_NEWEST)

# ptxas's report is kept beside each object, for cuda-spills.
$(CUDA_OUT)/%.cu.o: %.cu
	@mkdir -p $(@D)
	$(NVCC) $(NVCCFLAGS) -MMD -MP -c $< -o $@ 2>$@.log || { cat $@.log >&2; exit 1; }

$(CUDA_OUT)/%.c.o: %.c
	@mkdir -p $(@D)
	$(CC) $(CUDA_CPPFLAGS) $(CFLAGS) -fPIC -fvisibility=hidden -MMD -MP -c $< -o $@

$(CUDA_LIBRARY): $(CUDA_OBJECTS) kernels/cuda/exports.map
	$(CXX) -shared -o $@ $(CUDA_OBJECTS) -Wl,--version-script=kernels/cuda/exports.map -Wl,--no-undefined \
	    -L$(CUDA_HOME)/lib64 -L$(CUDA_HOME)/lib -Wl,--enable-new-dtags,-rpath,$(CUDA_HOME)/lib64 $(CUDA_LIBS)

cuda: $(CUDA_LIBRARY)

cuda-spills: $(CUDA_LIBRARY)
	@awk '/Function properties for/ { kernel = $$NF } \
	      /spill stores/ && $$5 + $$9 > 0 { print FILENAME ": " kernel ":" $$0; spilled = 1 } \
	      END { exit spilled }' $(patsubst %,$(CUDA_OUT)/%.o.log,$(CUDA_KERNEL_SOURCES))

-include $(CUDA_OBJECTS:.o=.d)
endif
