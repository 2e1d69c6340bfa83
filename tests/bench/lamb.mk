# make bench-lamb       the optimizer's update against a memory copy and timm's Lamb. PYTHON is as in bench.mk
# make bench-lamb-gpu   the same against a copy on a GPU
TIMM := $(BUILD)/timm

.PHONY: bench-lamb bench-lamb-gpu

$(TIMM)/installed: $(PEER_NEEDS)
	@echo 'Installing timm under $(TIMM).'
	$(PYTHON) -m pip install --quiet --no-deps --upgrade --target $(TIMM) timm==1.0.32
	@touch $@

bench-lamb: $(TIMM)/installed
	@+$(BUILD_NOW) $(PROGRAM)
	PYTHONPATH=$(TIMM) $(PYTHON) tests/bench/lamb.py --program $(PROGRAM) $(BENCH_FLAGS)

bench-lamb-gpu:
	@+$(BUILD_NOW) all
	$(PROGRAM) run tests/bench/lamb.lua --device cuda $(BENCH_FLAGS)
