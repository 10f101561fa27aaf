# Our kernels beside the fastest peers, on a GPU. See docs/guide/benchmarking.md.
.PHONY: bench
bench: site build/peers/torch/.installed $(GENERATED)
	PYTHONPATH=build/site build/peers/torch/bin/python -m benchmarks.versus --workload $(call quoted,$(WORKLOAD))
