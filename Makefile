PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# NVIDIA's lean runtimes, which need no GPU. They share package names, so each has its own folder.
TENSORRT := $(addprefix $(VENV)/tensorrt/,10.16.1.11 11.4.0.106)
ifneq ($(shell uname -m),x86_64)
TENSORRT :=
endif
# The oldest supported release, beside the newest. It has wheels up to Python 3.12.
ONNXRUNTIME := $(if $(shell $(PYTHON) -c 'import sys; print("yes" * (sys.version_info < (3, 13)))'),$(VENV)/onnxruntime/1.19.2)
# The newest supported release, beside the one that `dev` installs.
TRITON := $(VENV)/triton/3.9.0
# Triton kernels that others wrote.
LIGER := $(VENV)/liger/0.8.7

.PHONY: demo test test-slow test-jetson lint format

demo: $(VENV)/.run
	$(BIN)/ferrule run examples/digits/digits.onnx --plugins examples/digits/plugins.py \
		--input image=examples/digits/images/7.pgm

test: $(VENV)/.dev $(TENSORRT) $(ONNXRUNTIME)
	$(BIN)/pytest -q -n auto -m "not slow"

test-slow: $(VENV)/.dev $(TENSORRT) $(ONNXRUNTIME) $(TRITON) $(LIGER)
	$(BIN)/pytest -q -n auto --dist worksteal -m slow

# Also needs QEMU and aarch64's C library: on Debian, qemu-user and libc6-arm64-cross.
test-jetson: $(VENV)/.dev
	$(BIN)/pip install -q -e '.[cuda12]' ziglang
	$(BIN)/pytest -q tests/hosts/tensorrt/jetson.py tests/ops/aarch64.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[cuda13]'
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[dev]'
	touch $@ $(VENV)/.run

$(VENV)/tensorrt/%: | $(BIN)/python
	rm -rf $@.partial
	$(BIN)/pip install -q --no-deps --only-binary :all: --target $@.partial \
		tensorrt-lean-cu13-libs==$* tensorrt-lean-cu13-bindings==$*
	mv $@.partial $@

$(VENV)/onnxruntime/%: | $(BIN)/python
	rm -rf $@.partial
	$(BIN)/pip install -q --no-deps --only-binary :all: --target $@.partial onnxruntime==$*
	mv $@.partial $@

$(VENV)/triton/%: | $(BIN)/python
	rm -rf $@.partial
	$(BIN)/pip install -q --no-deps --only-binary :all: --target $@.partial triton==$*
	mv $@.partial $@

$(VENV)/liger/%: | $(BIN)/python
	rm -rf $@.partial
	$(BIN)/pip install -q --no-deps --only-binary :all: --target $@.partial liger-kernel==$*
	mv $@.partial $@
