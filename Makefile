PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo fashion test test-peers lint bench bench-gpu bench-training

demo: .venv/with-data
	$(BIN)/python examples/digits.py

fashion: .venv/with-data
	$(BIN)/python examples/fashion_mnist.py $(DATA)

test: .venv/with-dev
	$(BIN)/pytest -n auto

test-peers: .venv/with-peers
	$(BIN)/pytest -n auto tests/peers

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/with-peers
	$(BIN)/python -m benchmarks.compare

bench-gpu: .venv/with-peers .venv/with-cuda
	$(BIN)/python -m benchmarks.devices --gpu
	$(BIN)/python -m benchmarks.devices --gpu --bfloat16

bench-training: .venv/with-data
	$(BIN)/python -m benchmarks.training

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Installs the package with one of its extras, again whenever the dependencies change.
.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
