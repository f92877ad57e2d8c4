PYTHON ?= python3
BIN := .venv/bin

PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps
COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate

.PHONY: install run test test-gpu lint format generated lock bench-install

install: .venv/.installed

.venv/.installed: pyproject.toml requirements/runtime.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 14) else "graphferry needs Python 3.11 to 3.13: try make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@# torch brings its own dependencies: NVIDIA's libraries with PyPI's build, and none with a CPU build.
	$(BIN)/python -m pip install --disable-pip-version-check --constraint requirements/runtime.txt --editable .
	@touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.installed requirements/%.txt
	$(PIP) --requirement requirements/$*.txt
	@touch $@

examples/mlp.pt: examples/mlp.py | install
	$(BIN)/python $<

run: install examples/mlp.pt
	$(BIN)/graphferry serve $(ARGS)

test: .venv/.dev examples/mlp.pt
	$(BIN)/python -m compileall -q graphferry app engine  # confined processes cannot save bytecode
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# It needs only engine/, so without a .venv it uses $(PYTHON) as it is. DEVICE=cpu runs the same on the CPU.
test-gpu: $(if $(wildcard .venv/.installed),.venv/.dev)
	PYTHONPATH="$(CURDIR):$$PYTHONPATH" TEST_DEVICE=$(DEVICE) $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) \
		-m pytest -rs --confcutdir tests/gpu tests/gpu $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

generated: .venv/.dev
	cd app/dataplane/codecs/oip_grpc && "$(CURDIR)/$(BIN)/python" -m grpc_tools.protoc -I . -o inference.binpb inference.proto
	$(BIN)/python -m app.routes.application > openapi/openapi.json
	$(BIN)/python -m engine.lower.support > docs/operators.md

bench-install: .venv/.dev .venv/.bench

lock: .venv/.dev
	$(COMPILE) pyproject.toml --output-file requirements/runtime.txt
	$(COMPILE) --group dev --no-emit-package openvino-telemetry --constraints requirements/runtime.txt --output-file requirements/dev.txt
	$(COMPILE) --group bench --constraints requirements/runtime.txt --constraints requirements/dev.txt --output-file requirements/bench.txt
	$(COMPILE) --group mlserver --output-file requirements/mlserver.txt
