# .venv has the package alone, on PYTHON. .venv-dev has the development tools, on the Python of .python-version.
PYTHON ?= python3
VENV ?= .venv
DEV := .venv-dev
UV := $(VENV)/bin/uv
# Nothing is built from source but this package.
INSTALL := $(UV) pip install --quiet --only-binary :all:
INSTALL_EDITABLE := $(INSTALL) --no-binary sb3-pendulum

# uv compiles no bytecode at install time. Without a cache, each import of torch takes three times as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test lint docs test-recorder test-wheel

# For example: make train ARGS="--links 2 --seeds 0-7"
train: $(VENV)/.installed
	$(VENV)/bin/sb3-pendulum train $(ARGS)

test: $(DEV)/.installed
	$(DEV)/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(DEV)/.installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

# The manual as a web site, in site/.
docs: $(DEV)/.installed
	$(DEV)/bin/zensical build --strict

# moviepy requires an older Pillow, so the recorder extra gets its own environment.
test-recorder: | $(UV)
	$(UV) venv --quiet --clear .venv-recorder
	grep -v '^pillow' constraints.txt | $(INSTALL_EDITABLE) --python .venv-recorder --constraints - --editable ".[recorder,test]"
	.venv-recorder/bin/python -c "import moviepy"
	.venv-recorder/bin/python -m pytest tests/test_video_recorder.py tests/test_runs.py::test_write_video_encodes_side_view_frames

# Installs the built wheel on Python 3.15, outside the checkout, and trains one link to a video and a controller in C.
test-wheel: | $(UV)
	set -e; directory=$$(mktemp -d); trap 'rm -rf "$$directory"' EXIT; \
	$(UV) build --quiet --out-dir "$$directory"; \
	$(UV) venv --quiet --python 3.15 "$$directory/venv"; \
	$(INSTALL) --python "$$directory/venv" --constraints constraints.txt "$$(echo "$$directory"/*.whl)[export]"; \
	cd "$$directory"; \
	venv/bin/sb3-pendulum train --links 1; \
	test -s runs/links_1/seed_0/video.mp4; \
	venv/bin/sb3-pendulum export runs/links_1/seed_0 --c

# Outside the checkout, so that pyenv does not apply .python-version to PYTHON.
$(UV):
	cd / && $(PYTHON) -m venv "$(abspath $(VENV))"
	$(VENV)/bin/python -m pip install --quiet --constraint constraints.txt uv

$(VENV)/.installed: pyproject.toml constraints.txt | $(UV)
	@echo "Installing into $(VENV)"
	$(INSTALL_EDITABLE) --python $(VENV) --constraints constraints.txt --editable .
	touch $@

$(DEV)/.installed: pyproject.toml constraints.txt .python-version | $(UV)
	@echo "Installing into $(DEV)"
	$(UV) venv --quiet --clear $(DEV)
	$(INSTALL_EDITABLE) --python $(DEV) --constraints constraints.txt --editable ".[test,lint,docs]"
	touch $@
