# make test-install   installs fresh clones, with make and with LuaRocks, and uses each once the clone is gone
# make test-mpich     builds with MPICH in $(BUILD)/mpich, and runs the tests of ranks, the program and embedding there
.PHONY: test-install test-mpich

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
