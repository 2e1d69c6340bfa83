# The CUDA back end: $(BUILD)/libmoonshard_cuda.so, built when nvcc is found.
#   make cuda                   the shared object
#   make cuda CUDA_ARCHS=90     for one generation only, which compiles in a third of the time
#   make cuda NVCC_OPTIONS=-lineinfo
#                               with source lines for profilers and compute-sanitizer, which makes it much larger
#   make cudnn-frontend         fetches the headers that cuDNN needs; later builds then include it
#   make cuda-spills            fails if any kernel spills registers

NVCC ?= $(if $(filter no,$(CUDA)),,$(shell command -v nvcc))
CUDNN_FRONTEND_VERSION := 1.23.0
CUDNN_FRONTEND ?= build/cudnn-frontend/include

CUDA_LIBRARY := $(BUILD)/libmoonshard_cuda.so
CUDA_KERNEL_SOURCES := $(wildcard kernels/cuda/*.cu)
CUDA_HOST_SOURCES := $(wildcard kernels/cuda/*.c)

.PHONY: cuda cuda-spills cudnn-frontend

FETCH_CUDNN_FRONTEND = python3 -m pip install --quiet --no-deps --only-binary=:all: --upgrade \
    --target build/cudnn-frontend nvidia-cudnn-frontend==$(CUDNN_FRONTEND_VERSION)

cudnn-frontend:
	$(FETCH_CUDNN_FRONTEND)

FETCH_CUDNN_IF_USEFUL = $(if $(CUDNN_HEADER),test -f $(CUDNN_FRONTEND)/cudnn_frontend.h || $(FETCH_CUDNN_FRONTEND))

ifeq ($(NVCC),)
NOT_TIDIED += kernels/cuda/%
cuda cuda-spills:
	@echo "$@: skipped, because nvcc was not found or CUDA is no"
else
# sm_100 needs CUDA 12.8.
ifndef CUDA_ARCHS
CUDA_ARCHS := 80 90 $(patsubst sm_%,%,$(filter sm_100,$(shell $(NVCC) --list-gpu-code)))
endif
CUDA_HOME ?= $(abspath $(dir $(realpath $(NVCC)))..)
CUDNN_HEADER ?= $(firstword $(wildcard $(addsuffix /cudnn.h,$(CUDA_HOME)/include /usr/include /usr/include/*-linux-gnu)))
CUDA_OUT := $(BUILD)/cuda
CUDA_CPPFLAGS := -I. -D_GNU_SOURCE -isystem $(CUDA_HOME)/include
CUDA_LIBS := -lcublasLt -lcudart -ldl -lm -lpthread
CUDA_SOURCES := $(CUDA_KERNEL_SOURCES) $(CUDA_HOST_SOURCES) vm/base/error.c vm/base/desc.c
ifneq ($(and $(wildcard $(CUDNN_FRONTEND)/cudnn_frontend.h),$(CUDNN_HEADER)),)
CUDA_SOURCES := $(CUDA_SOURCES:%/no_cudnn.c=%/cudnn.cpp)
CUDNN_NOTE := true
else
CUDNN_NOTE := echo 'Built without cuDNN, so attention and convolution take our own kernels, likely slower on an H100.' \
    'To add it, $(if $(CUDNN_HEADER),,install cuDNN 9 with its headers and )run `make cudnn-frontend`.'
endif
CUDA_OBJECTS := $(CUDA_SOURCES:%=$(CUDA_OUT)/%.o)
CUDA_NEWEST := $(lastword $(CUDA_ARCHS))
NVCCFLAGS := -std=c++17 -O3 $(NVCC_OPTIONS) -I. -Xptxas -v -Werror all-warnings \
    -Xcompiler -fPIC,-fvisibility=hidden,-fno-strict-aliasing,-fno-exceptions,-Wall,-Wextra \
    $(foreach arch,$(CUDA_ARCHS),-gencode arch=compute_$(arch),code=sm_$(arch)) \
    -gencode arch=compute_$(CUDA_NEWEST),code=compute_$(CUDA_NEWEST)

$(CUDA_OUT)/flags: FORCE
	$(call record,$(NVCC) $(NVCCFLAGS))

$(CUDA_OUT)/members: FORCE
	$(call record,$(CUDA_OBJECTS))

# ptxas's report is kept beside each object, for cuda-spills.
$(CUDA_OUT)/%.cu.o: %.cu $(CUDA_OUT)/flags
	@mkdir -p $(@D)
	$(call show,NVCC,$<) $(NVCC) $(NVCCFLAGS) -MMD -MP -c $< -o $@ 2>$@.log || { cat $@.log >&2; exit 1; }

$(CUDA_OUT)/%.c.o: %.c
	@mkdir -p $(@D)
	$(call show,CC,$<) $(CC) -std=c11 -Wall -Wextra $(CUDA_CPPFLAGS) $(CFLAGS) -fPIC -fvisibility=hidden -MMD -MP -c $< -o $@

# Not optimised: the front end takes minutes to compile that way, and little of it runs in a step.
$(CUDA_OUT)/%.cpp.o: %.cpp
	@mkdir -p $(@D)
	$(call show,CXX,$<) $(CXX) -std=c++17 -Wall -Wextra $(CUDA_CPPFLAGS) -isystem $(CUDNN_FRONTEND) \
	    -idirafter $(dir $(CUDNN_HEADER)) -fPIC -fvisibility=hidden -MMD -MP -c $< -o $@

$(CUDA_LIBRARY): $(CUDA_OBJECTS) $(CUDA_OUT)/members kernels/cuda/exports.map
	$(call show,LINK,$@) $(CXX) -shared -o $@ $(CUDA_OBJECTS) -static-libstdc++ -static-libgcc \
	    -Wl,--version-script=kernels/cuda/exports.map -Wl,--no-undefined \
	    -L$(CUDA_HOME)/lib64 -L$(CUDA_HOME)/lib -Wl,--enable-new-dtags,-rpath,$(CUDA_HOME)/lib64 $(CUDA_LIBS)

all: cuda

cuda: $(CUDA_LIBRARY)
	@$(CUDNN_NOTE)

cuda-spills: $(CUDA_LIBRARY)
	@awk '/Function properties for/ { kernel = $$NF } \
	      /spill stores/ && $$5 + $$9 > 0 { print FILENAME ": " kernel ":" $$0; spilled = 1 } \
	      END { exit spilled }' $(patsubst %,$(CUDA_OUT)/%.o.log,$(CUDA_KERNEL_SOURCES))

tidy/kernels/cuda/%: TIDY_FLAGS += -isystem $(CUDA_HOME)/include

-include $(CUDA_OBJECTS:.o=.d)
endif
