# make test-generation   downloads GPT-2 and a small Llama, and compares their greedy continuations with transformers'
.PHONY: test-generation

test-generation: $(if $(PEER_NEEDS),$(PEER)/transformers)
	@+$(BUILD_NOW) $(PROGRAM)
	$(PYTHON) tests/generation/published.py $(PROGRAM)
