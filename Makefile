PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := .venv-oldest
TORCH := torch==2.13.0
KERNEL := adapterctl/tensors/kernel

.PHONY: env kernel demo test test-fast test-interop test-oldest lint format generate fuzz benchmark sweep sweep-mlx sweep-gguf describe

env: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# An install goes on without the kernel if it cannot be compiled. Tests and benchmarks must not.
kernel: env $(KERNEL)/_compiled.abi3.so

$(KERNEL)/_compiled.abi3.so: $(wildcard $(KERNEL)/*.[ch]) hatch_build.py | $(VENV)/.ready
	$(BIN)/python hatch_build.py

demo: env
	$(BIN)/python docs/demo.py

test: kernel
	$(BIN)/python -m compileall -q adapterctl
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --quiet

# These start other processes, download models, or go through every family.
SLOW := execution/test_launcher.py execution/test_faults.py live/test_zero.py test_docs.py test_packaging.py \
	cli/test_exit_status.py cli/test_completions.py commands/test_split_vit.py commands/extract/test_shards.py \
	commands/extract/test_difference.py commands/merge/test_real_model.py commands/merge/test_model.py \
	commands/merge/test_quantized.py fuzz sweep storage/test_bucket.py storage/test_hub.py \
	commands/check/test_running.py commands/check/test_check.py commands/check/test_advice.py \
	commands/test_pipelines.py commands/merge/test_gguf.py commands/merge/test_gguf_runtimes.py \
	architectures/diffusion/test_matrix.py architectures/test_families.py dialects/test_diffusion_loaders.py
test-fast: kernel
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --quiet $(addprefix --ignore=tests/,$(SLOW))

test-interop: kernel
	$(BIN)/python -m pytest -m interop

test-oldest:
	$(PYTHON) -m venv --clear $(OLDEST)
	sed -n 's/.*"\([a-z_A-Z]\{2,\}\)>=\([0-9.]*\)".*/\1==\2/p' pyproject.toml > $(OLDEST)/lowest.txt
	$(OLDEST)/bin/pip install --quiet --no-compile -c $(OLDEST)/lowest.txt '.[gguf,bitsandbytes,deepspeed,s3]' pytest hypothesis
	$(OLDEST)/bin/python -m pytest --quiet tests/test_every_command.py

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: env
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

generate: env
	$(BIN)/python -m docs.generate

SECONDS ?= 60
fuzz: env
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m tests.fuzz $(SECONDS)

benchmark: kernel
	$(BIN)/python -m benchmarks

# timm's models need torchvision, which has no build for the CPU torch of the other targets.
SWEEP := .venv-sweep
$(SWEEP)/.ready: pyproject.toml
	$(PYTHON) -m venv $(SWEEP)
	$(SWEEP)/bin/pip install --quiet --editable '.[bitsandbytes]' torchvision timm scipy compressed-tensors
	touch $@

sweep: $(SWEEP)/.ready
	$(SWEEP)/bin/python -m tests.sweep $(TYPES)

sweep-mlx: env
	$(BIN)/python -m tests.sweep.mlx $(TYPES)

sweep-gguf: env
	$(BIN)/python -m tests.sweep.gguf_layouts $(TYPES)

describe: $(SWEEP)/.ready
	$(SWEEP)/bin/python -m tests.sweep.describe $(TYPES)
