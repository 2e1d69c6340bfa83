# make bench       a training step beside PyTorch's. SHAPES=tiny picks shapes, and BENCH_FLAGS go to compare.py
# make bench-gpu   the same for GPT-2 124M in bf16 on a GPU
#
# PYTHON names an interpreter that has PyTorch. Without it, PyTorch is installed under build/peer.
PEER := $(BUILD)/peer
PYTHON ?= $(PEER)/bin/python
PEER_NEEDS = $(if $(filter $(PEER)/bin/python,$(PYTHON)),$(PEER)/installed)

.PHONY: bench bench-gpu

$(PEER)/installed: tests/bench/requirements.txt
	@$(SETUP) install bench
	@echo 'Installing PyTorch under $(PEER). To use your own, set PYTHON.'
	python3 -m venv $(PEER)
	$(PEER)/bin/pip install --quiet --requirement $<
	@touch $@

$(BUILD)/tests/bench_peak: tests/bench/peak.c kernels/cpu/vector.h
	@mkdir -p $(@D)
	$(call show,CC,$<) $(CC) $(SOURCE_FLAGS) -O2 -march=native -ffp-contract=fast $< -lm -o $@

bench-gpu: SHAPES := gpu
bench bench-gpu: $(PEER_NEEDS)
	@+$(BUILD_NOW) all $(BUILD)/tests/bench_mlp $(BUILD)/tests/bench_peak
	TORCHINDUCTOR_CACHE_DIR=$(abspath $(BUILD))/inductor \
	    $(PYTHON) tests/bench/compare.py --program $(PROGRAM) $(SHAPES) $(BENCH_FLAGS)
