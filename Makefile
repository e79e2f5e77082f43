PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(abspath $(VENV))/bin
NOTEBOOKS := $(sort $(wildcard notebooks/*.ipynb))
EXECUTE := "$(BIN)/jupyter" nbconvert --to notebook --execute --ExecutePreprocessor.record_timing=False --coalesce-streams

.PHONY: reproduce test lint lab bench gpu figures notebooks install install-cirkit

reproduce: install  ## Run every notebook: copies with outputs go to build/notebooks, figures to figures/quick
	$(EXECUTE) --output-dir build/notebooks $(NOTEBOOKS)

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
	$(EXECUTE) --inplace $(NOTEBOOKS)

install: $(VENV)/installed

install-cirkit: $(VENV)/cirkit-installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv "$(VENV)"
	"$(BIN)/pip" install --quiet "$(TORCH)"
	"$(BIN)/pip" install --quiet --editable ".[notebooks,dev]"
	touch "$@"

$(VENV)/cirkit-installed: $(VENV)/installed
	"$(BIN)/pip" install --quiet --editable ".[notebooks,dev,cirkit]"
	touch "$@"
