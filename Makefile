PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint clean

install: .venv/.runtime

demo: .venv/.runtime
	$(BIN)/agent demo

test: .venv/.test
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv .venv-oldest build dist

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.test .venv/.lint .venv/.train .venv/.compile: .venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@
