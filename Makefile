PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
BIN := $(VENV)/bin
# The release that the tests are run against. Both environments link to one download of it.
TORCH ?= torch==2.15.0

.PHONY: demo test quick lint bench soak installs

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

test: lint $(VENV)/modin $(VENV)-torchtitan/.installed
	$(BIN)/pytest -n 2 --dist loadgroup

quick: lint
	$(BIN)/pytest -n 2 --dist loadgroup -m "not slow"

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev $(PEERS)/.peers
	for name in text tokens tables images user_code overhead workers on_ray audio media_table remote trees shuffle_quality ranks scale memory; do \
		FEEDLINE_BENCH_PEERS=$(PEERS) $(BIN)/python benchmarks/$$name.py || exit; \
	done

soak: $(VENV)/.dev
	$(BIN)/python benchmarks/soak.py

installs: | $(BIN)/uv
	tests/installs.sh $(BIN)/uv $(PYTHON)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/.base: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(VENV) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(VENV) --editable ".[dev]" "$(TORCH)"
	touch $@ $(VENV)/.base

# Modin needs pandas 2, so it gets a folder of its own, which only its test puts on the path.
$(VENV)/modin: Makefile | $(BIN)/uv
	rm -rf $@
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(VENV) --target $@ --no-deps \
		"modin==0.37.1" "pandas==2.3.3" pytz tzdata

# torchtitan needs older datasets and tokenizers, so it gets its own environment.
$(VENV)-torchtitan/.installed: pyproject.toml Makefile | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --editable ".[torchtitan]" \
		"torchtitan==0.4.0" "$(TORCH)" pytest
	touch $@

$(PEERS)/.peers: benchmarks/peers.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --requirement $<
	touch $@
