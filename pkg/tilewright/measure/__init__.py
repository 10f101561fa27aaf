"""Checking and timing kernels: what `check`, `bench` and `tune` share. No op imports any of it."""
