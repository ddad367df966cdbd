PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test quick lint docs

demo: .venv  ## Train gpt-tiny on the built-in corpus through Ray, then print a sample.
	$(BIN)/raylm pretrain gpt-tiny run.dir=runs/demo
	$(BIN)/raylm generate runs/demo --prompt "def " --max-tokens 80 --temperature 0.7

test: lint  ## Everything, with real Ray processes.
	$(BIN)/pytest -n 2 --dist loadgroup

quick: .venv  ## What needs no Ray, compiler or download.
	$(BIN)/pytest -n 2 -m "not ray and not slow"

lint: .venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv
	$(BIN)/python docs/write_settings.py

.venv: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[test]" || (touch -t 200001010000 .venv; false)
	touch .venv
