# make install, uninstall   docs/installing.md lists the files
PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
DATADIR ?= $(PREFIX)/share
LUA_CMODDIR ?= $(LIBDIR)/lua/5.4

.PHONY: install uninstall

DEFINITIONS := $(BUILD)/definitions/moonshard.lua
all: $(DEFINITIONS)
$(DEFINITIONS): scripts/packaging/definitions.lua $(PROGRAM)
	@mkdir -p $(@D)
	$(call show,LUALS,$@) $(PROGRAM) run $< >$@

# Through the environment, so that a folder's name may hold any character.
install uninstall: private export PREFIX := $(PREFIX)
install uninstall: private export BINDIR := $(BINDIR)
install uninstall: private export LIBDIR := $(LIBDIR)
install uninstall: private export INCLUDEDIR := $(INCLUDEDIR)
install uninstall: private export DATADIR := $(DATADIR)
install uninstall: private export LUA_CMODDIR := $(LUA_CMODDIR)

install: all
install uninstall:
	@BUILD='$(BUILD)' VERSION=$(VERSION) SONAME=$(SONAME) MPI='$(MPI)' LIBS='$(strip $(LIBS))' \
	    WITH_CUDA=$(if $(NVCC),yes) scripts/packaging/install.sh $@
