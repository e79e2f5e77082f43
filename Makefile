PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(abspath $(VENV))/bin

.PHONY: reproduce test lint lab bench gpu figures notebooks install install-cirkit install-peers

reproduce: install  ## Run every notebook, redraw the figures, and write index.html
	"$(BIN)/pcnum" reproduce

test: install
	OMP_NUM_THREADS=1 "$(BIN)/python" -m pytest -n 2

lint: install
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

lab: install
	"$(BIN)/jupyter" lab notebooks

bench: install-cirkit
	"$(BIN)/pcnum" bench --out build/bench-cpu.csv

gpu: install-cirkit  ## The CUDA tests, then the benchmark
	@"$(BIN)/python" -c "import sys, torch; torch.cuda.is_available() or sys.exit(f'torch {torch.__version__} finds no CUDA device')"
	"$(BIN)/python" -m pytest -m cuda
	"$(BIN)/pcnum" bench --device cuda --out build/bench-cuda.csv

figures: install  ## Redraw figures/ and rewrite docs/claims.md from data/results
	"$(BIN)/pcnum" figures
	"$(BIN)/pcnum" claims --out docs/claims.md

notebooks: install  ## Refresh the outputs that are committed in notebooks/
	"$(BIN)/pcnum" reproduce
	cp build/notebooks/*.ipynb notebooks/

install: $(VENV)/installed

install-cirkit: $(VENV)/cirkit-installed

install-peers: $(VENV)/peers-installed  ## The other libraries that the audit's tests examine

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv "$(VENV)"
	"$(BIN)/pip" install --quiet "$(TORCH)"
	"$(BIN)/pip" install --quiet --editable ".[notebooks,dev]"
	touch "$@"

$(VENV)/cirkit-installed: $(VENV)/installed
	"$(BIN)/pip" install --quiet --editable ".[notebooks,dev,cirkit]"
	touch "$@"

# In a folder of their own, since this cirkit must not replace the other.
$(VENV)/peers-installed: $(VENV)/cirkit-installed
	"$(BIN)/pip" install --quiet --no-deps --upgrade --target "$(VENV)/peers" libcirkit==0.3.1 spflow==1.1.0 fast_pytorch_kmeans pydot
	touch "$@"
