PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
BIN := $(VENV)/bin
# The release that the tests are run against. Both environments link to one download of it.
TORCH ?= torch==2.15.0
# The extras of `make oldest`. `augment`, `jax`, `trl` and `video` need later versions of the rest.
OLDEST := audio,cloud,dask,delta,images,lance,lightning,sentencepiece,tiktoken,transformers
# `make gpu GPU_PYTHON=python3` uses that interpreter as it is, and installs nothing.
GPU_PYTHON ?=
CUPY ?= cupy-cuda13x
GPU_RUN := PYTHONPATH=$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH} $(or $(GPU_PYTHON),$(VENV)-gpu/bin/python)
# The tests start many interpreters, each of which would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick docs oldest lint bench gpu has-gpu soak fuzz installs

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

test: lint $(VENV)/modin $(VENV)/seaweedfs $(VENV)-torchtitan/.installed
	$(BIN)/pytest -n 2 --dist loadgroup

quick: lint
	$(BIN)/pytest -n 2 --dist loadgroup -m "not slow" --ignore src/feedline/integrations

docs: $(VENV)-docs/.installed
	$(VENV)-docs/bin/python tools/reference.py
	$(VENV)-docs/bin/python tools/figures.py
	$(VENV)-docs/bin/python tools/site_pages.py
	$(VENV)-docs/bin/zensical build --clean
	@echo "Open site/index.html."

oldest: $(VENV)-oldest/.installed
	PYTHONPATH=tests $(VENV)-oldest/bin/pytest -p oldest -n 2 --dist loadgroup

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev $(PEERS)/.peers $(PEERS)-mosaic/.installed
	for name in text tokens mds tables images prepared user_code overhead workers on_ray audio video media_table remote trees shuffle_quality ranks scale memory; do \
		FEEDLINE_BENCH_PEERS=$(PEERS) $(BIN)/python benchmarks/$$name.py || exit; \
	done

# The tests run without the project's settings and fixtures, which need more than pytest.
# The benchmarks run also if a test fails, since time on a GPU may be short.
gpu: $(if $(GPU_PYTHON),,$(VENV)-gpu/.installed)
	@$(GPU_RUN) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make gpu: torch finds no GPU.")'
	$(GPU_RUN) -c 'import feedline, loky, psutil, pytest'
	$(GPU_RUN) -m pytest tests/gpu -c /dev/null --rootdir . --confcutdir tests/gpu -q -rfEs; \
		tested=$$?; $(GPU_RUN) benchmarks/gpu.py && exit $$tested

has-gpu:
	@nvidia-smi -L 2>/dev/null || { echo "make gpu: nvidia-smi finds no GPU." >&2; exit 1; }

soak: $(VENV)/.dev
	$(BIN)/python benchmarks/soak.py

# `make fuzz SEED=5000` tries other damage.
SEED ?= 0
fuzz: $(VENV)/.dev
	$(BIN)/python tests/fuzz/run.py --cases 1000 --seed $(SEED)

installs: | $(BIN)/uv
	tests/installs.sh $(BIN)/uv $(PYTHON)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/.base: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(VENV) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(VENV) --editable ".[dev]" --group docs "$(TORCH)"
	touch $@ $(VENV)/.base

# Modin needs pandas 2, so it gets a folder of its own, which only its test puts on the path.
$(VENV)/modin: Makefile | $(BIN)/uv
	rm -rf $@
	$(BIN)/uv pip install --quiet --python $(VENV) --target $@ --no-deps \
		"modin==0.37.1" "pandas==2.3.3" pytz tzdata

# A real S3 server. One that is on the path will do too.
$(VENV)/seaweedfs: | $(BIN)/uv
	command -v weed || micromamba create --yes --quiet --prefix $(abspath $@) -c conda-forge seaweedfs

$(VENV)-docs/.installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --editable . --group docs
	touch $@

# torchtitan needs older datasets and tokenizers, so it gets its own environment.
$(VENV)-torchtitan/.installed: pyproject.toml Makefile | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --editable ".[torchtitan]" \
		"torchtitan==0.4.0" "$(TORCH)" pytest
	touch $@

# datatrove asks for NumPy 2, but the two writers that the tests use run on NumPy 1.
$(VENV)-oldest/.installed: pyproject.toml Makefile | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --resolution lowest-direct --group oldest \
		--editable ".[$(OLDEST)]"
	$(BIN)/uv pip install --quiet --python $(@D) --no-deps "datatrove==0.10.1" humanize loguru
	touch $@

# The development environment has an XGBoost without CUDA, under the same name.
$(VENV)-gpu/.installed: pyproject.toml Makefile | has-gpu $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --editable ".[augment,gpu-jpeg,trees]" \
		"$(TORCH)" "$(CUPY)" pytest
	touch $@

$(PEERS)/.peers: benchmarks/peers.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --requirement $<
	touch $@

# Mosaic Streaming pins its own NumPy and Transformers.
$(PEERS)-mosaic/.installed: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) "mosaicml-streaming==0.13.0"
	touch $@
