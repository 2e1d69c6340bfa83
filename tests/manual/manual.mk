# make test-guides   follows the README and the guides with the models that they name, and shortens only a cluster's jobs
.PHONY: test-guides

test-guides:
	@$(SETUP) install test
	@+$(BUILD_NOW) all
	@MOONSHARD_TEST_GUIDES=real $(RUN_TESTS) --slow --verbose $(wildcard tests/manual/*_test.lua)
