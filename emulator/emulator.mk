# `make emulator` builds a CPU stand-in for the CUDA driver. See docs/internals/emulator.md.
EMULATOR := build/emulator/libcuda.so.1
EMULATOR_SOURCES := $(sort $(shell find emulator -name '*.cpp'))
EMULATOR_OBJECTS := $(EMULATOR_SOURCES:emulator/%.cpp=build/emulator/objects/%.o)
# Contraction would fuse a multiply and an add that the PTX rounds apart.
EMULATOR_FLAGS = -std=c++20 -O2 -ffp-contract=off -fPIC -fno-semantic-interposition -pthread \
	-Wall -Wextra -Werror -Iemulator -Ibuild/emulator/objects -isystem $(CUDA_INCLUDE)

# The engine's loops over a warp's lanes are written to be vectorised. Every result is the same without AVX2.
EMULATOR_VECTORS := $(shell grep -qsw avx2 /proc/cpuinfo && echo -march=x86-64-v3)
$(foreach part,check instructions machine,build/emulator/objects/$(part)/%.o): private EMULATOR_FLAGS += -O3
EMULATOR_COMPILE = $(CXX) $(EMULATOR_FLAGS) $(EMULATOR_VECTORS) $(CXXFLAGS)

.PHONY: emulator
emulator: $(EMULATOR)

# -Bsymbolic keeps the library's calls inside it when a real driver is loaded as well.
EMULATOR_LINK_FLAGS := -shared -pthread -Wl,-soname,libcuda.so.1,-Bsymbolic,-z,defs,-z,nodelete \
	-Wl,--version-script=emulator/driver/exports.map

# The link goes to another name first, because a running program may have the old library mapped.
$(EMULATOR): $(EMULATOR_OBJECTS) emulator/driver/exports.map
	@$(ONCE) $(CXX) $(EMULATOR_LINK_FLAGS) -o $@.new $(EMULATOR_OBJECTS) -ldl && mv $@.new $@

# Most files spend longer on the standard library's headers than on their own code, so those are precompiled.
EMULATOR_HEADERS := build/emulator/objects/standard.h
$(EMULATOR_HEADERS).gch: $(VENV)/.build
	@$(ONCE) grep -rhE '^#include <[a-z_]+>$$' emulator --include='*.h' | sort -u > $(EMULATOR_HEADERS) && \
		$(EMULATOR_COMPILE) -x c++-header $(EMULATOR_HEADERS) -o $@

build/emulator/objects/%.o: emulator/%.cpp | $(EMULATOR_HEADERS).gch
	@$(ONCE) echo "compiling $<" && $(EMULATOR_COMPILE) -include $(EMULATOR_HEADERS) -MMD -MP -c $< -o $@

build/emulator/objects/driver/api/errors.o: build/emulator/objects/error_names.inc
build/emulator/objects/error_names.inc: $(VENV)/.build
	@$(ONCE) sed -nE 's/^ *(CUDA_SUCCESS|CUDA_ERROR_[A-Z0-9_]+) *= *[0-9]+.*/ERROR(\1)/p' $(CUDA_INCLUDE)/cuda.h > $@

-include $(EMULATOR_OBJECTS:.o=.d)
