"""Times the candidates for each row of a workload, for `python -m tilewright tune` and `make tune`."""
