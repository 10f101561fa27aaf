# `make peers` installs Triton and CUTLASS, each apart from our own environment, and compiles the CUTLASS kernels.
PEERS := build/peers
CUTLASS_INCLUDES := $(addprefix -isystem $(PEERS)/cutlass/, \
	cutlass_library/source/include nvidia/cu13/include nvidia/cu13/include/cccl)
CUTLASS_KERNELS := $(addprefix $(PEERS)/, cutlass_matmul.so cutlass_matmul_sm100.so cute_matmul_sm100.so)

.PHONY: peers
peers: $(PEERS)/triton/.installed $(CUTLASS_KERNELS)

$(PEERS)/triton/.installed: requirements/triton.txt
	$(INSTALL)

$(PEERS)/cutlass/.installed: requirements/cutlass.txt | $(VENV)/.build
	@$(ONCE) $(PY) -m pip install --quiet --no-deps --upgrade --target $(@D) -r $< && touch $@

# One slow compilation gives both the host code that fills in the kernel's parameters and, among the files
# that nvcc keeps, the cubin. The driver's symbols stay undefined: whoever loads this has loaded a driver.
$(PEERS)/cutlass_matmul.so $(PEERS)/cutlass_matmul_sm100.so: emulator/calibration/cutlass_matmul.cu
$(PEERS)/cute_matmul_sm100.so: emulator/calibration/cute_matmul.cu
$(CUTLASS_KERNELS): PEER_SM = $(if $(findstring _sm100,$@),100,90)
$(CUTLASS_KERNELS): $(PEERS)/cutlass/.installed
	@$(ONCE) echo "compiling $@" && rm -rf $@.nvcc && mkdir $@.nvcc && \
	$(CUDA_INCLUDE)/../bin/nvcc -std=c++17 -O3 -DNDEBUG --expt-relaxed-constexpr $(CUTLASS_INCLUDES) \
		-DCUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL -DPEER_SM=$(PEER_SM) \
		-gencode arch=compute_$(PEER_SM)a,code=sm_$(PEER_SM)a -Xptxas -lineinfo -Xcompiler -fPIC \
		--keep --keep-dir $@.nvcc -c $(filter %.cu,$^) -o $@.nvcc/host.o && \
	cp $@.nvcc/*.cubin $(@:.so=.cubin) && \
	$(CXX) -shared -o $@ $@.nvcc/host.o $(CUDA_INCLUDE)/../lib/libcudart_static.a -ldl -lrt -pthread
