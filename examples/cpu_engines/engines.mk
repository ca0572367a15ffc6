# Real serving engines on a CPU, each in an environment of its own. See README.md beside this file.
ENGINES ?= .engines
ENGINES_SOURCE := examples/cpu_engines
WITH_ENGINES = PATH="$(abspath $(ENGINES))/bin:$$PATH" MODEL="$(abspath $(ENGINES))/model"
ENGINE_NAMES := vllm sglang

.PHONY: demo-server test-engines test-sglang

demo-server: $(ENVIRONMENT) $(ENGINES)/vllm/ready
	$(WITH_ENGINES) $(PYTHON) -m stress run vllm-frozen-rank --allow-commands $(ARGS)

test-engines: $(ENVIRONMENT) $(ENGINES)/vllm/ready
	$(WITH_ENGINES) $(PYTHON) -m pytest tests/engines -m engines $(ARGS)

test-sglang: $(ENVIRONMENT) $(ENGINES)/sglang/ready
	$(WITH_ENGINES) $(PYTHON) -m pytest tests/engines/test_sglang.py -m engines $(ARGS)

$(ENGINE_NAMES:%=$(ENGINES)/%/ready): $(ENGINES)/%/ready: \
		$(ENGINES)/%/installed $(ENGINES)/bin/% $(ENGINES)/plugin $(ENGINES_SOURCE)/tiny_model.py
	PYTHONDONTWRITEBYTECODE= $(@D)/bin/python $(ENGINES_SOURCE)/tiny_model.py $(ENGINES)/model
	touch $@

# Two pips, since one uses a single core. Python compiles the few modules it imports on first use.
ENGINE_PIP = python3 -m pip --python $(@D)/bin/python install --quiet --no-compile --no-warn-conflicts
$(ENGINE_NAMES:%=$(ENGINES)/%/installed): $(ENGINES)/%/installed: \
		$(ENGINES_SOURCE)/packages/%.txt $(ENGINES_SOURCE)/packages/torch.txt
	python3 -m venv --without-pip $(@D)
	$(ENGINE_PIP) -r $(ENGINES_SOURCE)/packages/torch.txt & torch=$$!; \
	$(ENGINE_PIP) --no-deps -r $<; others=$$?; wait $$torch && exit $$others
	touch $@

$(ENGINES)/bin/%: $(ENGINES_SOURCE)/bin/%
	install -D $< $@

$(ENGINES)/plugin: $(wildcard $(ENGINES_SOURCE)/plugin/*.py $(ENGINES_SOURCE)/plugin/*/*.txt)
	mkdir -p $@
	cp -R $(ENGINES_SOURCE)/plugin/. $@
	touch $@
