"""make gpu-check: all that we want from a GPU, in minutes, from a bundle. See docs/guide/gpu-check.md."""

# How a step's process says that it could not run. Its last line is the reason.
SKIPPED_STATUS = 77
# In a bundle that was built with WORKLOAD=, the folder of those files.
CHOSEN_ROWS = "build/workload"
