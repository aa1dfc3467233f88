PYTHON ?= python3
# More than two cores have, since many tests wait on real processes.
WORKERS ?= 4
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test chaos lint images
demo: $(INSTALLED)
	$(BIN)/fedge demo

# Idle threads sleep at once, and leave the cores to other tests.
test: $(INSTALLED)
	GOMP_SPINCOUNT=0 OPENBLAS_THREAD_TIMEOUT=4 $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

chaos: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python -m chaos $(if $(SEED),--seed $(SEED))

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

images: $(INSTALLED)
	$(BIN)/python .ci/images.py $(BUD_OPTIONS)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "The pinned set-up needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[coordinator,backbones,camera,dask,dev]'
	touch $@
