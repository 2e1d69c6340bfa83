# make test-install   installs fresh clones, with make and with LuaRocks, and uses each once the clone is gone
# make test-mpich     builds with MPICH in $(BUILD)/mpich, and runs the tests of ranks, the program and embedding there
# make test-conda     builds in environment.yml's environment, and runs the launcher's tests with its Open MPI 5
# make test-bare      `make run` and `make test` on bare Debian systems, for each SUITE-ROUTE in BARE (see bare.sh)
.PHONY: test-install test-mpich test-conda conda-tests test-bare

FULL_TEST_NEEDS += $(STATIC_LIBRARY) $(BUILD)/definitions/moonshard.lua

test-install:
	@$(SETUP) install rock
	tests/install/fresh.sh make
	tests/install/fresh.sh luarocks

MPICH_TESTS = $(wildcard $(foreach area,ranks cli console embed,tests/$(area)/*_test.lua)) tests/check/failures_test.lua \
    tests/lua/mesh_test.lua tests/models/layouts_test.lua

test-mpich: override MPI := mpich
test-mpich:
	@$(SETUP) install test
	@+$(BUILD_NOW) BUILD=$(BUILD)/mpich MPI=mpich CUDA=no test-programs
	@$(subst --build $(BUILD),--build $(BUILD)/mpich,$(RUN_TESTS)) $(MPICH_TESTS)

CONDA_ENVIRONMENT := $(abspath $(BUILD))/conda-environment
CONDA_TESTS := tests/cli/program_test.lua tests/check/failures_test.lua \
    $(foreach area,signals prompt attach,tests/console/$(area)_test.lua)

$(CONDA_ENVIRONMENT)/bin/mpirun: environment.yml
	micromamba create --yes --quiet --prefix $(CONDA_ENVIRONMENT) --file $< >/dev/null && touch $@

# These tests hardly compute, so the quickest build serves.
test-conda: $(CONDA_ENVIRONMENT)/bin/mpirun
	@MAKEFLAGS= micromamba run --prefix $(CONDA_ENVIRONMENT) \
	    $(MAKE) conda-tests JOBS=$(JOBS) BUILD=$(BUILD)/conda CC=cc CUDA=no CFLAGS=-O0
conda-tests:
	@+$(BUILD_NOW) $(PROGRAM)
	@$(RUN_TESTS) $(CONDA_TESTS)

BARE ?= bookworm-gcc bookworm-clang trixie-gcc trixie-clang bookworm-conda

test-bare:
	@$(SETUP) install bare
	$(foreach case,$(BARE),tests/install/bare.sh $(abspath $(BUILD))/debian $(subst -, ,$(case)) &&) true
