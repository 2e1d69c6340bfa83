# make bench-open         the time of ms_open, and the size of the stripped library
# make test-allocations   fails each allocation in turn: in every stage on one rank, and in training on two
.PHONY: bench-open test-allocations

EMBED_MODULES := $(BUILD)/tests/test_ops.so $(BUILD)/tests/softsign.so
EMBED_LOCALE := $(BUILD)/tests/locales/de_DE.UTF-8
TEST_NEEDS += $(EMBED_MODULES) $(BUILD)/tests/example_heat

$(BUILD)/tests/embed_gpu $(BUILD)/tests/embed_allocations $(BUILD)/tests/test_ops.so: $(call objects,tests/embed/ops.c)
$(BUILD)/tests/softsign.so: $(call objects,scripts/examples/softsign.c)

$(EMBED_MODULES):
	@mkdir -p $(@D)
	$(call show,LINK,$@) $(CC) -shared $(ALL_LDFLAGS) $^ -lm -o $@

$(BUILD)/tests/example_heat: $(call objects,scripts/examples/heat.c) $(PROGRAM_EXTRAS) $(BUILD)/libmoonshard.a
	@mkdir -p $(@D)
	$(call show,LINK,$@) $(link)

ALLOCATORS := malloc calloc realloc reallocarray posix_memalign aligned_alloc strdup strndup asprintf vasprintf \
    realpath open_memstream scandir
# Only calls from our own objects are redirected, so Lua's, MPI's and the other libraries' allocations are left alone.
$(BUILD)/tests/embed_allocations: private EXTRA_LIBS += $(ALLOCATORS:%=-Wl,--wrap=%)

# A locale with a decimal comma, for a Criterion test.
$(BUILD)/tests/embed: | $(EMBED_LOCALE)
$(EMBED_LOCALE):
	@mkdir -p $(@D)
	$(call show,LOCALE,$@) localedef -i de_DE -f UTF-8 $@

bench-open: $(BUILD)/tests/embed_speed $(SHARED_LIBRARY)
	@strip -o $(BUILD)/tests/stripped.so $(SHARED_LIBRARY)
	@$(BUILD)/tests/embed_speed $(BUILD)/tests/stripped.so

test-allocations: $(BUILD)/tests/embed_allocations $(PROGRAM)
	@rm -rf $(BUILD)/tests/trials
	GLIBC_TUNABLES=glibc.malloc.tcache_count=0 $< $(BUILD)/tests/trials
	$(PROGRAM) launch -n 2 $< $(BUILD)/tests/trials look
	@rm -rf $(BUILD)/tests/trials
