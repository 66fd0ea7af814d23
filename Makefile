# Each target sets up what it needs under $(VENV). It needs only Python 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
SCRIPTS = $(if $(filter Windows_NT,$(OS)),Scripts,bin)
BIN = $(VENV)/$(SCRIPTS)
PIP = $(BIN)/python -m pip install --quiet
# All but `clinical`, whose PyTorch can take gigabytes. Its tests skip without it.
EXTRAS = azure,bedrock,vertex,socks,redis,temporal,gateway,langchain,openai,pydantic-ai,mcp
PYTEST = pytest -q -n auto --maxprocesses 4 --dist worksteal $(ARGS)

.PHONY: install demo test test-newest test-lowest lint bench

install: $(VENV)/.installed

demo: $(VENV)/.installed
	@$(BIN)/modelreg demo

test: $(VENV)/.development
	$(BIN)/python -m $(PYTEST)

# The suite in a new environment for $(PYTHON), with the newest or the lowest dependencies that we allow.
test-newest: RESOLUTION = highest
test-newest: GROUPS = --group test-newest
test-lowest: RESOLUTION = lowest-direct
# Those pages need the newest group. The lowest pydantic-ai works with neither the newest anthropic nor the lowest openai.
test-lowest: ARGS += --ignore tests/gateway/test_clients.py \
	-k 'not (python_runs and integrations.md or still_runs and 85c14dc or streamed_tool_loop and pydantic-ai)'
test-newest test-lowest: $(VENV)/.development
	$(BIN)/uv venv --quiet --clear --python $(PYTHON) .venv-$@
	$(BIN)/uv pip compile --quiet --python .venv-$@ --resolution $(RESOLUTION) --extra all --no-deps \
		pyproject.toml >.venv-$@/pins.txt
	$(BIN)/uv pip install --quiet --python .venv-$@ --constraints .venv-$@/pins.txt --editable '.[$(EXTRAS)]' --group test $(GROUPS)
	@# Only tests read this list of attribute names, which an old SDK would hold back.
	$(BIN)/uv pip install --quiet --python .venv-$@ --no-deps --upgrade opentelemetry-semantic-conventions
	.venv-$@/$(SCRIPTS)/python -m $(PYTEST)

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports

bench: $(VENV)/.development
	$(BIN)/python -m tests.benchmarks.peers $(ARGS)

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	@touch $@

$(VENV)/.development: $(VENV)/.installed
	$(PIP) 'pip>=25.1'
	$(PIP) --editable '.[$(EXTRAS)]' --group test --group test-newest --group lint --group bench
	@touch $@
