PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONSTRAINTS := torch==2.13.0
LOADERS := .venv-loaders
LLAMA_CPP := build/llama-cpp
DEMO := demo-output
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

# Without bytecode, every start of Python compiles torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install lint test conformance demo benchmark clean

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml Makefile
	$(PYTHON) -m venv $(VENV)
	printf '%s\n' $(CONSTRAINTS) > $(VENV)/constraints.txt
	$(BIN)/pip install --quiet --constraint $(VENV)/constraints.txt $(CONSTRAINTS) --editable '.[dev]'
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses 2

# vLLM pins other versions than we do. Its compiled parts and their libraries are never loaded.
$(LOADERS)/.installed: tests/conformance/requirements.txt Makefile
	$(PYTHON) -m venv --clear $(LOADERS)
	$(LOADERS)/bin/pip install --quiet --no-compile $(CONSTRAINTS) --requirement $<
	$(LOADERS)/bin/pip install --quiet --no-compile --no-deps vllm==0.35.0 humming-kernels==0.1.20 triton==3.6.0
	$(LOADERS)/bin/pip install --quiet --no-compile --no-deps --target $(LOADERS)/libraries \
		sglang==1.0.1 humming-kernels==0.1.21.post1
	touch $@

# Linux needs MLX's CPU backend by name. On a platform without a build, its tests are skipped.
$(LOADERS)/mlx/.installed: $(LOADERS)/.installed
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile 'mlx[cpu]==0.32.5' mlx-lm==0.32.2 && touch $@ \
		|| { rm -rf $(@D); test -z "$$CI"; }

# Without micromamba, the tests take llama.cpp from the PATH. Without that too, they are skipped, except in CI.
$(LLAMA_CPP)/bin/llama-results:
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(CURDIR)/$(LLAMA_CPP) --override-channels --channel conda-forge \
			'llama.cpp=9222=cpu*'; \
	else command -v llama-results >/dev/null || test -z "$$CI"; fi

conformance: install $(LLAMA_CPP)/bin/llama-results $(LOADERS)/.installed $(LOADERS)/mlx/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses 2 --dist loadfile -m conformance tests/conformance

demo: install
	rm -rf $(DEMO)
	$(BIN)/weighbridge convert $(MODEL) $(DEMO)/w4a16 --to compressed-tensors --scheme w4a16-g64
	$(BIN)/weighbridge convert $(DEMO)/w4a16 $(DEMO)/humming --to humming
	$(BIN)/weighbridge verify $(DEMO)/humming --against $(DEMO)/w4a16 --report $(DEMO)/report.json --report $(DEMO)/report.html
	$(BIN)/weighbridge gate $(DEMO)/report.json --checkpoint $(DEMO)/humming

benchmark: install
	$(BIN)/python -m benchmarks.speed

clean:
	rm -rf $(VENV) $(LOADERS) $(DEMO) build dist
