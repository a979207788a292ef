# Each target installs what it needs into .venv/. PYTHON may be any version: it only installs uv,
# which finds or downloads the version that .python-version names.
ifeq ($(OS),Windows_NT)
PYTHON ?= python
SCRIPTS := Scripts
else
PYTHON ?= python3
SCRIPTS := bin
endif
BIN := .venv/$(SCRIPTS)
UV := build/uv/$(SCRIPTS)/uv
INSTALL := $(UV) pip install --quiet --python .venv
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile
DEMO := build/demo

.PHONY: demo test test-quick lint

demo: .venv/installed
	$(BIN)/vad train --normal sample_videos/normal --model $(DEMO)/model.safetensors --overwrite
	$(BIN)/vad score sample_videos/test --model $(DEMO)/model.safetensors --out $(DEMO)/results
	$(BIN)/vad eval --gt sample_videos/labels --scores $(DEMO)/results
	$(BIN)/vad report $(DEMO)/results --gt sample_videos/labels

test: .venv/installed-dev
	$(PYTEST)

test-quick: .venv/installed-dev
	$(PYTEST) -m "not slow"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# In this directory, a pyenv shim would obey .python-version and fail if that version is missing.
build/uv/installed:
	cd / && $(PYTHON) -m venv "$(CURDIR)/build/uv"
	build/uv/$(SCRIPTS)/python -m pip install --quiet uv
	touch $@

# TORCH optionally selects a PyTorch build, such as TORCH="torch --index-url URL".
.venv/installed: pyproject.toml .python-version | build/uv/installed
	$(UV) venv --quiet --allow-existing .venv
	$(if $(TORCH),$(INSTALL) $(TORCH))
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed | build/uv/installed
	$(INSTALL) --editable ".[dev]"
	touch $@
