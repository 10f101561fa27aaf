# `make peers` installs Triton and CUTLASS, each apart from our own environment, and compiles the CUTLASS kernel.
PEERS := build/peers
CUTLASS_INCLUDES := $(addprefix -isystem $(PEERS)/cutlass/, \
	cutlass_library/source/include nvidia/cu13/include nvidia/cu13/include/cccl)

.PHONY: peers
peers: $(PEERS)/triton/.installed $(PEERS)/cutlass_matmul.so

$(PEERS)/triton/.installed: requirements/triton.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -r $<
	touch $@

$(PEERS)/cutlass/.installed: requirements/cutlass.txt | $(VENV)/.build
	$(PY) -m pip install --quiet --no-deps --upgrade --target $(@D) -r $<
	touch $@

# One slow compilation gives both the host code that fills in the kernel's parameters and, among the files
# that nvcc keeps, the cubin. The driver's symbols stay undefined: whoever loads this has loaded a driver.
$(PEERS)/cutlass_matmul.so: tests/peers/cutlass_matmul.cu $(PEERS)/cutlass/.installed
	rm -rf $(PEERS)/nvcc && mkdir $(PEERS)/nvcc
	$(CUDA_INCLUDE)/../bin/nvcc -std=c++17 -O3 -DNDEBUG --expt-relaxed-constexpr $(CUTLASS_INCLUDES) \
		-DCUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL -gencode arch=compute_90a,code=sm_90a -Xptxas -lineinfo \
		-Xcompiler -fPIC --keep --keep-dir $(PEERS)/nvcc -c $< -o $(PEERS)/nvcc/host.o
	cp $(PEERS)/nvcc/cutlass_matmul*.cubin $(PEERS)/cutlass_matmul.cubin
	$(CXX) -shared -o $@ $(PEERS)/nvcc/host.o $(CUDA_INCLUDE)/../lib/libcudart_static.a -ldl -lrt -pthread
