ifneq ($(findstring address,$(SANITIZE)),)
PROGRAM_EXTRAS += $(call objects,tests/sanitize/mpi_leaks.c)
endif
