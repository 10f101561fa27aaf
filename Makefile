# README.md describes the targets. Everything that they make goes under build/.
PYTHON ?= python3
# These come only from make's command line: other software sets such names in the environment.
ARCHS =
WORKLOAD =
CONFIGS =
CUDA = 13
TESTS =

VENV := build/venv
# cuda.h, for the emulator. Expanded late: the environment may not exist yet.
CUDA_INCLUDE = $(wildcard $(VENV)/lib/python*/site-packages/nvidia/cu13/include)
JOBS := $(shell nproc)
PY := $(VENV)/bin/python
RUN := PYTHONPATH=build/site $(PY)
CHOICES = --archs '$(ARCHS)' --workload '$(WORKLOAD)' --cuda '$(CUDA)'
C_SOURCES = $(shell find emulator gpu_check pkg templates tests -name '*.[ch]' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.DEFAULT_GOAL := wheel
.DELETE_ON_ERROR:
.PHONY: generate wheel demo lint format test test-all test-setup clean site

generate: site
	$(RUN) -m generator.generate $(CHOICES) --configs '$(CONFIGS)'

# Packs what `make generate` left. It generates first only if nothing is there, or if a choice is given.
CHOSEN := $(filter command,$(origin ARCHS) $(origin WORKLOAD) $(origin CONFIGS) $(origin CUDA))$(filter generate,$(MAKECMDGOALS))
wheel: site $(if $(CHOSEN),generate,$(if $(wildcard build/cubins/manifest.json),,generate))
	$(RUN) -m generator.package

demo: generate
	$(MAKE) wheel
	rm -rf build/demo && $(PYTHON) -m venv build/demo
	build/demo/bin/python -m pip install --quiet build/dist/tilewright-*.whl
	@if build/demo/bin/python -I -c 'import sys, tilewright; sys.exit(not tilewright.is_available())'; then \
		PATH=build/demo/bin build/demo/bin/python -I examples/demo.py; \
	else \
		echo "No GPU that this wheel runs on: building the emulator." && $(MAKE) --silent -j$(JOBS) emulator && \
		PATH=build/demo/bin LD_LIBRARY_PATH=build/emulator build/demo/bin/python -I examples/demo.py; \
	fi

lint: $(VENV)/.test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	@$(VENV)/bin/clang-format --dry-run --Werror $(C_SOURCES)

format: $(VENV)/.test
	$(VENV)/bin/ruff check --quiet --fix-only .
	$(VENV)/bin/ruff format --quiet .
	@$(VENV)/bin/clang-format -i $(C_SOURCES)

test: lint test-setup
	$(PY) -m pytest -n $(JOBS) --dist loadfile -m 'not exhaustive' $(TESTS)

test-all: lint test-setup
	$(PY) -m pytest -n $(JOBS) --dist loadfile $(TESTS)

# The tests have default kernels of their own, and leave those of `make generate` alone.
test-setup: site $(VENV)/.test
	$(MAKE) --silent -j$(JOBS) emulator peers build/peers/torch/.installed
	$(call link_package,build/test)
	$(RUN) -m generator.generate --output build/test/cubins > build/test/generate.log

clean:
	find build -mindepth 1 -maxdepth 1 -not -name README.md -exec rm -rf {} +

# Makes $(1)/site, the package as a wheel would install it: links to pkg/, the C modules and $(1)/cubins.
define link_package
	@rm -rf $(1)/site && mkdir -p $(1)/site
	@cp -rsf '$(CURDIR)/pkg/tilewright' '$(CURDIR)/build/native/tilewright' $(1)/site/
	@ln -s ../../cubins $(1)/site/tilewright/cubins
endef

site: build/native/.built
	$(call link_package,build)

build/native/.built: setup.py $(wildcard pkg/tilewright/runtime/native/* pkg/tilewright/runtime/*.py) $(VENV)/.build
	$(PY) setup.py --quiet build_ext --force --build-lib build/native --build-temp build/native/objects
	@touch $@

$(VENV)/.build: requirements/build.txt
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install --quiet -r $<
	@touch $@

$(VENV)/.test: requirements/test.txt $(VENV)/.build
	$(PY) -m pip install --quiet -r $<
	@touch $@

# A CUDA build of torch pins Triton and CUDA packages that clash with ours.
build/peers/torch/.installed: requirements/torch.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -r $<
	@touch $@

include emulator/emulator.mk
include tests/peers/peers.mk
include benchmarks/host/host.mk
include generator/tune/tune.mk
include benchmarks/versus/versus.mk
include gpu_check/gpu_check.mk
