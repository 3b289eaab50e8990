PYTHON ?= python3
BIN := .venv/bin
ARGS ?= +recipe=nmt_brnn
FLOOR ?= .venv-floor/bin/python

.PHONY: run quick test lint bench crash generated oracle fuzz portable universal fingerprints gpu gpu-short torch-floor

run: .venv/installed  ## train; ARGS holds the overrides
	$(BIN)/python -m reprotrain $(ARGS)

quick: .venv/installed  ## the tests that start few processes
	$(BIN)/python -m pytest -q -n 2 -m "not slow"

test: .venv/installed
	$(BIN)/python -m pytest -q -n 2

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/installed .venv-peers/installed  ## ONLY names some of the benchmarks
	$(BIN)/python -m benchmarks $(ONLY)

crash: .venv/installed  ## 200 SIGKILLs over all recipes, and 50 more with run.fsdp
	$(BIN)/python tests/crash_campaign.py 200
	$(BIN)/python tests/crash_campaign.py 50 fsdp

generated: .venv/installed  ## 2,000 generated programs, each disturbed and compared
	GENERATED_CASES=2000 $(BIN)/python -m pytest -q -n 2 -rP tests/test_generated.py

oracle: .venv/installed  ## 1,000 generated programs, each compared with a plain loop
	ORACLE_CASES=1000 $(BIN)/python -m pytest -q -n 2 -rP tests/test_oracle.py

fuzz: .venv/installed  ## an hour of damaged files for the readers
	$(BIN)/python tests/fuzz_readers.py 3600

portable: .venv/installed  ## needs qemu-x86_64, from Debian's qemu-user
	$(BIN)/python tests/under_emulation.py

universal: .venv/installed $(FLOOR) .venv-arm/python  ## needs Debian 12, and its qemu-user
	$(BIN)/python tests/universal_everywhere.py $(FLOOR) .venv-arm/python

fingerprints: .venv/installed  ## record each program's result, after raising an ARITHMETIC
	$(BIN)/python tests/released/fingerprints.py

gpu: .venv/installed  ## needs a CUDA device
	$(BIN)/python -m pytest -q -m gpu; tests=$$?; $(BIN)/python tests/gpu_campaign.py && exit $$tests

gpu-short:  ## under 8 minutes. PYTHON names one that has the packages; nothing is installed
	PYTHONPATH=$(CURDIR) $(PYTHON) tests/gpu_short.py $(if $(DEVICE),--device $(DEVICE))

torch-floor: .venv-floor/installed  ## the tests, on the oldest torch that we declare
	.venv-floor/bin/python -m pytest -q -n 2

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@

.venv-floor/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv-floor
	.venv-floor/bin/pip install -q "torch==2.9.*" -r requirements-dev.txt
	touch $@

.venv-floor/bin/python: | .venv-floor/installed

.venv-arm/python:
	PYTHON=$(BIN)/python tests/make_arm_python.sh .venv-arm

.venv-peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -q torch==2.13.0
	.venv-peers/bin/pip install -q -r benchmarks/peers.txt
	.venv-peers/bin/pip install -q --no-deps OpenNMT-py==3.5.1
	touch $@
