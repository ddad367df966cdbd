PYTHON ?= python3
BIN = .venv/bin
INSTALL = $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test quick lint docs

demo: .venv/has-raylm  ## Train gpt-tiny on the built-in corpus through Ray, then print a sample.
	$(BIN)/raylm pretrain gpt-tiny run.dir=runs/demo
	$(BIN)/raylm generate runs/demo --prompt "def " --max-tokens 80 --temperature 0.7

test: lint  ## Run every check and test, with real Ray processes.
	$(BIN)/pytest -n 2 --dist loadgroup

quick: .venv/has-test-tools  ## Run the short tests, which need no Ray, compiler or download.
	$(BIN)/pytest -n 2 -m "not ray and not slow"

lint: .venv/has-test-tools  ## Check style, types and the layers of imports.
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

docs: .venv/has-raylm  ## Rewrite docs/settings.md from the code.
	$(BIN)/python docs/write_settings.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Each of these files records an install that succeeded. The demo needs only the first.
.venv/has-raylm: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/has-test-tools: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[test]"
	touch $@ .venv/has-raylm
