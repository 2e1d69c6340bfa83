# make dist        a relocatable archive for machines that have only glibc and, for a GPU, NVIDIA's libraries
# make gpu-check   every test and benchmark that needs a GPU. STEPS="kernels nccl" picks steps
.PHONY: dist gpu-check gpu-check-programs

GPU_CHECK_PROGRAMS := $(addprefix $(BUILD)/tests/,node_comm gpu_check gpu_speed gpu_conv_speed embed_gpu)

# These load no native module, and the rest of the library would add 1 MB each to the archive.
$(BUILD)/tests/gpu_speed $(BUILD)/tests/gpu_conv_speed: private WHOLE_LIBRARY := $(STATIC_LIBRARY)

gpu-check-programs: $(PROGRAM) $(GPU_CHECK_PROGRAMS) cuda

# What cannot be fetched is left out, and a message says so when it is needed.
dist:
	@$(SETUP) install dist
	-@$(MAKE) parquet
	-@$(FETCH_CUDNN_IF_USEFUL)
	@+$(BUILD_NOW) gpu-check-programs
	@scripts/packaging/dist.sh $(BUILD)/dist $(PROGRAM) $(if $(NVCC),$(CUDA_LIBRARY)) $(GPU_CHECK_PROGRAMS)

gpu-check:
	-@$(FETCH_CUDNN_IF_USEFUL)
	@+$(BUILD_NOW) gpu-check-programs
	@$(if $(filter file,$(origin PYTHON)),,PYTHON='$(PYTHON)') tests/node/gpu-check.sh --build $(BUILD) $(STEPS)
