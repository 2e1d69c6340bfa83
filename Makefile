# make                 the program and the libraries, under build/
# make install         into PREFIX (/usr/local), under DESTDIR if it is given. Also uninstall
# make run             train a small GPT on two ranks
# make test            the quick tests; ONLY=text picks by file or test name. Also test-full and test-sanitize
# make lint, check     the linters; warnings as errors and the type checks. `make format` rewrites the layout
#
# Settings come from the command line or from an untracked local.mk.
# Not BUILD from the environment, where conda's compilers put a machine's name.
BUILD := build
-include local.mk
CFLAGS ?= -O2 -g
# pkg-config names
MPI ?= ompi-c
BLAS ?= openblas
# auto builds the GPU back end where nvcc is found; no never does
CUDA ?= auto
# a list for -fsanitize=
SANITIZE ?=
JOBS ?= $(shell nproc)

MAKEFLAGS += --no-builtin-rules --no-print-directory
.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SECONDARY:
.SECONDEXPANSION:

# V=1 shows whole commands.
show = $(if $(V),,@echo '$1 $2';)
find = $(sort $(shell find $1 -name '$2' 2>/dev/null))
objects = $(patsubst %.c,$(BUILD)/obj/%.o,$1)
# Rewrites the target only when the text differs, so that a changed setting or a removed file causes a rebuild.
record = @mkdir -p $(@D); echo '$(subst ','\'',$1)' >$@.new; if cmp -s $@.new $@; then rm $@.new; else mv $@.new $@; fi
SETUP = CC='$(CC)' MPI='$(MPI)' BLAS='$(BLAS)' scripts/setup.sh

# The name of Lua's program and of its pkg-config file, and the path of the library that reads flags.
export LUA := $(shell scripts/setup.sh lua)
ARGPARSE := $(shell scripts/setup.sh argparse)

PACKAGES := $(LUA) libxxhash jansson libzip libpcre2-8 libutf8proc zlib libzstd liblzma $(MPI) $(BLAS)
PACKAGE_FLAGS := $(patsubst -I%,-isystem %,$(shell pkg-config --cflags $(PACKAGES) 2>/dev/null))
SANITIZE_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
SOURCE_FLAGS := -std=c11 -D_GNU_SOURCE -I. -Ibindings/embed $(PACKAGE_FLAGS) -fopenmp -Wall -Wextra $(CPPFLAGS)
MACHINE := $(firstword $(subst -, ,$(shell $(CC) -dumpmachine 2>/dev/null)))
# As on x86-64, where char has a sign and only the kernels can fuse a multiplication with an addition.
ifeq ($(MACHINE),aarch64)
SOURCE_FLAGS += -fsigned-char -ffp-contract=off
endif
ALL_CFLAGS = $(SOURCE_FLAGS) -fPIC -fno-semantic-interposition $(CFLAGS) $(SANITIZE_FLAGS) $(EXTRA_CFLAGS)
ALL_LDFLAGS = -fopenmp -Wl,--as-needed $(SANITIZE_FLAGS) $(LDFLAGS)
LIBS := $(shell pkg-config --libs $(PACKAGES) 2>/dev/null) -lm -ldl

PROGRAM := $(BUILD)/moonshard
STATIC_LIBRARY := $(BUILD)/libmoonshard.a
SHARED_LIBRARY := $(BUILD)/libmoonshard.so
LUA_MODULE := $(BUILD)/lua/moonshard.so
EXPORTS := $(BUILD)/exports.list
VERSION := $(shell sed -n 's/^.define MS_VERSION "\(.*\)"/\1/p' bindings/embed/moonshard.h)
SONAME := libmoonshard.so.$(firstword $(subst ., ,$(VERSION)))

# `sudo make install` has another PATH, and must not drop the GPU back end that `make` has built.
ifeq ($(CUDA)$(shell command -v nvcc),auto)
NVCC ?= $(wildcard $(file <$(BUILD)/nvcc))
endif

