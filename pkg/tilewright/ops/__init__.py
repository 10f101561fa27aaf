"""A folder for each op: its function, problem, kernels, variants and samples. No op imports another."""
