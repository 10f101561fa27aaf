# Checking and measuring a GPU from a bundle. See docs/guide/gpu-check.md.
BUNDLE := build/gpu-check.zip
OFFLINE := build/offline
.PHONY: gpu-bundle gpu-check bundled-wheel

# CUTLASS takes over a minute for each kernel, so only those of ARCHS are compiled.
BUNDLED_PEERS = $(if $(ARCHS),$(if $(findstring 90,$(ARCHS)),$(filter-out %_sm100.so,$(CUTLASS_KERNELS))) \
	$(if $(findstring 100,$(ARCHS)),$(filter %_sm100.so,$(CUTLASS_KERNELS))),$(CUTLASS_KERNELS))

# The parts are made at once: each has stretches that keep only one core busy.
gpu-bundle: $(VENV)/.build
	@$(MAKE) --no-print-directory -j4 $(BUNDLED_PEERS) bundled-wheel shortlist build/wheels/.downloaded
	$(RUN) -m gpu_check.bundle --workload $(call quoted,$(WORKLOAD)) --peers $(BUNDLED_PEERS)

bundled-wheel: site
	$(RUN) -m generator.generate $(CHOICES) --configs $(call quoted,$(CONFIGS)) --no-report
	$(RUN) -m generator.package

# A checkout that has a bundle and no environment is on a machine that cannot build one.
ifeq ($(wildcard $(BUNDLE) $(VENV)/.build),$(BUNDLE))
gpu-check:
	$(PYTHON) $(BUNDLE) --results build/gpu-check
else
gpu-check:
	@mkdir -p build && PIP_RETRIES=1 $(MAKE) --silent $(VENV)/.build 2> build/pip.log || { echo >&2 \
	'error: the build tools cannot be installed here (build/pip.log says why): if this machine is offline, run' \
	'`make gpu-bundle ARCHS=...` on one that is not, and carry $(BUNDLE) to the same place in this checkout'; false; }
	@$(MAKE) --no-print-directory gpu-bundle
	@if $(PYTHON) -c 'import cuda.bindings, pytest, torch' 2> /dev/null; then python=$(call quoted,$(PYTHON)); \
	else $(MAKE) --silent build/peers/torch/.installed && python=build/peers/torch/bin/python; fi && \
	$$python $(BUNDLE) --results build/gpu-check
endif

DOWNLOAD = $(PY) -m pip download --quiet --no-deps --only-binary :all: --dest $(@D) -r $<
# For Python 3.12 and for the Python here.
build/wheels/.downloaded: requirements/bundle.txt | $(VENV)/.build
	@$(ONCE) rm -rf $(@D) && $(DOWNLOAD) && $(DOWNLOAD) --python-version 3.12 && touch $@

# The stand-in for an offline GPU machine. pyenv offers its python3.12 only when asked for that version.
$(OFFLINE)/.installed: requirements/offline.txt requirements/offline-toolkit.txt
	rm -rf $(@D)
	@PYENV_VERSION=3.12 python3.12 -m venv $(@D)/python 2> /dev/null || { \
	echo "there is no python3.12 here, so the bundle is rehearsed on $$($(PYTHON) --version)" && \
	$(PYTHON) -m venv --clear $(@D)/python; }
	$(@D)/python/bin/python -m pip install --quiet --no-compile -r requirements/offline.txt
	$(@D)/python/bin/python -m pip install --quiet --target $(@D)/toolkit -r requirements/offline-toolkit.txt
	@touch $@

TEST_TOOLS += build/wheels/.downloaded
test-all: $(OFFLINE)/.installed
