# make fuzz-NAME   runs tests/fuzz/NAME_fuzz.c under libFuzzer, ASan and UBSan for SECONDS. `make fuzz` runs them all
#
# It starts from the files in tests/fuzz/seeds/NAME and in the folders FUZZ_SEEDS_NAME, and uses tests/fuzz/NAME.dict
# if there is one. What it learns stays in build/fuzz/corpus/NAME, and an input that fails is saved in build/fuzz.
SECONDS ?= 60
FUZZ_CC ?= clang
FUZZ := $(BUILD)/fuzz
FUZZ_NAMES := $(patsubst tests/fuzz/%_fuzz.c,%,$(wildcard tests/fuzz/*_fuzz.c))
FUZZ_OBJECTS := $(patsubst %.c,$(FUZZ)/obj/%.o,$(call find,vm/base vm/files vm/text,*.c))
FUZZ_CFLAGS := $(filter-out -fopenmp,$(SOURCE_FLAGS)) -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all \
    -D__SANITIZE_ADDRESS__
FUZZ_LIMITS := -max_len=65536 -timeout=25 -rss_limit_mb=2048

.PHONY: fuzz fuzz-packages $(FUZZ_NAMES:%=fuzz-%)

fuzz-packages:
	@$(SETUP) install fuzz

$(FUZZ)/obj/%.o: %.c | fuzz-packages
	@mkdir -p $(@D)
	$(call show,CC,$< fuzz) $(FUZZ_CC) $(FUZZ_CFLAGS) -fsanitize=fuzzer-no-link -MMD -MP -c $< -o $@

$(FUZZ)/readers.a: $(FUZZ_OBJECTS)
	$(call show,AR,$@) rm -f $@ && $(AR) qcs $@ $^

$(FUZZ_NAMES:%=$(FUZZ)/%): $(FUZZ)/%: $(FUZZ)/obj/tests/fuzz/%_fuzz.o $(FUZZ)/readers.a
	$(call show,LINK,$@) $(FUZZ_CC) $(FUZZ_CFLAGS) -fsanitize=fuzzer -Wl,--as-needed $^ $(LIBS) -o $@

$(FUZZ_NAMES:%=fuzz-%): fuzz-%: $(FUZZ)/%
	@mkdir -p $(FUZZ)/corpus/$*
	$< -max_total_time=$(SECONDS) $(FUZZ_LIMITS) -print_final_stats=1 -artifact_prefix=$(FUZZ)/$*- \
	    $(addprefix -dict=,$(wildcard tests/fuzz/$*.dict)) $(FUZZ_FLAGS) \
	    $(FUZZ)/corpus/$* $(wildcard tests/fuzz/seeds/$*) $(FUZZ_SEEDS_$*)

fuzz: $(FUZZ_NAMES:%=fuzz-%)

-include $(call find,$(FUZZ)/obj,*.d)
