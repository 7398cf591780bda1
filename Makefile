PYTHON ?= python3
KILLS ?= 1000
BIN := .venv/bin
JAX_VERSION := $(shell sed -n 's/^jaxlib==//p' constraints.txt)
CUDA_COMPILER ?= build/cuda-compiler-$(JAX_VERSION)

.PHONY: demo fashion test test-distributed test-install test-released test-peers test-gpu-offline test-windows soak lint docs lock bytecode bench bench-layers bench-sizes bench-sparse bench-capture bench-transforms bench-gpu bench-step-log bench-training bench-pretrained test-pretrained

demo: .venv/with-data
	$(BIN)/python examples/digits.py

fashion: .venv/with-data
	$(BIN)/python examples/fashion_mnist.py $(DATA)

test: .venv/with-dev bytecode
	$(BIN)/pytest -n auto --dist worksteal

# These launch jobs of several processes, which is slow on a few cores.
test-distributed: .venv/with-dev bytecode
	$(BIN)/pytest -n auto tests/distributed

test-peers: .venv/with-peers bytecode
	$(BIN)/pytest -n auto tests/peers

# It compiles for an H100, and needs no GPU.
test-gpu-offline: .venv/with-dev bytecode $(CUDA_COMPILER)/installed
	PYTHONPATH="$(CUDA_COMPILER)" $(BIN)/pytest -n auto tests/gpu_offline

# It runs the manual and the examples of the last release, and downloads two models for them.
test-released: .venv/with-dev .venv/with-pretrained bytecode
	$(BIN)/pytest tests/release/test_released_manual.py

# It installs a wheel and the last commit's git URL, each into a fresh environment.
test-install: .venv/with-dev
	$(BIN)/pytest tests/release/test_install.py

# XLA's CUDA plugin, ptxas and libdevice: 650 MB. In .venv they would make JAX look for a GPU.
$(CUDA_COMPILER)/installed: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(@D) \
		jax-cuda13-pjrt==$(JAX_VERSION) jax-cuda13-plugin==$(JAX_VERSION) \
		nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88
	touch $@

# It needs Wine and micromamba.
test-windows: build/wine/installed
	tests/wine/python -m pytest -n auto @tests/windows.args
	tests/wine/demo

build/wine/installed: pyproject.toml constraints.txt tests/wine/set-up
	PYTHON="$(PYTHON)" tests/wine/set-up
	touch $@

# It downloads about 2 GB of real models.
test-pretrained: .venv/with-peers bytecode
	$(BIN)/pytest tests/peers/real_models.py

soak: .venv/with-dev bytecode
	$(BIN)/python -m tests.train.soak --kills $(KILLS)

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/with-docs
	PATH="$(CURDIR)/$(BIN):$$PATH" mkdocs build --strict

# Pins the newest versions that fit, without local labels such as torch's +cpu.
lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/pip install --quiet --editable '.[peers,docs]'
	build/lock/bin/pip freeze --exclude-editable > build/lock/frozen
	{ echo '# The versions for development, written by `make lock`.'; sed 's/+.*//' build/lock/frozen; } > constraints.txt

bench: .venv/with-peers bytecode
	$(BIN)/python -m benchmarks.compare $(WORKLOADS)

bench-layers: .venv/with-peers
	$(BIN)/python -m benchmarks.layers

bench-sizes: .venv/with-peers bytecode
	$(BIN)/python -m benchmarks.sizes

bench-sparse: .venv/with-peers
	$(BIN)/python -m benchmarks.sparse

bench-capture: .venv/with-peers bytecode
	$(BIN)/python -m benchmarks.capture

bench-pretrained: .venv/with-peers bytecode
	$(BIN)/python -m benchmarks.pretrained

bench-transforms: .venv/with-peers
	$(BIN)/python -m benchmarks.transforms

bench-gpu: .venv/with-peers .venv/with-cuda
	$(BIN)/python -m benchmarks.devices --gpu
	$(BIN)/python -m benchmarks.devices --gpu --bfloat16

bench-step-log: .venv/with-data
	$(BIN)/python -m benchmarks.step_log

bench-training: .venv/with-data
	$(BIN)/python -m benchmarks.training

# As an ordinary install does. Tests and benchmarks start many processes.
bytecode: | $(BIN)/python
	$(BIN)/python -m compileall -q src

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Installs the package with one of its extras, again whenever the dependencies change.
.venv/with-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@
