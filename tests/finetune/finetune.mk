# make test-finetune   fine-tunes GPT-2 on 2 ranks, in full and with LoRA, beside PyTorch; then loads the exports
#
# TEXT names the file to train on, in place of the docs. A PYTHON of your own needs PyTorch and transformers.
.PHONY: test-finetune

test-finetune: $(if $(PEER_NEEDS),$(PEER)/transformers)
	@+$(BUILD_NOW) $(PROGRAM)
	$(PYTHON) tests/finetune/published.py --program $(PROGRAM) $(if $(TEXT),--text '$(TEXT)')
