# README.md describes the targets. Everything that they make goes under build/.
PYTHON ?= python3
# These come only from make's command line: other software sets such names in the environment.
ifeq ($(origin ARCHS) $(findstring sm_,$(ARCHS)),environment sm_)
$(warning ARCHS in the environment is ignored: give it after the target, as in `make generate ARCHS=sm_90a`)
endif
ARCHS =
WORKLOAD =
CONFIGS =
GPUS =
KERNELS =
CUDA = 13
PLATFORM =
TESTS =
BASE = HEAD
ONLY =

# As one word of a shell's command, whatever it holds.
quoted = '$(subst ','\'',$(1))'

# make takes any NAME=value in silence, and a misspelt choice would cost a long build of the wrong wheel.
OURS := ARCHS WORKLOAD CONFIGS GPUS KERNELS CUDA PLATFORM TESTS BASE ONLY MODEL PYTHON JOBS REQUIRE_GPU
OTHERS := $(filter-out $(OURS),$(foreach name,$(.VARIABLES),$(if $(filter command,$(origin $(name))),$(name))))
resembled_by = $(shell $(PYTHON) -c 'import difflib, sys; \
	print(*difflib.get_close_matches(sys.argv[1].upper(), sys.argv[2:], 1, 0.79))' $(call quoted,$(1)) $(OURS))
$(foreach name,$(OTHERS),$(foreach meant,$(call resembled_by,$(name)), \
	$(error there is no $(name)=; the nearest is $(meant)=)))

VENV := build/venv
# cuda.h, for the emulator. Expanded late: the environment may not exist yet.
CUDA_INCLUDE = $(wildcard $(VENV)/lib/python*/site-packages/nvidia/cu13/include)
JOBS := $(shell nproc)
PY := $(VENV)/bin/python
RUN := PYTHONPATH=build/site $(PY)
# In the order of their names: by default a slow file with few tests would come last, and run alone.
PYTEST = $(PY) -m pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder
CHOICES = --archs $(call quoted,$(ARCHS)) --workload $(call quoted,$(WORKLOAD)) --cuda $(call quoted,$(CUDA)) \
	--gpus $(call quoted,$(GPUS)) --kernels $(call quoted,$(KERNELS))
