PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test test-deploy lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[all]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/monai-unc demo

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# The SDK is removed again, because every `import monai` would load it.
test-deploy: $(INSTALLED)
	$(BIN)/pip install --quiet --editable ".[deploy]"
	NEEDS_DEPLOY=1 $(BIN)/pytest tests/test_deploy.py; status=$$?; $(BIN)/pip uninstall --quiet --yes monai-deploy-app-sdk; exit $$status

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
