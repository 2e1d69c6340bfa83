# make bench-plan      planned memory and step time beside those of real runs
.PHONY: bench-plan

bench-plan: $(PROGRAM)
	$(PROGRAM) run tests/plan/bench.lua $(PROGRAM)
