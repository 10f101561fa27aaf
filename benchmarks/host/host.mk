# Instruction counts and host costs beside the peers', with no GPU. See docs/performance.md.
.PHONY: bench-host
bench-host: test-setup
	PYTHONPATH=build/test/site $(PY) -m benchmarks.host
