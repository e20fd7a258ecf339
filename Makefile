PYTHON ?= python$(shell cat .python-version)
BIN = .venv/bin

.PHONY: demo test lint docs

demo: .venv/has-package
	$(BIN)/bpformat demo

test: .venv/has-dev-tools
	$(BIN)/pytest -n auto --dist loadfile

lint: .venv/has-dev-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The source directory is the repository root, so that links to README.md and spec/ resolve.
docs: .venv/has-docs-tools
	$(BIN)/sphinx-build --quiet --fresh-env --conf-dir docs --doctree-dir build/doctrees . build/html
	@echo "Open build/html/docs/index.html"

.venv/has-package: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/has-dev-tools: .venv/has-package
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

.venv/has-docs-tools: .venv/has-package
	$(BIN)/pip install --quiet --editable ".[docs]"
	touch $@
