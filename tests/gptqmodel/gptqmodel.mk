# `make gptqmodel` prepares the environment of tests/gptqmodel. Only `make test-all` asks for it.
GPTQMODEL := build/gptqmodel/env

# transformers needs Python 3.11. Under an older one the test is skipped.
.PHONY: gptqmodel
gptqmodel: $(VENV)/.build
	@if $(PY) -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then $(MAKE) --silent $(GPTQMODEL)/.installed; fi
test-all: gptqmodel

$(GPTQMODEL)/.installed: export PIP_COMPILE = 0
$(GPTQMODEL)/.installed: requirements/gptqmodel.txt
	$(INSTALL)
