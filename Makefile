PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test test-slow test-gpu lint bench wheel

install: $(INSTALLED)

# amdsmi gets a folder of its own: without ROCm, it keeps Ray from importing.
$(INSTALLED): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt --editable .
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv/amdsmi-for-tests amdsmi==7.0.2
	touch $@

demo: $(INSTALLED)
	$(BIN)/raypower demo $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest -m "not slow" $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -m slow $(ARGS)

# For a GPU host's own Python, which has torch and pytest. It installs nothing, and needs no Ray.
test-gpu:
	$(PYTHON) -m pytest tests/gpu --confcutdir=tests/gpu -s $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

# Builds dist/*.whl, installs it outside the checkout, and runs it there.
wheel: $(INSTALLED)
	rm -rf build dist
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .
	set -e; clean=$$(mktemp -d); trap 'rm -rf "$$clean"' EXIT; \
	$(PYTHON) -m venv "$$clean/venv"; \
	"$$clean/venv/bin/pip" install --quiet --constraint requirements-dev.txt dist/*.whl; \
	cd "$$clean"; \
	venv/bin/raypower simulate --steps 100 --record run.jsonl; \
	venv/bin/raypower report run.jsonl; \
	venv/bin/raypower demo
