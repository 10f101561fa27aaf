"""Reads what users give a build: WORKLOAD=, GPUS=, CONFIGS= and KERNELS=."""
