# Each target creates .venv if it is missing. PYTHON=python3 selects another interpreter and
# skips installation. ARGS is passed to the program that the target runs.
MODEL ?= HuggingFaceTB/SmolVLM-256M-Instruct

ifeq ($(origin PYTHON), undefined)
PYTHON := .venv/bin/python
SETUP := .venv/.installed
endif

.PHONY: run test lint verify bench bench-gpu test-gpu soak cuda

run: $(SETUP)
	@PYTHONPATH=".:$$PYTHONPATH" $(PYTHON) examples/caption.py "$(MODEL)" $(ARGS)

test: $(SETUP)
	$(PYTHON) -m pytest $(ARGS)

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

verify: $(SETUP)
	$(PYTHON) -m handlers.cli verify "$(MODEL)" $(ARGS)

bench: $(SETUP)
	$(PYTHON) -m benchmarks $(ARGS)

soak: $(SETUP)
	$(PYTHON) -m benchmarks.soak $(ARGS)

bench-gpu: cuda
	$(PYTHON) -m benchmarks.gpu $(ARGS)

test-gpu: cuda
	$(PYTHON) -m pytest -m "not real_weights" $(ARGS)

cuda: $(SETUP)
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("No CUDA device found.")'

.venv/.installed: pyproject.toml requirements.txt requirements-local.txt
	test -x .venv/bin/pip || python3 -m venv .venv
	.venv/bin/python -m pip install --editable ".[dev]"
	touch $@
