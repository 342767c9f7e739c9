PYTHON ?= python3
BIN := .venv/bin
CORE := .venv/core-installed
INSTALLED := .venv/installed

.PHONY: demo install test test-deploy lint

# Only what the demo needs. Without an NVIDIA GPU, torch's CPU build saves 4 GB. If its index cannot be reached, the
# line after installs the usual torch.
$(CORE): pyproject.toml
	$(PYTHON) -m venv .venv
	-command -v nvidia-smi || $(BIN)/pip install torch --index-url https://download.pytorch.org/whl/cpu --retries 1 --timeout 15
	$(BIN)/pip install --editable .
	touch $@

demo: $(CORE)
	$(BIN)/monai-unc demo

# The extras need torchvision, which works only with the torch that it was built for. So the demo's torch makes way.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -c "import torchvision" 2>/dev/null || $(BIN)/pip uninstall --quiet --yes torch
	$(BIN)/pip install --editable ".[all]"
	touch $@ $(CORE)

install: $(INSTALLED)

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
	if nvidia-smi --list-gpus >/dev/null 2>&1; then $(BIN)/pytest --gpu -m gpu; fi

# The SDK is removed again, because every `import monai` would load it and CuPy.
DEPLOY := monai-deploy-app-sdk holoscan-cu13 cupy-cuda13x
test-deploy: $(INSTALLED)
	$(BIN)/pip install --quiet --editable ".[deploy]"
	NEEDS_DEPLOY=1 $(BIN)/pytest tests/test_deploy.py; status=$$?; $(BIN)/pip uninstall --quiet --yes $(DEPLOY); exit $$status

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