C_SOURCES = $(shell find emulator examples gpu_check pkg templates tests -name '*.[ch]' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# Two makes may run at once. With LOCK a command waits for the other make's turn at the same target, and
# with ONCE it then ends if that has done the work. Each lasts for one shell, so such a recipe is one line.
LOCK = mkdir -p build/locks && exec 9> build/locks/$(subst /,-,$@) && flock 9 &&
ONCE = $(LOCK) { test -n "$$(find $^ -newer $@ 2>&1)" || exit 0; } && mkdir -p $(@D) &&

.DEFAULT_GOAL := wheel
.DELETE_ON_ERROR:
.PHONY: generate wheel same-code lint format test test-all test-setup clean site cross-compiler

generate: site
	$(RUN) -m generator.generate $(CHOICES) --configs $(call quoted,$(CONFIGS))

# Packs what `make generate` left. It generates first only if nothing is there, or if a choice is given.
CHOSEN := $(filter command,$(foreach name,ARCHS WORKLOAD CONFIGS CUDA GPUS KERNELS,$(origin $(name))))$(filter generate,$(MAKECMDGOALS))
GENERATED := $(if $(CHOSEN),generate,$(if $(wildcard build/cubins/manifest.json),,generate))
wheel: site $(GENERATED)
	$(RUN) -m generator.package --platform $(call quoted,$(PLATFORM))

ifneq ($(PLATFORM),)
site: cross-compiler
cross-compiler:
	@$(PYTHON) -m generator.dist.platforms $(call quoted,$(PLATFORM))
endif

# Proves that a refactoring changed no instruction. See CONTRIBUTING.md.
same-code: site
	$(RUN) -m generator.same_code $(CHOICES) --base $(call quoted,$(BASE)) --only $(call quoted,$(ONLY))

lint: $(VENV)/.test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	PYTHONPATH=pkg:. $(VENV)/bin/lint-imports --cache-dir build/cache/imports
	CFLAGS=-Werror $(PY) setup.py --quiet build_ext --force --build-lib build/lint --build-temp build/lint
	@$(VENV)/bin/clang-format --dry-run --Werror $(C_SOURCES)

format: $(VENV)/.test
	$(VENV)/bin/ruff check --quiet --fix-only .
	$(VENV)/bin/ruff format --quiet .
	@$(VENV)/bin/clang-format -i $(C_SOURCES)

TEST_TOOLS := emulator peers build/peers/torch/.installed

# As `lint test-setup`, but with neither waiting for the other.
test: site $(VENV)/.test
	$(MAKE) --silent -j$(JOBS) lint $(TEST_TOOLS)
	$(call list_for_tests,)
	$(PYTEST) -m 'not exhaustive' $(TESTS)

# Its own tests compile and gate every shipped variant, and run each on the emulator.
test-all: lint test-setup
	$(PYTEST) $(TESTS)

# The tests have a package of their own, and leave the kernels of `make generate` alone.
test-setup: site $(VENV)/.test
	$(MAKE) --silent -j$(JOBS) $(TEST_TOOLS)
	$(call list_for_tests,)

clean:
	find build -mindepth 1 -maxdepth 1 -not -name README.md -exec rm -rf {} +

# Makes $(1)/site, the package as a wheel would install it: links to pkg/, the C modules and $(1)/cubins.
# Another program may be importing from it, so each link is replaced by a rename and only dead ones go.
define link_package
	@$(LOCK) mkdir -p $(1)/site && find $(1)/site -xtype l -not -name cubins -delete && \
		cp -rsf $(call quoted,$(CURDIR))/pkg/tilewright $(call quoted,$(CURDIR))/build/native/tilewright $(1)/site/ && \
		ln -sfn ../../cubins $(1)/site/tilewright/cubins
endef

# The tests' package lists every shipped kernel of the architectures $(1), and compiles each when it is first read.
# The tests start a thousand Pythons, which may have been told to keep no bytecode of their own.
define list_for_tests
	$(call link_package,build/test)
	@ln -sf $(call quoted,$(CURDIR))/tests/support/sitecustomize.py build/test/site/
	$(RUN) -m tests.support.listing --archs $(call quoted,$(1))
	@$(PY) -m compileall -q build/test/site generator
endef

site: build/native/.built $(if $(filter 12,$(CUDA)),$(VENV)/.cuda12)
	$(call link_package,build)

# setup.py declares the constants of cuda.h that the runtime's Python names.
build/native/.built: setup.py $(wildcard $(addprefix pkg/tilewright/runtime/,native/* *.py */*.py)) $(VENV)/.build
	@$(ONCE) $(PY) setup.py --quiet build_ext --force --build-lib $(@D) --build-temp $(@D)/objects && touch $@

# Each stamp is a copy of what was installed: a checkout that only dates a list anew rebuilds nothing.
INSTALL = @$(LOCK) cmp -s $< $@ || { echo "installing $<" && { test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D); } && \
	$(@D)/bin/python -m pip install --quiet -r $< && cp $< $@; }

$(VENV)/.build: requirements/build.txt
	$(INSTALL)

$(VENV)/.cuda12: requirements/cuda12.txt | $(VENV)/.build
	$(INSTALL)

$(VENV)/.test: requirements/test.txt | $(VENV)/.cuda12
	$(INSTALL)

# A CUDA build of torch pins Triton and CUDA packages that clash with ours.
build/peers/torch/.installed: requirements/torch.txt
	$(INSTALL)

include emulator/emulator.mk
include tests/quick.mk
include emulator/calibration/peers.mk
include benchmarks/host/host.mk
include generator/tune/tune.mk
include benchmarks/versus/versus.mk
include gpu_check/gpu_check.mk
include examples/examples.mk
include emulator/frameworks/cuda_torch.mk
include tests/vllm/vllm.mk
include tests/packaging/aarch64.mk
include tests/gptqmodel/gptqmodel.mk
