# Each target installs what it needs: packages in $(VENV), and drivers and other environments in $(TOOLS).
export VENV ?= .venv
export TOOLS ?= $(CURDIR)/.matrix
BIN = $(VENV)/bin
# Tests and examples start many processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint examples test-page test-install test-matrix test-vendors test-dx12 models test-models bench

demo:
	@scripts/setup
	$(BIN)/python examples/gguf_layer.py

test:
	@scripts/setup dev,server
	$(BIN)/pytest -n auto --dist worksteal -m 'not models and not slow'

test-slow:
	@scripts/setup dev,server
	$(BIN)/pytest -n auto --dist worksteal -m slow

lint:
	@scripts/setup dev,server
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

examples:
	@scripts/setup dev,server
	$(BIN)/python scripts/run_examples.py

test-page:
	scripts/test-page $(ARGS)

test-install:
	scripts/test-install

test-matrix:
	scripts/test-matrix $(ROWS)

test-vendors:
	@scripts/setup dev,server
	scripts/test-vendors $(GPUS)

test-dx12:
	scripts/test-dx12

# transformers holds tokenizers back, so it gets an environment of its own.
models test-models: VENV := $(TOOLS)/models
models:
	@scripts/setup dev,server,models
	@scripts/make-models >/dev/null
	@scripts/fetch-converter $(BIN)/python >/dev/null

test-models: models
	$(BIN)/pytest -m models -n 2 --dist loadfile $(ARGS)
	$(BIN)/python scripts/run_examples.py --models

bench:
	scripts/bench
