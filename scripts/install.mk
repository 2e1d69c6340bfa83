# make install, uninstall   docs/installing.md lists the files
# make test-install         installs a fresh clone, with make and with LuaRocks, and uses each without the clone
# make test-mpich           the tests of ranks, launching and embedding on a build with MPICH
PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
DATADIR ?= $(PREFIX)/share
LUA_CMODDIR ?= $(LIBDIR)/lua/5.4

.PHONY: install uninstall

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
	    WITH_CUDA=$(if $(NVCC),yes) scripts/install.sh $@
