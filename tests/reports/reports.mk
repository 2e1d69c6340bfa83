# make test-tensorboard   shows a resumed run in a real TensorBoard, on localhost. PYTHON must have it, if it is given
.PHONY: test-tensorboard

test-tensorboard: $$(PEER_NEEDS)
	$(if $(PEER_NEEDS),$(PYTHON) -m pip install --quiet tensorboard)
	@+$(BUILD_NOW) $(PROGRAM)
	$(PYTHON) tests/reports/tensorboard_check.py $(PROGRAM)
