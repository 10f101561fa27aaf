# `make aarch64-machine` prepares what test_aarch64.py runs under qemu: Debian's Python for Arm, unpacked into
# a folder, and the emulator. It needs the packages g++-aarch64-linux-gnu and qemu-user-static, but not root.
AARCH64 := build/aarch64
AARCH64_OBJECTS := $(EMULATOR_SOURCES:emulator/%.cpp=$(AARCH64)/objects/%.o)
# The test runs little on it. At this level, g++ wrongly takes a moved std::optional for uninitialised.
AARCH64_QUICKLY := -O1 -Wno-maybe-uninitialized
# With lists and a cache of its own, and as if nothing were installed.
AARCH64_APT = apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1 \
	-o APT::Sandbox::User=$$(id -un) -o Dir::State=$$PWD -o Dir::State::status=/dev/null -o Dir::Cache=$$PWD

.PHONY: aarch64-machine
aarch64-machine: $(AARCH64)/root/usr/bin/python3 $(AARCH64)/libcuda.so.1

$(AARCH64)/root/usr/bin/python3:
	@$(LOCK) test -e $@ || { rm -rf $(AARCH64)/apt && mkdir -p $(AARCH64)/apt/lists/partial && cd $(AARCH64)/apt && \
		$(AARCH64_APT) update && $(AARCH64_APT) install -y --download-only --no-install-recommends python3 libstdc++6 && \
		for package in archives/*.deb; do dpkg -x $$package root || exit; done && mv root .. && rm -r ../apt; }

$(AARCH64)/libcuda.so.1: $(AARCH64_OBJECTS) emulator/driver/exports.map
	@$(ONCE) aarch64-linux-gnu-g++ $(EMULATOR_LINK_FLAGS) -o $@ $(AARCH64_OBJECTS) -ldl

$(AARCH64)/objects/%.o: emulator/%.cpp | build/emulator/objects/error_names.inc
	@$(ONCE) echo "compiling $< for Arm" && aarch64-linux-gnu-g++ $(EMULATOR_FLAGS) $(AARCH64_QUICKLY) -MMD -MP -c $< -o $@

-include $(AARCH64_OBJECTS:.o=.d)
