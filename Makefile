PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONSTRAINTS := torch==2.13.0
DEMO := demo-output
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

# Without bytecode, every start of Python compiles torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install lint test demo benchmark clean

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

demo: install
	rm -rf $(DEMO)
	$(BIN)/weighbridge convert $(MODEL) $(DEMO)/w4a16 --to compressed-tensors --scheme w4a16-g64
	$(BIN)/weighbridge convert $(DEMO)/w4a16 $(DEMO)/humming --to humming
	$(BIN)/weighbridge verify $(DEMO)/humming --against $(DEMO)/w4a16 --report $(DEMO)/report.json --report $(DEMO)/report.html
	$(BIN)/weighbridge gate $(DEMO)/report.json --checkpoint $(DEMO)/humming

benchmark: install
	$(BIN)/python -m benchmarks.speed

clean:
	rm -rf $(VENV) $(DEMO) build dist
