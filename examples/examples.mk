# A pretrained model on our kernels, beside PyTorch's. See docs/pytorch.md.
.PHONY: demo-model
MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
WITH_TORCH := PYTHONPATH=build/site build/peers/torch/bin/python
demo-model: site build/peers/torch/.installed $(if $(CHOSEN),generate,$(if $(wildcard build/cubins/manifest.json),,generate))
	@if $(RUN) -c 'import sys, tilewright; sys.exit(not tilewright.is_available())'; then \
		$(WITH_TORCH) examples/generate.py --model '$(MODEL)'; \
	else \
		echo "No GPU that these kernels run on: building the emulator." && $(MAKE) --silent -j$(JOBS) emulator && \
		LD_LIBRARY_PATH=build/emulator $(WITH_TORCH) examples/generate.py --model '$(MODEL)' --host; \
	fi
