# `make demo` and `make test` do all of their own set-up on Debian or Ubuntu.
VENV ?= .venv
PYTHON := $(VENV)/bin/python
BUILD := build/dev
# CI turns this on. A newer compiler's warnings should not stop anyone else.
WERROR ?= OFF
SOURCES = $(shell find bench cli examples include libtorch python src tests -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')
export PYTHONPATH := $(CURDIR)/$(BUILD)/python

.PHONY: demo packages build build-torch test gpu-check lint lint-cpp lint-kernels lint-python format
.PHONY: manual package-check wheel wheel-check

demo: packages
	cmake --preset demo
	cmake --build --preset demo --parallel $$(nproc)
	build/demo/bin/box_head
	@echo
	@echo "Next, convert a real model. Run \`pip install '.[torch]'\`, and follow docs/index.md."

packages:
	scripts/install-packages

$(VENV)/building: | packages
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet 'nanobind>=2.10' uv
	touch $@

$(VENV)/testing: requirements-dev.txt $(VENV)/building
	$(VENV)/bin/uv pip install --quiet --system-certs --python $(PYTHON) -r $<
	touch $@

$(VENV)/documenting: requirements-docs.txt $(VENV)/building
	$(VENV)/bin/uv pip install --quiet --system-certs --python $(PYTHON) -r $<
	touch $@

$(BUILD)/build.ninja: | $(VENV)/building
	cmake --preset dev -DSIEVELET_WERROR=$(WERROR) -DPython_EXECUTABLE=$(abspath $(PYTHON))

build: $(BUILD)/build.ninja
	cmake --build $(BUILD) --parallel $$(nproc)

# The operators for libtorch wait for PyTorch's download, which runs beside the rest of the build.
build-torch: build $(VENV)/testing
	cmake $(BUILD) -DSIEVELET_TORCH=ON
	cmake --build $(BUILD) --parallel $$(nproc)

# Threads that spin as they wait would take the cores from the other test processes.
test: build-torch
	$(BUILD)/bin/sievelet_tests --gtest_brief=1
	OMP_WAIT_POLICY=passive $(PYTHON) -m pytest -n auto --maxprocesses 8 --dist loadfile

gpu-check: build-torch
	PYTHON=$(PYTHON) scripts/gpu-check $(BUILD)

lint: lint-python lint-cpp lint-kernels
	scripts/check-layers

lint-cpp: $(BUILD)/build.ninja
	scripts/install-packages clang-format clang-tidy-22 || \
	  scripts/install-packages clang-format clang-tidy libomp-dev
	clang-format --dry-run --Werror $(SOURCES)
	scripts/tidy $(BUILD)

lint-kernels: build $(VENV)/testing
	$(PYTHON) scripts/check-kernels $(BUILD)

lint-python: $(VENV)/testing
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

format: $(VENV)/testing
	clang-format -i $(SOURCES)
	$(VENV)/bin/ruff format

package-check: build
	PYTHON=$(PYTHON) scripts/check-packages $(BUILD)

manual: $(VENV)/documenting
	scripts/install-packages doxygen
	PATH="$(abspath $(VENV))/bin:$$PATH" mkdocs build --strict

wheel: $(VENV)/building
	$(PYTHON) -m pip install --quiet 'auditwheel>=6.8'
	PYTHON=$(PYTHON) scripts/build-wheel
	PYTHON=$(PYTHON) scripts/check-wheel dist/sievelet-*.whl portable

wheel-check: $(VENV)/building
	PYTHON=$(PYTHON) scripts/check-wheel dist/sievelet-*.whl portable torch
