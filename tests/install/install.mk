# make test-install   installs fresh clones, with make and with LuaRocks, and uses each once the clone is gone
# make test-mpich     builds with MPICH in $(BUILD)/mpich, and runs the tests of ranks, the program and embedding there
# make test-openmpi5  the same for the launcher, with conda-forge's Open MPI 5, which micromamba installs in OPENMPI5
.PHONY: test-install test-mpich test-openmpi5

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

OPENMPI5 ?= $(abspath $(BUILD))/tools-openmpi5
OPENMPI5_TESTS := tests/cli/program_test.lua tests/check/failures_test.lua \
    $(foreach area,signals prompt attach,tests/console/$(area)_test.lua)

$(OPENMPI5)/lib/pkgconfig/ompi-c.pc:
	micromamba create --yes --quiet --prefix $(OPENMPI5) --channel conda-forge openmpi=5

# These tests hardly compute, so the quickest build serves.
test-openmpi5: $(OPENMPI5)/lib/pkgconfig/ompi-c.pc
	@$(SETUP) install test
	@+$(BUILD_NOW) BUILD=$(BUILD)/openmpi5 MPI=$< CUDA=no CFLAGS=-O0 $(BUILD)/openmpi5/moonshard
	@$(subst --build $(BUILD),--build $(BUILD)/openmpi5,$(RUN_TESTS)) $(OPENMPI5_TESTS)
