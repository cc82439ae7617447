PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-slow lint bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q src pipelines schemas transforms
	touch $@

# The demo stores hold tampered receipts and broken chains, so their audits end with exit 3 unless told otherwise.
demo: install
	rm -rf demo
	$(BIN)/receipt-audit run fixtures/demo/archive --trust fixtures/demo/policy.toml --out demo/audit --fail-on never
	$(BIN)/receipt-audit report demo/audit --to demo/report --suite configs/gate.suite.json
	$(BIN)/receipt-audit run fixtures/demo-chains/archive --trust fixtures/demo-chains/signing.key.pub --out demo/chains --fail-on never
	$(BIN)/receipt-audit query demo/chains 'SELECT chain_id, length, ending, result, detail FROM chains ORDER BY chain_id'

test: install
	$(BIN)/python -m pytest --quiet --numprocesses auto --dist worksteal -m "not slow"

test-slow: install
	$(BIN)/python -m pytest --quiet --numprocesses auto -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/python benchmarks/bench.py
