# make test-aarch64   cross-builds in build/aarch64, and runs the quick tests of kernels and ops under qemu-user
.PHONY: test-aarch64

ARM := $(BUILD)/aarch64
ARM_ROOT := $(abspath $(ARM))/sysroot
ARM_CC ?= aarch64-linux-gnu-gcc
ARM_PROGRAMS := moonshard tests/kernels

$(ARM_ROOT)/unpacked: tests/aarch64/sysroot.sh
	$(call show,FETCH,$(@D)) $< $(@D) && touch $@

# What the runner starts in place of each program.
$(ARM)/emulated/%:
	@mkdir -p $(@D)
	@printf '#!/bin/sh\nexec qemu-aarch64 %s "$$@"\n' '$(abspath $(ARM))/$*' >$@ && chmod +x $@

ifeq ($(EMULATED),yes)
$(BUILD)/tests/kernels: $(call objects,tests/aarch64/exec.c)
endif

test-aarch64: $(ARM_PROGRAMS:%=$(ARM)/emulated/%)
	@$(SETUP) install aarch64
	@+$(MAKE) $(ARM_ROOT)/unpacked
	@+PKG_CONFIG_SYSROOT_DIR=$(ARM_ROOT) PKG_CONFIG_PATH= \
	    PKG_CONFIG_LIBDIR=$(ARM_ROOT)/usr/lib/aarch64-linux-gnu/pkgconfig:$(ARM_ROOT)/usr/share/pkgconfig \
	    $(BUILD_NOW) BUILD=$(ARM) CC='$(ARM_CC) --sysroot=$(ARM_ROOT)' CFLAGS='-O2 -Werror' CUDA=no EMULATED=yes \
	    $(ARM_PROGRAMS:%=$(ARM)/%)
	@QEMU_LD_PREFIX=$(ARM_ROOT) $(subst --build $(BUILD),--build $(ARM)/emulated,$(RUN_TESTS)) --emulated \
	    $(ARM)/emulated/tests/kernels $(wildcard tests/ops/*_test.lua)
