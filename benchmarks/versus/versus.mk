# Our kernels beside the fastest peers, on a GPU. See docs/gpu-check.md.
.PHONY: bench
bench: site build/peers/torch/.installed $(if $(CHOSEN),generate,$(if $(wildcard build/cubins/manifest.json),,generate))
	PYTHONPATH=build/site build/peers/torch/bin/python -m benchmarks.versus --workload '$(WORKLOAD)'
