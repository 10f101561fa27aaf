# Checking and measuring a GPU from a bundle. See docs/guide/gpu-check.md.
BUNDLE := build/gpu-check.zip
.PHONY: gpu-bundle gpu-check

gpu-bundle: generate shortlist build/wheels/.downloaded $(CUTLASS_KERNELS)
	$(RUN) -m generator.package
	$(RUN) -m gpu_check.bundle --workload '$(WORKLOAD)'

# A checkout that has a bundle and no environment is on a machine that cannot build one.
ifeq ($(wildcard $(BUNDLE) $(VENV)/.build),$(BUNDLE))
gpu-check:
	$(PYTHON) $(BUNDLE) --results build/gpu-check
else
gpu-check: gpu-bundle
	@if $(PYTHON) -c 'import cuda.bindings, pytest, torch' 2> /dev/null; then python='$(PYTHON)'; \
	else $(MAKE) --silent build/peers/torch/.installed && python=build/peers/torch/bin/python; fi && \
	$$python $(BUNDLE) --results build/gpu-check
endif

# What the package needs beyond NumPy, for Python 3.12 and for the Python here.
build/wheels/.downloaded: requirements/bundle.txt | $(VENV)/.build
	rm -rf $(@D)
	$(PY) -m pip download --quiet --no-deps --only-binary :all: --dest $(@D) -r $<
	$(PY) -m pip download --quiet --no-deps --only-binary :all: --dest $(@D) -r $< --python-version 3.12
	@touch $@

test-setup: build/wheels/.downloaded
