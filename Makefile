PYTHON ?= python3
VENV := build/venv
PY := $(VENV)/bin/python
# cuda.h, for the launcher and the emulator. Expanded late: the environment may not exist yet.
CUDA_INCLUDE = $(wildcard $(VENV)/lib/python*/site-packages/nvidia/cu13/include)

.DELETE_ON_ERROR:

$(VENV)/.build: requirements/build.txt
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install --quiet -r $<
	touch $@

$(VENV)/.test: requirements/test.txt $(VENV)/.build
	$(PY) -m pip install --quiet -r $<
	touch $@

-include emulator/emulator.mk
-include tests/peers/peers.mk
