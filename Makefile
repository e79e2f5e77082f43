PYTHON ?= python3
VENV ?= .venv
-include $(VENV)/torch.mk  # the last install's TORCH and TORCH_INDEX, so that later calls need not repeat them
TORCH ?= torch==2.13.0
TORCH_INDEX ?=
LAB_OPTIONS ?=
BIN := $(abspath $(VENV))/bin

.PHONY: reproduce test lint lab bench gpu pretend-gpu figures notebooks install install-cirkit install-peers always

reproduce: install  ## Run every notebook, redraw the figures, and build the site, which index.html opens
	"$(BIN)/pcnum" reproduce

test: install
	OMP_NUM_THREADS=1 "$(BIN)/python" -m pytest -n 2

lint: install
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

lab: install  ## It opens in notebooks/, but serves the whole checkout, so that links to the manual work
	"$(BIN)/jupyter" lab --allow-root --FileContentsManager.preferred_dir=notebooks $(LAB_OPTIONS) .

bench: install-cirkit
	"$(BIN)/pcnum" bench --out build/bench-cpu.csv

gpu: install  ## The CUDA tests, then the benchmark, whatever their outcome. It fails at the end if either did
	@"$(BIN)/python" -c "import sys, torch; torch.cuda.is_available() or sys.exit(f'torch {torch.__version__} finds no CUDA device')"
	@$(MAKE) --no-print-directory install-cirkit || echo "libcirkit could not be installed, so the benchmark runs without it"
	@"$(BIN)/python" -m pytest -m cuda; tests=$$?; \
	"$(BIN)/pcnum" bench --device cuda --out build/bench-cuda.csv || exit; \
	[ $$tests = 0 ] || { echo "The benchmark has finished, but the CUDA tests above failed"; exit $$tests; }

pretend-gpu: install  ## The CUDA tests on a pretend GPU
	OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES= "$(BIN)/python" -m pytest --pretend-cuda -p no:cacheprovider

figures: install  ## Redraw figures/ and rewrite docs/claims.md from data/results
	"$(BIN)/pcnum" figures
	"$(BIN)/pcnum" claims --out docs/claims.md

notebooks: install  ## Refresh the outputs that are committed in notebooks/
	"$(BIN)/pcnum" reproduce
	cp build/notebooks/*.ipynb notebooks/

install: $(VENV)/installed

install-cirkit: $(VENV)/cirkit-installed

install-peers: $(VENV)/peers-installed  ## The other libraries that the tests of the audit and the trace examine

# pip would take one version's builds from two indexes for the same, so a change forces it.
INSTALLED_TORCH ?= torch==2.13.0
ifneq ($(strip $(TORCH) $(TORCH_INDEX)),$(strip $(INSTALLED_TORCH)))
REINSTALL := --force-reinstall
$(VENV)/installed: always
endif

$(VENV)/installed: pyproject.toml
	rm -f "$@"
	$(PYTHON) -m venv "$(VENV)"
	"$(BIN)/pip" install --quiet $(REINSTALL) $(if $(TORCH_INDEX),--index-url "$(TORCH_INDEX)") "$(TORCH)"
	printf '%s\n' "TORCH ?= $(TORCH)" "TORCH_INDEX ?= $(TORCH_INDEX)" "INSTALLED_TORCH := $(TORCH) $(TORCH_INDEX)" > "$(VENV)/torch.mk"
	"$(BIN)/pip" install --quiet --editable ".[notebooks,dev]"
	touch "$@"

$(VENV)/cirkit-installed: $(VENV)/installed
	"$(BIN)/pip" install --quiet --editable ".[notebooks,dev,cirkit]"
	touch "$@"

# In a folder of their own, since this cirkit must not replace the other. SPFlow needs einops even where
# the extra `cirkit` is skipped.
$(VENV)/peers-installed: $(VENV)/installed
	"$(BIN)/pip" install --quiet --editable ".[notebooks,dev,cirkit,klay]"
	"$(BIN)/pip" install --quiet --no-deps --upgrade --target "$(VENV)/peers" libcirkit==0.3.1 spflow==1.1.0 "einops~=0.8.2" fast_pytorch_kmeans pydot \
		pyro-ppl==1.9.2 pyro-api pomegranate==1.1.2 apricot-select deeprob-kit==1.1.0 scikit-learn joblib narwhals threadpoolctl \
		pytorch-crf==0.7.2 torch-struct==0.5 nflows==0.14 normflows==1.7.3
	touch "$@"
