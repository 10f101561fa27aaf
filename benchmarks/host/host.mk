# Instruction counts and host costs beside the peers', with no GPU. See docs/guide/performance.md.
.PHONY: bench-host
# The default kernels, all compiled, as a wheel has them: the costs of starting and planning depend on that.
bench-host: site $(VENV)/.test build/peers/torch/.installed
	$(MAKE) --silent -j$(JOBS) emulator peers
	$(call link_package,build/bench-host)
	$(RUN) -m generator.generate --output build/bench-host/cubins --no-report
	PYTHONPATH=build/bench-host/site $(PY) -m benchmarks.host
