# `make vllm` prepares the environment in which tests/vllm runs vLLM's engine. Only `make test-all` asks for it.
VLLM := build/vllm

# vLLM needs Python 3.11. Under an older one its test is skipped.
.PHONY: vllm
vllm: $(VLLM)/metadata/.built
	@if $(PY) -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then $(MAKE) --silent $(VLLM)/env/.vllm; fi
test-all: vllm

# The tests import few of its modules, and compiling all of them would take minutes.
$(VLLM)/env/.installed $(VLLM)/env/.vllm: export PIP_COMPILE = 0
$(VLLM)/env/.installed: export PIP_NO_DEPS = 0
$(VLLM)/env/.installed: requirements/vllm-imports.txt
	$(INSTALL)

# Most of what vLLM requires serves only GPUs. A prerequisite inherits this, so the rule above undoes it.
$(VLLM)/env/.vllm: export PIP_NO_DEPS = 1
$(VLLM)/env/.vllm: requirements/vllm.txt | $(VLLM)/env/.installed
	$(INSTALL)

# The entry points that a wheel would install.
$(VLLM)/metadata/.built: pyproject.toml $(VENV)/.build
	@$(ONCE) $(PY) setup.py --quiet egg_info --egg-base $(@D) && touch $@
