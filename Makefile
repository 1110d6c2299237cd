PYTHON ?= python3
GPU_SECONDS ?= 420
JOBS ?= 2
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
# A file's tests share what they warm up, so a worker takes whole files, in conftest.py's order.
PYTEST := $(BIN)/python -m pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder

.PHONY: train test test-all sim fuzz lint gpu bench

# On a CPU a step takes seconds, so the run is shorter there.
train: $(INSTALLED)
	gpus=$$($(BIN)/python -c 'import torch; print(torch.cuda.device_count())'); \
	$(BIN)/tsharded train --model HuggingFaceTB/SmolLM2-135M-Instruct --data README.md docs/*.md \
		--lr 1e-4 --steps $$((gpus ? 100 : 32)) --batch-size $$((gpus ? 8 * gpus : 2)) $(ARGS)

test: $(INSTALLED)
	@$(PYTEST) -m 'not slow' $(ARGS)

test-all: $(INSTALLED)
	@$(PYTEST) $(ARGS)

# Two devices, so that larger groups share them as they do on a machine with one GPU.
sim: $(INSTALLED)
	@FAKE_GPUS=2 tests/cuda_sim/run $(BIN)/python -m pytest -m cuda $(ARGS)

fuzz: $(INSTALLED)
	@SEEDS=$(or $(SEEDS),0:2000) $(BIN)/python -m pytest tests/randomised $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONPATH=kernels $(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# The first of these whose torch sees a GPU. Using it installs nothing and needs no network.
GPU_PYTHON = $(shell for python in $(PYTHON) $(BIN)/python; do \
	$$python -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null \
	&& echo $$python && break; done)

STAGES := gpu-tests gpu-kernels gpu-steps gpu-blocks
.PHONY: $(STAGES) gpu-rehearsal gpu-wheels
$(STAGES) bench: export PYTHONPATH := $(CURDIR):$(CURDIR)/kernels

# One stage at a time, since they share the GPU, and each even if the one before it failed. Here
# ARGS chooses tests.
gpu:
	@$(MAKE) --no-print-directory -j1 --keep-going $(STAGES) ARGS= \
		TEST_ARGS='$(subst ','\'',$(ARGS))'

gpu-tests: STAGE = perf.gpu_tests $(TEST_ARGS)
gpu-kernels: STAGE = perf.kernels --sweep
gpu-steps: STAGE = perf.steps
gpu-blocks: STAGE = perf.blocks
$(STAGES):
	@python="$(GPU_PYTHON)"; [ -n "$$python" ] || { \
		echo "Neither $(PYTHON) nor $(BIN)/python has a torch that sees a GPU. Set PYTHON to" \
			"one that does, or run 'make test', which creates $(VENV)." >&2; exit 1; }; \
	$$python -m $(STAGE) $(ARGS) --seconds $(GPU_SECONDS) $(if $(RESULTS),--out '$(RESULTS)') \
		$(if $(RESUME),--resume '$(RESUME)')

# The simulator is far slower than a GPU, so there the stages have no limit of time.
gpu-rehearsal:
	@$(MAKE) --no-print-directory gpu GPU_SECONDS=inf RESULTS='$(or $(RESULTS),build/rehearsal)' \
		GPU_PYTHON='tests/cuda_sim/run $(firstword $(wildcard $(BIN)/python) $(PYTHON))'

# Rivals for a machine with no network, in versions for torch 2.11. The stages find them there.
gpu-wheels:
	rm -rf .wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version 3.12 \
		--platform manylinux_2_28_x86_64 --dest .wheels torchao==0.17.0 liger-kernel==0.8.7

bench:
	@python="$(GPU_PYTHON)"; \
	[ -n "$$python" ] || { $(MAKE) $(INSTALLED) && python=$(BIN)/python; } && \
	$$python -m perf $(ARGS)

# Transformer Engine's Python layer cannot be imported without its compiled parts, so it goes
# outside site-packages, where only tests/te finds it.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[hf,dev]'
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/te-python \
		transformer-engine==2.21.0 einops
	touch $@
