# make bench-repl: an idle prompt's share of a core, an entry's round trip, and memory under temporary tensors.
# TENSORS=N shortens the last part, which takes minutes.
.PHONY: bench-repl
TENSORS ?= 10000
bench-repl: $(PROGRAM)
	@folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && \
	    MOONSHARD_TEST_BUILD=$(BUILD) MOONSHARD_TEST_FOLDER=$$folder $(PROGRAM) run tests/console/bench.lua $(TENSORS)