# A folder's own .mk file may add to these, to `all`, and to a target's EXTRA_CFLAGS or EXTRA_LIBS.
NOT_IN_LIBRARY := bindings/cli/% kernels/cuda/% kernels/comm/nccl%
OWN_TEST_AREAS :=
TEST_PROGRAMS :=
FULL_TEST_PROGRAMS :=
TEST_NEEDS :=
FULL_TEST_NEEDS :=
NOT_TIDIED :=
PROGRAM_EXTRAS :=
include $(wildcard kernels/*/*.mk tests/*/*.mk scripts/*/*.mk)

SOURCES := $(call find,vm kernels ops bindings,*.c)
LUA_SOURCES := $(call find,stdlib,*.lua) $(sort $(wildcard scripts/*.lua))

# The CPU kernels are compiled once for each instruction set, and device.c picks one at run time.
ISAS_x86_64 := avx2 avx512
ISAS_aarch64 := neon
ISAS := portable $(ISAS_$(MACHINE))
ISA_FLAGS_neon := -DMS_NEON
ISA_FLAGS_avx2 := -mavx2 -mfma -mf16c
ISA_FLAGS_avx512 := -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mf16c -mprefer-vector-width=512
VECTOR_SOURCES := $(filter-out kernels/cpu/device.c,$(filter kernels/cpu/%,$(SOURCES)))
VECTOR_OBJECTS := $(foreach isa,$(ISAS),$(VECTOR_SOURCES:%.c=$(BUILD)/obj/%.$(isa).o))

LIBRARY_OBJECTS := $(call objects,$(filter-out $(NOT_IN_LIBRARY) $(VECTOR_SOURCES),$(SOURCES))) $(VECTOR_OBJECTS) \
    $(BUILD)/obj/sources.o
PROGRAM_OBJECTS := $(call objects,$(filter bindings/cli/%,$(SOURCES)))

.PHONY: test-exhaustive
.PHONY: all run test test-full test-sanitize test-programs full-test-programs lint check format clean packages FORCE

all: $(PROGRAM) $(STATIC_LIBRARY) $(SHARED_LIBRARY) $(LUA_MODULE) $(BUILD)/nvcc

packages:
	@$(SETUP) check build

$(BUILD)/flags: FORCE | packages
	$(call record,$(CC) $(SOURCE_FLAGS) $(CFLAGS) $(SANITIZE_FLAGS) $(LDFLAGS) $(LIBS))

$(BUILD)/nvcc: FORCE
	$(call record,$(NVCC))

$(BUILD)/members: FORCE
	$(call record,$(LIBRARY_OBJECTS))

$(BUILD)/modules: FORCE | packages
	$(call record,$(LUA_SOURCES) $(ARGPARSE))

VECTOR_FLAGS := $(if $(filter -O2,$(CFLAGS)),-O3) -fno-math-errno -fno-trapping-math -ffp-contract=fast
# Clang warns of each `omp simd` loop that it leaves scalar, such as those over a dtype that is not constant.
VECTOR_FLAGS += $(if $(findstring clang,$(shell $(CC) --version 2>/dev/null)),-Wno-pass-failed)
isa = $(patsubst .%,%,$(suffix $*))

$(VECTOR_OBJECTS): $(BUILD)/obj/%.o: $$(basename $$*).c $(BUILD)/flags
	@mkdir -p $(@D)
	$(call show,CC,$< $(isa)) $(CC) $(ALL_CFLAGS) $(VECTOR_FLAGS) -DMS_ISA=$(isa) $(ISA_FLAGS_$(isa)) -MMD -MP -c $< -o $@

$(BUILD)/obj/%.o: %.c $(BUILD)/flags
	@mkdir -p $(@D)
	$(call show,CC,$<) $(CC) $(ALL_CFLAGS) -MMD -MP -c $< -o $@

$(BUILD)/obj/sources.c: scripts/packaging/embed.sh $(LUA_SOURCES) $(ARGPARSE) $(BUILD)/modules
	@mkdir -p $(@D)
	$(call show,EMBED,stdlib scripts) scripts/packaging/embed.sh $(ARGPARSE) $(LUA_SOURCES) >$@

$(BUILD)/obj/sources.o: $(BUILD)/obj/sources.c bindings/lua/sources.h $(BUILD)/flags
	@$(CC) -I. $(PACKAGE_FLAGS) -fPIC -c $< -o $@

$(STATIC_LIBRARY): $(LIBRARY_OBJECTS) $(BUILD)/members
	$(call show,AR,$@) rm -f $@ && $(AR) qcs $@ $(LIBRARY_OBJECTS)

# nodelete: lua_close unloads its modules, while the threads of OpenMP and MPI still run their libraries' code.
$(SHARED_LIBRARY): $(LIBRARY_OBJECTS) $(BUILD)/members bindings/embed/exports.map
	$(call show,LINK,$@) $(CC) -shared $(ALL_LDFLAGS) -Wl,--version-script=bindings/embed/exports.map \
	    -Wl,-soname,$(SONAME),-z,nodelete $(LIBRARY_OBJECTS) $(LIBS) -o $@.new && mv $@.new $@
	@ln -sf $(@F) $(@D)/$(SONAME)

# The module is the library itself, so a process has one copy whichever way it came by it.
$(LUA_MODULE): | $(SHARED_LIBRARY)
	@mkdir -p $(@D) && ln -sf ../$(SONAME) $@

# A program exports what the shared library does, for the native modules that it loads.
$(EXPORTS): bindings/embed/exports.map
	@mkdir -p $(@D) && sed 's/global://; s/local: *\*;//' $< >$@

# Linked under another name first: a job that is starting its ranks never sees half a program.
link = $(CC) $(ALL_LDFLAGS) $(filter %.o,$^) $(if $(filter $(EXPORTS),$^),$(WHOLE_LIBRARY),$(STATIC_LIBRARY)) \
    $(EXTRA_LIBS) $(LIBS) -o $@.new && mv $@.new $@
WHOLE_LIBRARY := -Wl,--dynamic-list=$(EXPORTS),--whole-archive $(STATIC_LIBRARY) -Wl,--no-whole-archive

$(PROGRAM): private EXTRA_LIBS += -ledit $(shell pkg-config --libs libcrypto 2>/dev/null)
$(PROGRAM): $(PROGRAM_OBJECTS) $(PROGRAM_EXTRAS) $(STATIC_LIBRARY) $(EXPORTS)
	$(call show,LINK,$@) $(link)

# tests/AREA/NAME_main.c is a program of its own, build/tests/AREA_NAME, for Lua tests to start. The other C files of
# a folder that has a *_test.c make one Criterion program, build/tests/AREA.
TEST_AREAS := $(filter-out $(OWN_TEST_AREAS),$(sort $(patsubst tests/%/,%,$(dir $(wildcard tests/*/*_test.c)))))
TEST_MAINS := $(filter-out $(OWN_TEST_AREAS:%=tests/%/%),$(wildcard tests/*/*_main.c))
main_program = $(BUILD)/tests/$(subst /,_,$(1:tests/%_main.c=%))
area_objects = $(call objects,$(filter-out %_main.c,$(wildcard tests/$1/*.c)))
TEST_PROGRAMS += $(TEST_AREAS:%=$(BUILD)/tests/%)
MAIN_PROGRAMS := $(foreach main,$(TEST_MAINS),$(call main_program,$(main)))
$(foreach main,$(TEST_MAINS),$(eval $(call main_program,$(main)): $(call objects,$(main))))

$(TEST_AREAS:%=$(BUILD)/tests/%): $(BUILD)/tests/%: $$(call area_objects,$$*) $(STATIC_LIBRARY)
	@mkdir -p $(@D)
	$(call show,LINK,$@) $(link)
$(TEST_AREAS:%=$(BUILD)/tests/%): private EXTRA_LIBS += -lcriterion

$(MAIN_PROGRAMS): $(PROGRAM_EXTRAS) $(STATIC_LIBRARY) $(EXPORTS)
	@mkdir -p $(@D)
	$(call show,LINK,$@) $(link)

# Criterion is not on conda-forge. Without it, the runner lists the programs that need it as skipped.
with_criterion := $(shell pkg-config --exists criterion 2>/dev/null && echo yes)
test-programs: $(PROGRAM) $(LUA_MODULE) $(if $(with_criterion),$(TEST_PROGRAMS)) $(MAIN_PROGRAMS) $(TEST_NEEDS)
full-test-programs: test-programs $(if $(with_criterion),$(FULL_TEST_PROGRAMS)) $(FULL_TEST_NEEDS)

# These build in a second make, which sees the packages that were just installed.
BUILD_NOW = $(MAKE) $(if $(filter -j%,$(MAKEFLAGS)),,-j$(JOBS))
RUN_TESTS = LUA_PATH_5_4='$(ARGPARSE:argparse.lua=?.lua);;' $(LUA) tests/run.lua --build $(BUILD) --jobs $(JOBS) \
    $(if $(SANITIZE),--sanitized) $(if $(ONLY),--only "$$ONLY")
# The longest starts first, so that the rest run beside it.
LONGEST := tests/standin/standin_test.lua
LUA_TESTS = $(LONGEST) $(filter-out $(LONGEST),$(call find,tests,*_test.lua))
export ONLY

run:
	@$(SETUP) install build
	@+$(BUILD_NOW) $(PROGRAM)
	$(PROGRAM) run -n 2 pretrain_gpt --optimizer lamb --lr 0.02 --lr-warmup-iters 20 --train-iters 600 \
	    --num-layers 2 --seq-length 32 --hidden-dropout 0 --attention-dropout 0

test:
	@$(SETUP) install test
	@+$(BUILD_NOW) test-programs
	@$(RUN_TESTS) $(LUA_TESTS) $(TEST_PROGRAMS)

test-full:
	@$(SETUP) install test-full
	@+$(BUILD_NOW) full-test-programs
	@$(RUN_TESTS) --slow $(if $(filter no,$(QUICK)),--no-quick) $(LUA_TESTS) $(TEST_PROGRAMS) $(FULL_TEST_PROGRAMS)

test-exhaustive:
	@$(SETUP) install test
	@+$(BUILD_NOW) test-programs
	@$(RUN_TESTS) --exhaustive $(LUA_TESTS)

test-sanitize:
	@$(MAKE) test BUILD=$(BUILD)/sanitize SANITIZE=address,undefined CFLAGS='-O1 -g' CUDA=no

CODE_FOLDERS := vm kernels ops bindings tests scripts
C_FILES = $(foreach suffix,c h cu cuh cc cpp hpp,$(call find,$(CODE_FOLDERS),*.$(suffix)))
TIDIED = $(filter-out $(NOT_TIDIED),$(call find,$(CODE_FOLDERS),*.c))
export PATH := $(PATH):$(abspath build/tools/bin)

# `make tidy/PATH.c` checks one file.
tidy/%: FORCE
	$(call show,TIDY,$*) clang-tidy --quiet $* -- $(SOURCE_FLAGS) $(TIDY_FLAGS) -fno-caret-diagnostics

lint:
	@$(SETUP) check lint
	$(call show,FORMAT,C and CUDA) clang-format --dry-run --Werror $(C_FILES)
	luacheck --quiet stdlib scripts tests
	shellcheck .ci/run $(call find,$(CODE_FOLDERS),*.sh) $(wildcard scripts/*.sbatch)
	ruff check --quiet . && ruff format --check --quiet .
	@+$(BUILD_NOW) --keep-going $(TIDIED:%=tidy/%)

check:
	@+$(BUILD_NOW) BUILD=$(BUILD)/check CFLAGS='-O0 -Werror' CUDA=no test-programs
	lua-language-server --check . --checklevel Warning --logpath $(abspath $(BUILD))/check/lua \
	    --metapath $(abspath $(BUILD))/check/meta

format:
	clang-format -i $(C_FILES)
	ruff format --quiet .

clean:
	rm -rf $(BUILD)

-include $(call find,$(BUILD)/obj,*.d)
