PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# That of Dockerfile.rocm's base image. The environment has the newest.
IMAGE_TRITON := 3.6.0

.PHONY: setup run test test-slow test-targets test-install image-triton lint format clean

setup: $(READY)

$(READY): pyproject.toml scripts/setup_venv.py
	$(PYTHON) scripts/setup_venv.py $(VENV)
	touch $@

run: $(READY)
	$(BIN)/python examples/offline_chat.py

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup -m "not targets and not slow"

test-slow: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup -m slow

image-triton: .image-triton/triton-$(IMAGE_TRITON).dist-info

.image-triton/triton-$(IMAGE_TRITON).dist-info: | $(READY)
	rm -rf .image-triton
	$(BIN)/python -m pip install --quiet --no-deps --target .image-triton triton==$(IMAGE_TRITON)

test-targets: $(READY) image-triton
	OMP_NUM_THREADS=1 nice $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup -m targets

test-install: $(READY)
	$(BIN)/python -m pytest tests/install

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

clean:
	rm -rf $(VENV) .image-triton build dist *.egg-info compat/build compat/*.egg-info
