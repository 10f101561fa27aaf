# Builds a wheel for one GPU, installs it in a clean environment and runs real layers from it.
DEMO := build/demo
.PHONY: demo demo-wheel demo-environment demo-run

# The kernels, the environment and the emulator are made side by side.
demo: site
	@target=$$($(RUN) -m generator.demo_target $(CHOICES)) && \
		$(MAKE) --silent --no-print-directory -j$$(($(JOBS) + 1)) demo-run $$target

demo-wheel:
	$(RUN) -m generator.generate $(CHOICES) --configs $(call quoted,$(CONFIGS)) --output $(DEMO)/cubins --no-report
	$(RUN) -m generator.package --cubins $(DEMO)/cubins --dist $(DEMO)/dist

demo-environment:
	$(PYTHON) -m venv --clear $(DEMO)/venv

# With no compiler on its path.
demo-run: demo-wheel demo-environment $(if $(EMULATED),emulator)
	$(DEMO)/venv/bin/python -I -m pip install --quiet --no-compile $(DEMO)/dist/tilewright-*.whl
	$(if $(EMULATED),LD_LIBRARY_PATH=build/emulator EMULATOR_GPUS=$(call quoted,$(EMULATED))) \
		PATH=$(DEMO)/venv/bin $(DEMO)/venv/bin/python -I examples/demo.py

# A pretrained model on our kernels, beside PyTorch's.
.PHONY: demo-model
MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
WITH_TORCH := PYTHONPATH=build/site build/peers/torch/bin/python
HAS_GPU := $(RUN) -c 'import sys, tilewright; sys.exit(not tilewright.is_available())'
demo-model: site build/peers/torch/.installed $(GENERATED)
	@if $(HAS_GPU); then \
		$(WITH_TORCH) examples/generate.py --model $(call quoted,$(MODEL)); \
	else \
		echo "No GPU that these kernels run on: building the emulator." && $(MAKE) --silent -j$(JOBS) emulator && \
		LD_LIBRARY_PATH=build/emulator $(WITH_TORCH) examples/generate.py --model $(call quoted,$(MODEL)) --host; \
	fi

# A model served from an environment that has no PyTorch. The emulator gets only a few tokens.
.PHONY: demo-serve
SERVE := PYTHONPATH=build/site build/serve/bin/python examples/serve.py --model $(call quoted,$(MODEL))
demo-serve: site build/serve/.installed $(GENERATED)
	@$(HAS_GPU) || { echo "No GPU that these kernels run on: building the emulator." && $(MAKE) --silent -j$(JOBS) emulator; }
	@if $(HAS_GPU); then $(SERVE); else LD_LIBRARY_PATH=build/emulator $(SERVE) --tokens 6; fi

build/serve/.installed: requirements/serve.txt
	$(INSTALL)
