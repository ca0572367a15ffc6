# Each target sets up .venv first. To use an environment that has it all: make PYTHON=python test-gpu
PYTHON ?= .venv/bin/python
ENVIRONMENT := $(if $(filter .venv/%,$(PYTHON)),.venv/installed)
# Only these are collected, since a serving image lacks what the other tests import. They have the
# mark, or take the fixture that has it.
GPU_TESTS = $(sort $(shell grep -rl --include='test_*.py' 'mark\.gpu\|test_checks import' tests))

.PHONY: demo demo-gpu test test-gpu lint

demo: $(ENVIRONMENT)
	$(PYTHON) -m stress run frozen-rank

# It needs a GPU, nvcc and DeepEP, as a serving image has them: make PYTHON=python demo-gpu
demo-gpu: $(ENVIRONMENT)
	$(PYTHON) -m stress run incident-001-kernels $(ARGS)

test: $(ENVIRONMENT)
	$(PYTHON) -m pytest -n 3 --dist loadgroup $(ARGS)

test-gpu: $(ENVIRONMENT)
	$(PYTHON) -m pytest -m gpu $(GPU_TESTS) $(ARGS)

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(dir $(PYTHON))lint-imports

-include cluster/accept.mk tests/rdma/rdma.mk examples/cpu_engines/engines.mk

.venv/installed: pyproject.toml constraints.txt
	python3 -m venv .venv
	.venv/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@# pip would compile on one core, and mostly what no run imports.
	-.venv/bin/python -m compileall -qq -j 0 -x '/(botocore|moto|mypy|pip|rllib|sympy|tests|torch)/' .venv/lib
	.venv/bin/python -c 'import stress.targets.synthetic.rank.main'
	touch $@
