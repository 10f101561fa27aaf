# `make cuda-torch` prepares a CUDA build of PyTorch to run on the emulator. See docs/internals/emulator.md.
# Its environment takes 5 GB, so only `make test-all` asks for it.
CUDA_TORCH := build/cuda-torch

.PHONY: cuda-torch
cuda-torch: $(CUDA_TORCH)/env/.installed $(CUDA_TORCH)/libcudart.so.13
test-all: cuda-torch

# The tests import few of its modules, and compiling all of them would take minutes.
$(CUDA_TORCH)/env/.installed: export PIP_COMPILE = 0
$(CUDA_TORCH)/env/.installed: requirements/cuda-torch.txt
	$(INSTALL)

# torch imports each function under a version that is named after the library.
$(CUDA_TORCH)/libcudart.so.13: $(wildcard emulator/frameworks/cudart*.c) | emulator
	@$(ONCE) nm -D --defined-only $(CUDA_INCLUDE)/../lib/$(@F) | sed -nE 's/.* T (\w+).*/FUNCTION(\1)/p' > $(@D)/cudart_functions.inc && \
	$(CC) -shared -fPIC -O2 -Wall -Werror -I$(@D) -isystem $(CUDA_INCLUDE) \
		-Wl,-soname,$(@F),--default-symver,-z,defs -o $@ $^ $(EMULATOR)
