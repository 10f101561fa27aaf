"""Stand-ins for the CUDA side of frameworks, over the emulator's memory."""
