PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo docs test test-gpu test-oldest test-trainers benchmark golden

demo: $(VENV)/.demo
	$(BIN)/python examples/train_flax.py

docs: $(VENV)/.dev
	PYTHONPATH=$(CURDIR) NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

# The tests start processes of their own, which must find this tree and its commands.
test: export PYTHONPATH := $(CURDIR)
test: export PATH := $(abspath $(BIN)):$(PATH)
test: docs $(VENV)/.tokenizers-1
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest -q -n 2 --dist loadfile
	PYTHONPATH=$(CURDIR):$(abspath $(VENV))/tokenizers-1 $(BIN)/pytest -q tests/preparing/test_tokens.py

test-gpu: $(VENV)/.dev $(VENV)/.jax-cuda
	AGNOLOAD_TEST_DEVICE=cuda $(BIN)/pytest -q tests/accelerator

test-oldest: $(VENV)/.dev
	$(BIN)/python -m tests.oldest $(VENV)-oldest $(ARGS)

# MaxText needs Python 3.12, so it has an environment of its own. torchtitan lies beside ours.
# Each is installed again only when the content of its requirements changes.
TRAINERS ?= $(VENV)-trainers
stamp = $(TRAINERS)/$(1)/.installed-$(firstword $(shell cksum tests/dropins/requirements-$(1).txt))
test-trainers: $(VENV)/.dev $(call stamp,maxtext) $(call stamp,torchtitan)
	AGNOLOAD_TRAINERS=$(abspath $(TRAINERS)) $(BIN)/python -m pytest -q tests/dropins/test_trainers.py $(ARGS)

benchmark: $(VENV)/.dev
	$(BIN)/pip install -r benchmarks/requirements.txt
	$(BIN)/pip install --no-deps --upgrade --target $(VENV)/peers -r benchmarks/requirements-no-deps.txt
	PYTHONPATH=$(VENV)/peers $(BIN)/python -m benchmarks $(ARGS)

# The golden plans in another interpreter or NumPy: make golden PYTHON=python3.13 NUMPY=numpy==2.1.0
NUMPY ?= numpy
golden:
	$(PYTHON) -m venv --clear $(VENV)-golden
	$(VENV)-golden/bin/pip install -q "$(NUMPY)" filelock pytest hypothesis
	$(VENV)-golden/bin/pytest -q tests/planning/test_golden*.py tests/compatibility/test_orders.py \
		-k "not sampler_state"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[jax,grain]" flax optax orbax-checkpoint sacrebleu
	touch $@

$(VENV)/.dev: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@

$(TRAINERS)/maxtext/bin/python:
	micromamba create -y -q -p $(abspath $(TRAINERS))/maxtext --override-channels -c conda-forge python=3.12 pip

$(call stamp,maxtext): | $(TRAINERS)/maxtext/bin/python
	$| -m pip install -q --no-compile -r tests/dropins/requirements-maxtext.txt
	$| -m pip install -q --no-compile --no-deps maxtext==0.2.7
	touch $@

$(call stamp,torchtitan): | $(BIN)/python
	$(BIN)/pip install -q --no-compile --no-deps --upgrade --target $(@D) -r tests/dropins/requirements-torchtitan.txt
	touch $@

$(VENV)/.jax-cuda: | $(VENV)/.dev
	$(BIN)/pip install -q "jax[cuda13]"
	touch $@

# transformers holds tokenizers below 1.0, but users without it get 1.x, which has a path of its own.
$(VENV)/.tokenizers-1: | $(BIN)/python
	$(BIN)/pip install -q --no-deps --upgrade --target $(VENV)/tokenizers-1 "tokenizers==1.*"
	touch $@
