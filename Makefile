PYTHON ?= python3
# More than two cores have, since many tests wait on real processes.
WORKERS ?= 4
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test chaos lint images
demo: $(INSTALLED)
	$(BIN)/fedge demo

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile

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
